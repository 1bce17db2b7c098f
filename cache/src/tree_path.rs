//! Paths that cannot leave their folder.

use std::borrow::Borrow;
use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

/// Linux's `PATH_MAX`.
const MAX_LENGTH: usize = 4096;

/// A relative path in normal form: UTF-8, not empty, and without `.`, `..` or doubled slashes.
///
/// Every path in a result has this type, so no result, wherever it came from, names a file outside
/// the folder that it is written to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct TreePath(String);

impl TreePath {
    /// Checks and normalises `path`.
    pub fn new(path: impl Into<String>) -> Result<Self> {
        let path = path.into();
        ensure!(path.len() <= MAX_LENGTH, "a path is longer than {MAX_LENGTH} bytes");
        ensure!(!path.contains('\0'), "the path {path:?} holds a NUL character");
        ensure!(!path.starts_with('/'), "the path `{path}` is absolute");
        if path.split('/').all(|part| !matches!(part, "" | "." | "..")) {
            return Ok(Self(path));
        }
        let mut parts = Vec::new();
        for part in path.split('/') {
            match part {
                "" | "." => {}
                ".." => ensure!(parts.pop().is_some(), "the path `{path}` leaves its folder"),
                _ => parts.push(part),
            }
        }
        ensure!(!parts.is_empty(), "the path `{path}` names no file");
        Ok(Self(parts.join("/")))
    }

    /// `path` as seen from `base`.
    pub fn below(base: &Path, path: &Path) -> Result<Self> {
        let relative = path.strip_prefix(base)?.to_str();
        Self::new(
            relative.with_context(|| format!("the name of {path:?} is not UTF-8; rename it"))?,
        )
    }

    /// `child` inside this folder.
    pub fn join(&self, child: &TreePath) -> Self {
        Self(format!("{}/{}", self.0, child.0))
    }

    /// The path as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether this is `folder` or lies below it.
    pub fn is_within(&self, folder: &str) -> bool {
        self.0.strip_prefix(folder).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }

    /// The folders that lead to this path, outermost first.
    pub fn folders(&self) -> impl DoubleEndedIterator<Item = &str> {
        self.0.match_indices('/').map(|(end, _)| &self.0[..end])
    }
}

impl TryFrom<String> for TreePath {
    type Error = anyhow::Error;

    fn try_from(path: String) -> Result<Self> {
        Self::new(path)
    }
}

impl Borrow<str> for TreePath {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl AsRef<Path> for TreePath {
    fn as_ref(&self) -> &Path {
        self.0.as_ref()
    }
}

impl fmt::Display for TreePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_path_are_equal() {
        for spelling in ["a/b", "./a/b", "a//b/", "a/c/../b"] {
            assert_eq!(TreePath::new(spelling).unwrap().as_str(), "a/b");
        }
    }

    #[test]
    fn no_path_leaves_its_folder() {
        for path in ["", ".", "..", "/etc", "a/../..", "../a", "a\0b"] {
            assert!(TreePath::new(path).is_err(), "{path:?}");
            assert!(serde_json::from_value::<TreePath>(path.into()).is_err(), "{path:?}");
        }
    }
}

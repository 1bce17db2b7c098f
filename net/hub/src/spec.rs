//! The name of a model on the hub, as Build.toml writes it.

use std::fmt;

use anyhow::{Result, ensure};

use crate::hub::Hub;

/// `hf:ORG/NAME[/PATH][@REV]`, or the same with `ms:`. Every part is safe as a relative path.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Spec {
    pub(crate) hub: Hub,
    repo: String,
    path: Option<String>,
    revision: Option<String>,
}

impl Spec {
    /// Parses `text`, or returns `None` if it has no hub's prefix and so names a path.
    pub fn parse(text: &str) -> Option<Result<Spec>> {
        let named = |hub: Hub| Some(Self::parse_name(hub, text.strip_prefix(hub.words().prefix)?));
        Hub::ALL.into_iter().find_map(named)
    }

    fn parse_name(hub: Hub, text: &str) -> Result<Spec> {
        let prefix = hub.words().prefix;
        let (name, revision) = match text.split_once('@') {
            Some((name, revision)) => (name, Some(revision)),
            None => (text, None),
        };
        let name = name.trim_end_matches('/');
        let (repo, path) = match name.match_indices('/').nth(1) {
            Some((slash, _)) => (&name[..slash], Some(&name[slash + 1..])),
            None => (name, None),
        };
        // The hub forbids `--` because its cache spells `/` that way.
        let is_word = |word: &str| {
            (1..=96).contains(&word.len())
                && word.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b))
                && !word.starts_with(['.', '-'])
                && !word.contains("--")
        };
        ensure!(
            repo.split('/').all(is_word),
            "`{repo}` is not the name of a model on the hub; write `{prefix}ORG/NAME` or `{prefix}ORG/NAME@REVISION`"
        );
        if let Some(revision) = revision {
            ensure!(
                revision.len() <= 255 && is_relative_path(revision),
                "`{revision}` is not a revision; after `@`, write a branch, a tag or a commit"
            );
        }
        if let Some(path) = path {
            ensure!(is_relative_path(path), "`{path}` is not a path inside {repo}");
        }
        let path = path.map(str::to_owned);
        Ok(Spec { hub, repo: repo.to_owned(), path, revision: revision.map(str::to_owned) })
    }

    /// The file or folder inside the repository, if one is named.
    pub fn path(&self) -> Option<&str> {
        self.path.as_deref()
    }

    /// The same revision of the whole repository.
    pub fn without_path(&self) -> Spec {
        Spec { path: None, ..self.clone() }
    }

    /// `hf:` or `ms:`.
    pub fn prefix(&self) -> &'static str {
        self.hub.words().prefix
    }

    /// `ORG/NAME`.
    pub fn repo(&self) -> &str {
        &self.repo
    }

    /// The branch, tag or commit that was asked for; the hub's default branch if none was.
    pub fn revision(&self) -> &str {
        self.revision.as_deref().unwrap_or(self.hub.words().default_branch)
    }
}

impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.prefix(), self.repo)?;
        self.path.iter().try_for_each(|path| write!(f, "/{path}"))?;
        self.revision.iter().try_for_each(|revision| write!(f, "@{revision}"))
    }
}

/// Whether `path`, joined to a folder, stays inside it.
pub(crate) fn is_relative_path(path: &str) -> bool {
    !path.contains(char::is_control) && path.split('/').all(|part| !matches!(part, "" | "." | ".."))
}

/// Whether `text` is `len` lowercase hexadecimal digits.
pub(crate) fn is_hex(text: &str, len: usize) -> bool {
    text.len() == len && text.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_round_trip() {
        for text in
            ["hf:gpt2", "hf:Org/Model-1.5B", "hf:a/b@v1.0", "hf:a/b@refs/pr/3", "hf:a/b/c/d@e/f"]
        {
            assert_eq!(Spec::parse(text).unwrap().unwrap().to_string(), text);
        }
        assert_eq!(Spec::parse("hf:a/b").unwrap().unwrap().revision(), "main");
        assert!(Spec::parse("models/a").is_none());
    }

    #[test]
    fn names_that_would_leave_the_cache_are_refused() {
        for text in
            ["hf:", "hf:a/b/../c", "hf:../b", "hf:a/b@", "hf:a/b@../x", "hf:a--b", "hf:a/b c"]
        {
            assert!(Spec::parse(text).unwrap().is_err(), "{text}");
        }
    }
}

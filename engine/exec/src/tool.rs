//! Programs and installs, identified by content.

use std::fmt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use mlkiln_cache::{Digest, Fetch, Files, Source};

use crate::{Segment, Text};

/// The end of every job's PATH.
pub const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A folder or a single program that jobs use where it lies.
#[derive(Clone)]
pub struct Tool {
    name: String,
    digest: Digest,
    root: Arc<dyn Fetch>,
    source: Option<Source>,
    portable: bool,
}

impl Tool {
    /// A tool whose content is `digest`. `root` is asked for only when a job runs, so it may
    /// install the tool. `name` is one path component.
    pub fn new(name: impl Into<String>, digest: Digest, root: Arc<dyn Fetch>) -> Self {
        Self { name: name.into(), digest, root, source: None, portable: false }
    }

    /// The program at `path`, identified by the content of that one file.
    pub fn program(name: impl Into<String>, path: &Path, files: &Files) -> Result<Self> {
        let source = files.file(path)?;
        let tool = Self::new(name, source.digest(), Arc::new(path.to_owned()));
        Ok(Self { source: Some(source), ..tool })
    }

    /// Says that a copy of its folder works anywhere, so that jobs which use it can run elsewhere.
    pub fn portable(self) -> Self {
        Self { portable: true, ..self }
    }

    /// Whether a copy of the tool's folder works anywhere.
    pub fn is_portable(&self) -> bool {
        self.portable
    }

    /// The tool's name, which is one path component.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The digest of the tool's content.
    pub fn digest(&self) -> Digest {
        self.digest
    }

    /// The tool's folder, or the program itself, installed if need be.
    pub fn root(&self) -> Result<PathBuf> {
        self.root.fetch()
    }

    /// The file of a single program.
    pub fn source(&self) -> Option<&Source> {
        self.source.as_ref()
    }

    /// A path in the tool, for a job that lists it. An empty `relative` gives the root.
    pub fn path(&self, relative: &str) -> Text {
        let root = Text(vec![Segment::Tool(self.name.clone())]);
        if relative.is_empty() { root } else { root + "/" + relative }
    }
}

impl fmt::Debug for Tool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tool({}, {:?})", self.name, self.digest)
    }
}

/// The absolute path of the program `name` on the caller's PATH.
pub fn find_program(name: &str) -> Option<PathBuf> {
    find_on(&std::env::var_os("PATH").unwrap_or_else(|| SYSTEM_PATH.into()), name)
}

pub(crate) fn find_on(path: &std::ffi::OsStr, name: impl AsRef<Path>) -> Option<PathBuf> {
    let runs = |file: &PathBuf| {
        file.metadata()
            .is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o111 != 0)
    };
    let found = std::env::split_paths(path).map(|folder| folder.join(&name)).find(runs)?;
    std::path::absolute(found).ok()
}

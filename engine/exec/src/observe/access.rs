//! What is known of a job's use of files outside its folder.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{FileType, Metadata};
use std::io;
use std::path::{Path, PathBuf};

use mlkiln_cache::Stamp;

use super::exempt::BYTECODE_FOLDER;

/// What is known of the files that a job used outside its folder.
#[derive(Debug)]
pub enum Observation {
    /// Every use was seen.
    Complete {
        /// The files and folders, without those that the job made itself.
        accesses: Vec<Access>,
        /// Whether the job wrote anything outside its folder.
        wrote: bool,
    },
    /// This machine allows no observing, so the job ran in the sandbox.
    Confined,
    /// The job ran on the remote executor.
    Remote,
    /// The job may have read anything, for this reason.
    Incomplete(String),
}

/// How much a job learnt of a path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Use {
    /// Whether it exists, its type and size, and where it leads if it is a link.
    Looked,
    /// The file's content.
    Read,
    /// The names in the folder, besides these, which the job wrote itself.
    Listed(BTreeSet<OsString>),
}

/// One file or folder that a job used.
#[derive(Debug)]
pub struct Access {
    /// The absolute path. Each link on the way to it is an access of its own.
    pub path: PathBuf,
    /// How much the job learnt of it.
    pub used: Use,
    pub(super) seen: Seen,
}

/// What a path held when the job used it.
#[derive(Debug)]
pub(super) enum Seen {
    Metadata(Option<Metadata>),
    Names(BTreeMap<OsString, FileType>),
    /// The job wrote to it, so a change is its own.
    Written,
}

impl Access {
    /// Whether the path still holds what the job saw.
    pub fn is_unchanged(&self) -> bool {
        match (&self.seen, &self.used) {
            (Seen::Written, _) => true,
            (Seen::Names(names), Use::Listed(own)) => {
                list_folder(&self.path, own).is_ok_and(|now| now == *names)
            }
            (Seen::Names(_), _) => false,
            (Seen::Metadata(then), _) => match (then, self.path.symlink_metadata().ok()) {
                (Some(then), Some(now)) if then.is_dir() => now.is_dir(),
                (Some(then), Some(now)) => Stamp::of(then) == Stamp::of(&now),
                (then, now) => then.is_none() && now.is_none(),
            },
        }
    }
}

/// The entries of `folder`, but for those in `without` and Python's folder of bytecode.
pub fn list_folder(
    folder: &Path,
    without: &BTreeSet<OsString>,
) -> io::Result<BTreeMap<OsString, FileType>> {
    let mut names = BTreeMap::new();
    for entry in folder.read_dir()? {
        let entry = entry?;
        let name = entry.file_name();
        if name != BYTECODE_FOLDER && !without.contains(&name) {
            names.insert(name, entry.file_type()?);
        }
    }
    Ok(names)
}

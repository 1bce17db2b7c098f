//! A list of all that a plan looked at outside the cache, to tell later that none of it changed.
//!
//! The list is whole or there is none: whatever a later look might miss spoils it.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Mutex;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::{Digest, Stamp};

/// What is at a path, with links followed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Sight {
    /// Nothing, or a link to nothing.
    Absent,
    /// A file.
    File(Stamp),
    /// A folder, and a digest of the names in it, since not every file system keeps its times.
    Folder(Stamp, Digest),
}

impl Sight {
    /// `None` if it cannot be told.
    pub fn at(path: &Path) -> Option<Self> {
        match std::fs::metadata(path) {
            Ok(found) if found.is_dir() => {
                let entries = std::fs::read_dir(path).ok()?;
                let names = entries.map(|entry| Some(entry.ok()?.file_name()));
                let mut names = names.collect::<Option<Vec<_>>>()?;
                names.sort_unstable();
                Some(Self::Folder(
                    Stamp::of(&found),
                    Digest::of(names.join("/".as_ref()).as_bytes()),
                ))
            }
            Ok(found) => Some(Self::File(Stamp::of(&found))),
            Err(error) => matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
                .then_some(Self::Absent),
        }
    }
}

/// What a [`Witness`] saw.
#[derive(Debug, Default)]
pub struct Testimony {
    /// Paths, and what was there.
    pub paths: HashMap<OsString, Sight>,
    /// The names of the environment variables that were read.
    pub variables: Vec<String>,
}

/// Takes note of files, folders and variables as they are read.
#[derive(Debug)]
pub struct Witness {
    began: SystemTime,
    /// `None` once spoilt.
    testimony: Mutex<Option<Testimony>>,
}

impl Default for Witness {
    fn default() -> Self {
        Self { began: SystemTime::now(), testimony: Mutex::new(Some(Testimony::default())) }
    }
}

impl Witness {
    /// Notes what is at `path`. Call it before reading there.
    pub fn look_at(&self, path: &Path) {
        match Sight::at(path) {
            Some(sight) => self.saw(path, sight),
            None => self.spoil(),
        }
    }

    /// Notes that the variable `name` matters.
    pub fn variable(&self, name: &str) {
        self.change(|testimony| {
            if !testimony.variables.iter().any(|known| known == name) {
                testimony.variables.push(name.to_owned());
            }
            true
        });
    }

    /// Says that something was read without a note.
    pub fn spoil(&self) {
        self.change(|_| false);
    }

    /// Takes all notes, unless they were spoilt.
    pub fn testify(&self) -> Option<Testimony> {
        self.testimony.lock().expect("no panic holds the lock").take()
    }

    pub(crate) fn saw(&self, path: &Path, sight: Sight) {
        let settled = match sight {
            Sight::Absent => true,
            Sight::File(stamp) | Sight::Folder(stamp, _) => stamp.is_settled(self.began),
        };
        self.change(|testimony| {
            settled && *testimony.paths.entry(path.into()).or_insert(sight) == sight
        });
    }

    fn change(&self, stays_whole: impl FnOnce(&mut Testimony) -> bool) {
        let mut testimony = self.testimony.lock().expect("no panic holds the lock");
        testimony.take_if(|testimony| !stays_whole(testimony));
    }
}

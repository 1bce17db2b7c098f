//! A shared folder. Files appear by rename, and nothing is locked, so it may be on NFS.

use std::io::{self, Read};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use super::interface::Objects;
use crate::health::Fault;

pub struct Folder(pub PathBuf);

impl Folder {
    fn path(&self, area: &str, hash: &str) -> PathBuf {
        self.0.join(area).join(&hash[..2]).join(hash)
    }

    /// Makes the folder if there is none. It will hold weights, so it starts private; one that the
    /// user has made keeps its mode.
    fn create(&self) -> io::Result<()> {
        std::fs::create_dir_all(self.0.parent().unwrap_or(&self.0))?;
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.0)
    }
}

impl Objects for Folder {
    fn read(&self, area: &str, hash: &str, limit: u64, buffer: &mut Vec<u8>) -> Result<(), Fault> {
        let file = std::fs::File::open(self.path(area, hash));
        file.and_then(|file| file.take(limit).read_to_end(buffer)).map(drop).map_err(unreadable)
    }

    fn exists(&self, area: &str, hash: &str) -> Result<Option<bool>, Fault> {
        self.path(area, hash).try_exists().map(Some).map_err(unreadable)
    }

    fn write(&self, area: &str, hash: &str, bytes: &[u8]) -> Result<(), Fault> {
        let write = || {
            self.create()?;
            mlkiln_cache::write_atomically(&self.path(area, hash), bytes)
        };
        write().map_err(|error| {
            Fault::Permanent(format!("cannot be written to ({})", error.root_cause()))
        })
    }
}

fn unreadable(error: io::Error) -> Fault {
    match error.kind() {
        io::ErrorKind::NotFound => Fault::Missing,
        _ => Fault::Permanent(format!("cannot be read ({error})")),
    }
}

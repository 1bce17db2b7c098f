//! The files of one commit, and how Build.lock spells them.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::checksum::Checksum;
use crate::spec::is_relative_path;

/// The largest real checkpoints have a few hundred shards.
pub(crate) const MAX_FILES: usize = 20_000;

/// One file of a commit. Its name is safe to join to a folder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ListedFile {
    pub name: String,
    pub size: u64,
    pub checksum: Checksum,
}

impl ListedFile {
    pub fn new(name: String, size: u64, checksum: Checksum) -> Result<ListedFile> {
        ensure!(is_relative_path(&name), "{name:?} names a file outside the model's folder");
        Ok(ListedFile { name, size, checksum })
    }

    /// Reads what [`ListedFile::pin`] wrote.
    pub fn from_pin(name: &str, pin: &str) -> Result<ListedFile> {
        let parse = || {
            let (checksum, size) = pin.split_once(' ')?;
            Some((Checksum::from_hex(checksum.split_once(':')?.1)?, size.parse().ok()?))
        };
        let (checksum, size) = parse().with_context(|| format!("{name} has no hash and size"))?;
        ListedFile::new(name.to_owned(), size, checksum)
    }

    /// Whether the file at `path` has these bytes.
    pub fn is_at(&self, path: &Path) -> Result<bool> {
        let file = fs_err::File::open(path)?;
        let mut hasher = self.checksum.hasher(self.size);
        Ok(file.metadata()?.len() == self.size
            && hasher.read(file).map(|_| hasher.finish() == self.checksum)?)
    }

    /// The file's hash and size, as Build.lock holds them.
    pub fn pin(&self) -> String {
        format!("{} {}", self.checksum, self.size)
    }
}

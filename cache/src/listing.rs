//! The results and blobs in a cache, as a listing of its folders finds them.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::io::Errno;
use serde::Serialize;

use crate::{CacheKey, Digest, Record};

/// What a cache holds.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Usage {
    /// The number of results.
    pub results: u64,
    /// The number of blobs.
    pub blobs: u64,
    /// The size of the results and blobs together.
    pub bytes: u64,
}

/// A result or a blob.
pub(crate) struct StoredFile {
    pub name: Digest,
    pub path: PathBuf,
    pub size: u64,
    pub modified: SystemTime,
}

impl StoredFile {
    /// Reads a result without counting that as a use.
    pub fn record(&self) -> Option<Record> {
        let bytes = (self.size <= Record::MAX_SIZE).then(|| std::fs::read(&self.path).ok())??;
        Record::decode(CacheKey(self.name), &bytes).ok()
    }

    /// Whether this user may not read the file. It is then another's, and not known to be damaged.
    pub fn is_forbidden(&self) -> bool {
        rustix::fs::access(&self.path, rustix::fs::Access::READ_OK) == Err(Errno::ACCESS)
    }

    /// Removes the file, unless it is forbidden, or has been used or replaced since it was listed.
    pub fn remove(&self) -> bool {
        let used = self.path.metadata().and_then(|found| found.modified());
        used.is_ok_and(|used| used == self.modified)
            && !self.is_forbidden()
            && std::fs::remove_file(&self.path).is_ok()
    }
}

impl Usage {
    pub(crate) fn of<'a>(
        results: impl IntoIterator<Item = &'a StoredFile>,
        blobs: impl IntoIterator<Item = &'a StoredFile>,
    ) -> Self {
        let add = |(count, bytes), entry: &StoredFile| (count + 1, bytes + entry.size);
        let (results, bytes) = results.into_iter().fold((0, 0), add);
        let (blobs, bytes) = blobs.into_iter().fold((0, bytes), add);
        Self { results, blobs, bytes }
    }
}

/// The files in the `results` or `blobs` folder of a cache.
pub(crate) fn list(area: &Path) -> Vec<StoredFile> {
    let files = walkdir::WalkDir::new(area).min_depth(2).max_depth(2).into_iter().flatten();
    let entry = |file: walkdir::DirEntry| {
        let name = file.file_name().to_str()?.parse().ok()?;
        let found = file.metadata().ok()?;
        let modified = found.modified().ok()?;
        Some(StoredFile { name, size: found.len(), modified, path: file.into_path() })
    };
    files.filter_map(entry).collect()
}

//! Judging a file by its two ends, so that gigabytes of something else are refused unread.

use std::io;
use std::path::Path;

use anyhow::Result;
use fs_err::os::unix::fs::FileExt;
use mlkiln_graph::Input;
use mlkiln_plan::{Planner, Settings};

/// Enough for the last record of a zip archive with its longest comment, and for any header.
const LENGTH: u64 = 66 << 10;

/// A file up to this size is read in no time, so its own reader may judge it, in better words.
const SMALL: u64 = 1 << 20;

/// The first and the last bytes of a file. They overlap if the file is short.
pub struct FileEnds {
    /// The first 66 KiB.
    pub start: Vec<u8>,
    /// The last 66 KiB.
    pub end: Vec<u8>,
    /// The length of the whole file in bytes.
    pub size: u64,
}

impl FileEnds {
    /// Whether reading all of the file would take a noticeable time.
    pub fn is_large(&self) -> bool {
        self.size > SMALL
    }

    fn read(path: &Path) -> io::Result<Self> {
        let file = fs_err::File::open(path)?;
        let size = file.metadata()?.len();
        let length = size.min(LENGTH);
        let read_at = |offset| {
            let mut bytes = vec![0; length as usize];
            file.read_exact_at(&mut bytes, offset).map(|()| bytes)
        };
        Ok(Self { start: read_at(0)?, end: read_at(size - length)?, size })
    }
}

/// Like [`Planner::input`], but `check` may refuse a user's file before that is hashed.
pub fn checked_input(
    planner: &Planner,
    settings: &Settings,
    key: &str,
    written: &str,
    check: impl FnOnce(&FileEnds) -> Result<()>,
) -> Result<Input> {
    let path = planner.file().resolve(written);
    if planner.file().producers_of(written).is_empty() && path.is_file() {
        check(&FileEnds::read(&path)?)?;
    }
    planner.input(settings, key, written)
}

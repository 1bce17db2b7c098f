//! What `stat` says about a file, as evidence that it has not changed.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::Mode;

/// The coarsest clock of a file system in use (FAT's). A file that changed more recently could
/// change again and keep its times.
const SETTLE_TIME: Duration = Duration::from_secs(2);

/// Device and inode.
pub(crate) type FileId = (u64, u64);

/// A file's identity, size and times. It includes the change time, which no program can set back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub(crate) id: FileId,
    pub(crate) size: u64,
    pub(crate) mode: Mode,
    modified: (i64, i64),
    changed: (i64, i64),
}

impl Stamp {
    /// The stamp of a file with this metadata.
    pub fn of(metadata: &Metadata) -> Self {
        Self {
            id: (metadata.dev(), metadata.ino()),
            size: metadata.len(),
            mode: if metadata.mode() & 0o100 == 0 { Mode::Plain } else { Mode::Executable },
            modified: (metadata.mtime(), metadata.mtime_nsec()),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }

    /// Whether the file's times are old enough that a change after `now` gets other ones. A write
    /// through a memory map also needs [`flush_mapped_writes`](crate::flush_mapped_writes).
    pub fn is_settled(&self, now: SystemTime) -> bool {
        let (seconds, nanoseconds) = self.changed;
        let changed = Duration::new(seconds.max(0) as u64, nanoseconds as u32);
        now.duration_since(SystemTime::UNIX_EPOCH).is_ok_and(|now| now >= changed + SETTLE_TIME)
    }
}

//! Kernel locks on keys, so that builds which share a cache do each node once.
//!
//! A key is a range of a single empty file. A file per key would litter the cache, and could not
//! be removed safely. The locks belong to the open file, so they also exclude other threads, and
//! they vanish with the process. The kernel names no process for such a lock, so the range's length
//! is the holder's process id. Ranges start anywhere among 2^62 bytes, and so do not meet.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use crate::CacheKey;
use crate::waiting::aloud;

/// Holds a key until dropped.
#[derive(Debug)]
pub struct KeyLock {
    _file: File,
}

impl KeyLock {
    /// Locks `key` in `file`, unless someone else holds it.
    pub(crate) fn try_acquire(file: File, key: CacheKey) -> io::Result<Option<Self>> {
        Ok(try_lock(&file, key)?.then_some(Self { _file: file }))
    }

    /// Locks `key` in `file`, and waits for whoever holds it.
    pub(crate) fn acquire(file: File, key: CacheKey) -> io::Result<Self> {
        if !try_lock(&file, key)? {
            let wait = || control(&file, libc::F_OFD_SETLKW, key);
            aloud("a part of the cache", || Self::holder(&file, key), wait)?;
        }
        Ok(Self { _file: file })
    }

    /// The id of the process that holds `key` in `file`, in that process's own namespace.
    pub(crate) fn holder(file: &File, key: CacheKey) -> Option<u32> {
        let found = control(file, libc::F_OFD_GETLK, key).ok()?;
        let is_held = i32::from(found.l_type) != libc::F_UNLCK;
        u32::try_from(found.l_len - 1).ok().filter(|&id| is_held && id != 0)
    }
}

fn try_lock(file: &File, key: CacheKey) -> io::Result<bool> {
    match control(file, libc::F_OFD_SETLK, key) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => {
            Ok(false)
        }
        other => other.map(|_| true),
    }
}

/// Applies a locking `command` to the range of `key`, and gives the range as the kernel left it.
fn control(file: &File, command: libc::c_int, key: CacheKey) -> io::Result<libc::flock> {
    let prefix = *key.0.as_bytes().first_chunk().expect("a digest has 32 bytes");
    let mut range = libc::flock {
        l_type: libc::F_WRLCK as _,
        l_whence: libc::SEEK_SET as _,
        l_start: (u64::from_le_bytes(prefix) >> 2) as _,
        l_len: (std::process::id() + 1).into(),
        l_pid: 0,
    };
    // SAFETY: the descriptor is open, and `range` outlives the call.
    while unsafe { libc::fcntl(file.as_raw_fd(), command, &mut range) } != 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    Ok(range)
}

//! Kernel locks on keys, so that builds which share a cache do each node once.
//!
//! A key is one byte of a single empty file. A file per key would litter the cache, and could not
//! be removed safely. The locks belong to the open file, so they also exclude other threads, and
//! they vanish with the process.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use crate::CacheKey;

/// Holds a key until dropped.
#[derive(Debug)]
pub struct KeyLock {
    _file: File,
}

impl KeyLock {
    /// Locks `key` in `file`. Without `wait`, gives `None` if someone else holds it.
    pub(crate) fn acquire(file: File, key: CacheKey, wait: bool) -> io::Result<Option<Self>> {
        let prefix = *key.0.as_bytes().first_chunk().expect("a digest has 32 bytes");
        let range = libc::flock {
            l_type: libc::F_WRLCK as _,
            l_whence: libc::SEEK_SET as _,
            l_start: (u64::from_le_bytes(prefix) >> 2) as _,
            l_len: 1,
            l_pid: 0,
        };
        let command = if wait { libc::F_OFD_SETLKW } else { libc::F_OFD_SETLK };
        loop {
            // SAFETY: the descriptor is open, and `range` outlives the call.
            if unsafe { libc::fcntl(file.as_raw_fd(), command, &range) } == 0 {
                return Ok(Some(Self { _file: file }));
            }
            let error = io::Error::last_os_error();
            match error.raw_os_error() {
                Some(libc::EINTR) => {}
                Some(libc::EAGAIN | libc::EACCES) => return Ok(None),
                _ => return Err(error),
            }
        }
    }
}

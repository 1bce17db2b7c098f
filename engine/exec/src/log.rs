//! A node's log, of which only the end is kept.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::unix::fs::FileExt;

/// How many bytes of a log are kept. While it is written, it grows to twice that at most.
const MAX_LOG: u64 = 4 << 20;

/// The end of a log: as much as is kept.
pub fn log_tail(log: &File) -> io::Result<Vec<u8>> {
    let size = log.metadata()?.len();
    let mut tail = vec![0; size.min(MAX_LOG) as usize];
    log.read_exact_at(&mut tail, size.saturating_sub(MAX_LOG))?;
    Ok(tail)
}

/// Adds `bytes` to a log, and drops its start if it has grown too long.
pub(crate) fn append(mut log: &File, bytes: &[u8]) -> io::Result<()> {
    if bytes.is_empty() {
        return Ok(());
    }
    if log.metadata()?.len() + bytes.len() as u64 > 2 * MAX_LOG {
        let tail = log_tail(log)?;
        log.set_len(0)?;
        log.rewind()?;
        log.write_all(&tail)?;
    }
    log.write_all(bytes)
}

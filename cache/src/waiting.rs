//! Waiting for a lock aloud: a wait that lasts names the process that holds the lock.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;

/// A shorter wait is over before its line could be read.
const PATIENCE: Duration = Duration::from_millis(500);

static SHOW: OnceLock<fn(&str)> = OnceLock::new();

/// The line that was shown last, so that threads which wait for one lock say so once.
static LAST_LINE: Mutex<String> = Mutex::new(String::new());

/// Has `show` called with the words that follow "Waiting" whenever a wait for a lock lasts.
pub fn show_waits_with(show: fn(&str)) {
    let _ = SHOW.set(show);
}

/// Locks the folder at `path` until the result is dropped or the process dies.
pub fn lock_folder(path: &Path) -> Result<File> {
    let lock = || -> io::Result<File> {
        let folder = File::open(path)?;
        match folder.try_lock() {
            Err(TryLockError::WouldBlock) => {
                aloud(&path.to_string_lossy(), || holder_of(&folder), || folder.lock())?;
            }
            other => other?,
        }
        Ok(folder)
    };
    lock().with_context(|| format!("cannot lock {}", path.display()))
}

/// Calls `wait`. If that lasts, says that the process which `holder` names has locked `what`.
pub(crate) fn aloud<T>(
    what: &str,
    holder: impl Fn() -> Option<u32> + Send,
    wait: impl FnOnce() -> T,
) -> T {
    let Some(show) = SHOW.get() else { return wait() };
    std::thread::scope(|scope| {
        let (_until_the_wait_ends, ended) = channel::<()>();
        let watch = move || {
            while ended.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
                let line = match holder() {
                    Some(id) if id == std::process::id() => continue,
                    Some(id) => format!("for process {id}, which has locked {what}"),
                    None => format!("for another process, which has locked {what}"),
                };
                let mut last = LAST_LINE.lock();
                if *last != line {
                    show(&line);
                    *last = line;
                }
                return;
            }
        };
        // Without a thread, the wait is only silent.
        let _ = std::thread::Builder::new().spawn_scoped(scope, watch);
        wait()
    })
}

/// The process that has locked `file`, if it is visible from here.
///
/// A line of /proc/locks reads `1: FLOCK ADVISORY WRITE PID MAJOR:MINOR:INODE 0 EOF`. The device is
/// not compared: on Btrfs and overlays it is not the one that `stat` gives.
fn holder_of(file: &File) -> Option<u32> {
    let inode = format!(":{}", file.metadata().ok()?.ino());
    let holder = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, "FLOCK", _, _, id, file, ..] if file.ends_with(&inode) => id.parse().ok(),
        _ => None,
    };
    std::fs::read_to_string("/proc/locks").ok()?.lines().filter_map(holder).find(|&id| id != 0)
}

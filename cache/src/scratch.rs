//! Private folders that do not outlive their process for long.
//!
//! A session's folder is locked while its process lives. Whoever opens the next session removes
//! the folders that are not locked, which is all that `kill -9` leaves behind.

use std::fs::File;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};

use crate::waiting::lock_folder;

const PREFIX: &str = "session-";
const STARTED: &str = "started";
const CLAIMED: &str = "claimed";

/// A folder for one process's temporary files, removed when dropped.
#[derive(Debug)]
pub struct Scratch {
    path: PathBuf,
    next: AtomicU64,
    _lock: File,
}

impl Scratch {
    /// Starts a session in `parent`, and clears away those whose process has died.
    pub fn open(parent: &Path) -> Result<Self> {
        remove_dead_sessions(parent)?;
        // Held so that no sweep sees the new folder before it is locked.
        let _gate = lock_folder(parent)?;
        let folder = tempfile::Builder::new()
            .prefix(PREFIX)
            .permissions(PermissionsExt::from_mode(0o755))
            .tempdir_in(parent)
            .with_context(|| format!("cannot create a folder in {}", parent.display()))?;
        let lock = lock_folder(folder.path())?;
        fs_err::File::create(folder.path().join(STARTED))?;
        Ok(Self { path: folder.keep(), next: AtomicU64::new(0), _lock: lock })
    }

    /// The session's folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A path in the session's folder that has not been handed out before.
    pub fn fresh_path(&self) -> PathBuf {
        self.path.join(self.next.fetch_add(1, Ordering::Relaxed).to_string())
    }

    /// Removes a folder as far as possible, even if a tool left parts of it read-only.
    pub fn remove(folder: &Path) {
        if std::fs::remove_dir_all(folder).is_err() {
            make_removable(folder);
            let _ = std::fs::remove_dir_all(folder);
        }
    }

    /// Tells other processes' clean-ups that this session may use results whose last use is marked
    /// up to `span` before it began.
    pub(crate) fn claim_uses_before_start(&self, span: Duration) {
        if let (Ok(started), Ok(file)) = (self.started(), File::create(self.path.join(CLAIMED))) {
            let _ = file.set_modified(started - span);
        }
    }

    /// When this session began, by the file system's clock.
    pub(crate) fn started(&self) -> Result<SystemTime> {
        Ok(fs_err::metadata(self.path.join(STARTED))?.modified()?)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        Self::remove(&self.path);
    }
}

/// Removes the sessions in `parent` whose process has died.
pub(crate) fn remove_dead_sessions(parent: &Path) -> Result<()> {
    let gate = lock_folder(parent)?;
    let dead: Vec<_> = sessions(parent)
        .filter_map(|path| {
            let folder = File::open(&path).ok()?;
            folder.try_lock().ok().map(|()| (path, folder))
        })
        .collect();
    drop(gate);
    dead.iter().for_each(|(path, _)| Scratch::remove(path));
    Ok(())
}

/// The earliest mark of use that a result can bear if a running session in `parent` has used it.
pub(crate) fn in_use_since(parent: &Path, except: Option<&Path>) -> Option<SystemTime> {
    sessions(parent)
        .filter(|path| Some(path.as_path()) != except)
        .filter(|path| File::open(path).is_ok_and(|folder| folder.try_lock().is_err()))
        .flat_map(|path| [STARTED, CLAIMED].map(|name| path.join(name)))
        .filter_map(|path| path.metadata().ok()?.modified().ok())
        .min()
}

fn sessions(parent: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = std::fs::read_dir(parent).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(PREFIX))
        .map(|e| e.path())
}

fn make_removable(folder: &Path) {
    let _ = std::fs::set_permissions(folder, PermissionsExt::from_mode(0o700));
    for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            make_removable(&entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_session_removes_dead_ones_and_leaves_live_ones() {
        let parent = tempfile::tempdir().unwrap();
        let live = Scratch::open(parent.path()).unwrap();
        let dead = parent.path().join("session-dead");
        std::fs::create_dir_all(dead.join("work")).unwrap();
        let new = Scratch::open(parent.path()).unwrap();
        assert!(live.path().exists() && !dead.exists());
        let since = || in_use_since(parent.path(), Some(new.path()));
        assert_eq!(since(), Some(live.started().unwrap()));
        live.claim_uses_before_start(Duration::from_secs(9));
        assert_eq!(since(), Some(live.started().unwrap() - Duration::from_secs(9)));
    }
}

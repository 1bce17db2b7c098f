//! Private folders that do not outlive their process for long.
//!
//! A session's folder is locked while its process lives. Whoever opens the next session removes
//! the folders that are not locked, which is all that `kill -9` leaves behind.

use std::fs::File;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use anyhow::{Context, Result};

const PREFIX: &str = "session-";
const STARTED: &str = "started";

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
        // Held so that no sweep sees the new folder before it is locked.
        let gate = lock_folder(parent)?;
        let dead: Vec<_> = sessions(parent)
            .filter_map(|path| {
                let folder = File::open(&path).ok()?;
                folder.try_lock().ok().map(|()| (path, folder))
            })
            .collect();
        let folder = tempfile::Builder::new()
            .prefix(PREFIX)
            .permissions(PermissionsExt::from_mode(0o755))
            .tempdir_in(parent)
            .with_context(|| format!("cannot create a folder in {}", parent.display()))?;
        let lock = lock_folder(folder.path())?;
        fs_err::File::create(folder.path().join(STARTED))?;
        drop(gate);
        dead.iter().for_each(|(path, _)| Self::remove(path));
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

    /// When the oldest other session that still runs beside this one began.
    pub(crate) fn oldest_neighbour(&self) -> Option<SystemTime> {
        sessions(self.path.parent()?)
            .filter(|path| *path != self.path)
            .filter(|path| File::open(path).is_ok_and(|folder| folder.try_lock().is_err()))
            .filter_map(|path| path.join(STARTED).metadata().ok()?.modified().ok())
            .min()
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

fn lock_folder(path: &Path) -> Result<File> {
    let folder = fs_err::File::open(path)?.into_file();
    folder.lock().with_context(|| format!("cannot lock {}", path.display()))?;
    Ok(folder)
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
        assert_eq!(new.oldest_neighbour(), Some(live.started().unwrap()));
    }
}

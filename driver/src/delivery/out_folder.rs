//! A project's `out/`: the locks on its folders, and the place where files wait to be moved in.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};
use mlkiln_cache::{Scratch, lock_folder};
pub use mlkiln_plan::BOOKKEEPING;
use mlkiln_plan::{GITIGNORE, OUT};
use parking_lot::Mutex;
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

/// How the name of one process's staging folder starts, within [`BOOKKEEPING`].
const STAGING: &str = "staging-";

const IGNORE_ALL: &str = "# Written by mlkiln.\n*\n";

/// The `out/` of one project. It need not exist.
pub struct OutFolder {
    /// The folder of Build.toml.
    pub project: PathBuf,
    pub path: PathBuf,
    /// This process's staging folder, and the lock that shows others that it is in use.
    staging: Mutex<Option<(PathBuf, File)>>,
    next_number: AtomicUsize,
}

impl OutFolder {
    pub fn of(project: &Path) -> Self {
        Self {
            project: project.to_owned(),
            path: project.join(OUT),
            staging: Mutex::default(),
            next_number: AtomicUsize::default(),
        }
    }

    /// Where `folder` really is, if it or `out/` is a link. Makes `out/` if it is missing.
    pub fn locate(&self, folder: &str) -> Result<PathBuf> {
        fs_err::create_dir_all(&self.path)?;
        let path = self.path.join(folder);
        let existing = nearest_existing(&path);
        let mut real = fs_err::canonicalize(existing)?;
        real.extend(path.strip_prefix(existing)?);
        Ok(real)
    }

    /// Keeps every other thread and process from changing `folder` until the result is dropped.
    ///
    /// The lock is on the folder that really holds the target's folder, so it is the same under
    /// every link and with every cache. The target's folder cannot bear it: it may be missing, and
    /// it is moved while it changes.
    pub fn lock(&self, folder: &str) -> Result<File> {
        let target = self.locate(target_of(folder))?;
        lock_folder(target.parent().unwrap_or(&target))
    }

    /// Makes an empty folder in this process's staging folder. The caller must hold no
    /// [lock](Self::lock).
    pub fn stage(&self) -> Result<PathBuf> {
        let mut staging = self.staging.lock();
        let (staging, _) = match &mut *staging {
            Some(open) => open,
            empty => empty.insert(self.open_staging()?),
        };
        let path = staging.join(self.next_number.fetch_add(1, Ordering::Relaxed).to_string());
        fs_err::create_dir(&path)?;
        Ok(path)
    }

    fn open_staging(&self) -> Result<(PathBuf, File)> {
        let bookkeeping = self.path.join(BOOKKEEPING);
        let _not_swept_meanwhile = lock_folder(&self.path)?;
        fs_err::create_dir_all(&bookkeeping)?;
        let path = tempfile::Builder::new().prefix(STAGING).tempdir_in(&bookkeeping)?.keep();
        let in_use = lock_folder(&path)?;
        Ok((path, in_use))
    }

    /// Gives `out/`, if it holds anything, a .gitignore for all that is in it. One that is there
    /// stays, unless it is empty, as a write that was cut short leaves it.
    pub fn hide_from_git(&self) {
        let gitignore = self.path.join(GITIGNORE);
        if !gitignore.symlink_metadata().is_ok_and(|found| found.len() > 0)
            && self.path.read_dir().is_ok_and(|mut entries| entries.next().is_some())
        {
            let _ = std::fs::write(gitignore, IGNORE_ALL);
        }
    }

    /// Removes the .gitignore that mlkiln wrote, if nothing else is left or `all_is_cleaned`; and
    /// then `out/`, if that is empty.
    pub fn tidy(&self, all_is_cleaned: bool) {
        let gitignore = self.path.join(GITIGNORE);
        if (all_is_cleaned || self.path.read_dir().is_ok_and(|entries| entries.count() == 1))
            && std::fs::read(&gitignore).is_ok_and(|text| text == IGNORE_ALL.as_bytes())
        {
            let _ = std::fs::remove_file(gitignore);
        }
        let _ = std::fs::remove_dir(&self.path);
    }

    /// Whether a staged file can be renamed into `folder`, which holds only within one mount.
    pub fn is_on_the_mount_of(&self, folder: &Path) -> Result<bool> {
        let mount = |path: &Path| {
            statx(CWD, path, AtFlags::empty(), StatxFlags::MNT_ID)
                .map(|found| (found.stx_dev_major, found.stx_dev_minor, found.stx_mnt_id))
                .with_context(|| format!("cannot look at {}", path.display()))
        };
        Ok(mount(&self.path)? == mount(nearest_existing(folder))?)
    }

    /// Removes this process's staging folder, and those that killed processes left.
    pub fn sweep(&self) {
        drop(self.staging.lock().take());
        let bookkeeping = self.path.join(BOOKKEEPING);
        if !bookkeeping.exists() {
            return;
        }
        let Ok(_none_opened_meanwhile) = lock_folder(&self.path) else { return };
        for entry in bookkeeping.read_dir().into_iter().flatten().flatten() {
            if entry.file_name().to_string_lossy().starts_with(STAGING)
                && File::open(entry.path()).is_ok_and(|folder| folder.try_lock().is_ok())
            {
                Scratch::remove(&entry.path());
            }
        }
        let _ = std::fs::remove_dir(bookkeeping);
    }
}

/// The target that a delivered folder belongs to.
pub fn target_of(folder: &str) -> &str {
    folder.split_once('/').map_or(folder, |(target, _)| target)
}

fn nearest_existing(path: &Path) -> &Path {
    path.ancestors().find(|path| path.exists()).unwrap_or(path)
}

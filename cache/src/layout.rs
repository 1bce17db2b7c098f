//! The folders of a cache, and the permissions that let several users share them.
//!
//! ```text
//! v1/blobs/ab/DIGEST    bytes
//! v1/results/ab/KEY     records; the modification time is the last use
//! v1/evicted/ab/KEY     empty; the result is not to be taken from another cache either
//! v1/digests/ID         remembered digests of one large file
//! v1/projects/ID/       one project's history, deliveries and logs
//! v1/uses/ID            the results that one project has used
//! v1/tmp/SESSION/       a running build's private files
//! v1/locks              empty; byte ranges of it are locked
//! ```

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Timespec, Timestamps, UTIME_NOW};

use crate::area::Area;
use crate::{CacheKey, Digest};

pub(crate) const BLOBS: &str = "blobs";
pub(crate) const RESULTS: &str = "results";
pub(crate) const EVICTED: &str = "evicted";
pub(crate) const DIGESTS: &str = "digests";
pub(crate) const PROJECTS: &str = "projects";
pub(crate) const USES: &str = "uses";
pub(crate) const TMP: &str = "tmp";
pub(crate) const LOCKS: &str = "locks";

/// One cache folder.
pub(crate) struct Layout {
    pub(crate) root: PathBuf,
    pub(crate) results: Area,
    pub(crate) blobs: Area,
    /// The mode of the cache folder, if it was made for several users: others may write to it, or
    /// it is set-group-ID. Results and blobs then get the same rights, whatever the writer's umask.
    shared_mode: Option<u32>,
}

impl Layout {
    pub(crate) fn at(folder: &Path) -> Self {
        let mode = std::fs::metadata(folder).ok().map(|found| found.permissions().mode() & 0o2777);
        let root = folder.join("v1");
        Self {
            results: Area::at(&root.join(RESULTS)),
            blobs: Area::at(&root.join(BLOBS)),
            root,
            shared_mode: mode.filter(|mode| mode & 0o022 != 0 || mode & 0o2040 == 0o2040),
        }
    }

    /// Opens `folder` for writing, or says why that is impossible. A new cache is private, unless
    /// its folder was made for several users.
    pub(crate) fn create(folder: &Path) -> io::Result<Self> {
        if !folder.is_dir() {
            fs_err::create_dir_all(folder.parent().unwrap_or(folder))?;
            make_private_folder(folder)?;
        }
        let layout = Self::at(folder);
        match layout.shared_mode {
            Some(_) => layout.make_folder(&layout.root)?,
            None => make_private_folder(&layout.root)?,
        }
        for name in [BLOBS, RESULTS, DIGESTS, PROJECTS, TMP] {
            layout.make_folder(&layout.root.join(name))?;
        }
        rustix::fs::access(layout.root.join(TMP), rustix::fs::Access::WRITE_OK)?;
        layout.open_locks()?;
        // Its areas may not have existed when it was first opened.
        Ok(Self::at(folder))
    }

    pub(crate) fn blob(&self, digest: Digest) -> PathBuf {
        self.entry(BLOBS, digest)
    }

    pub(crate) fn result(&self, key: CacheKey) -> PathBuf {
        self.entry(RESULTS, key.0)
    }

    pub(crate) fn eviction(&self, key: CacheKey) -> PathBuf {
        self.entry(EVICTED, key.0)
    }

    /// The place in `area` for what concerns this user's builds of `project`.
    pub(crate) fn of_project(&self, area: &str, project: &Path) -> PathBuf {
        let user = rustix::process::geteuid().as_raw();
        let id = Digest::of_value("project", &(project.as_os_str().as_bytes(), user));
        self.root.join(area).join(&id.hex()[..32])
    }

    fn entry(&self, area: &str, digest: Digest) -> PathBuf {
        let hex = digest.hex();
        let mut path = PathBuf::with_capacity(self.root.as_os_str().len() + 80);
        path.extend([self.root.as_path(), area.as_ref(), hex[..2].as_ref(), (*hex).as_ref()]);
        path
    }

    pub(crate) fn open_locks(&self) -> io::Result<File> {
        let mut options = fs_err::File::options();
        options.read(true).write(true).create(true);
        let file = options.open(self.root.join(LOCKS))?.into_file();
        self.share(&file);
        Ok(file)
    }

    /// Gives `file` the cache's rights. Only its owner can, and has done so.
    pub(crate) fn share(&self, file: &File) {
        if let Some(mode) = self.shared_mode {
            let _ = file.set_permissions(Permissions::from_mode(mode & 0o666));
        }
    }

    /// Lets the cache's other users see that the session in `folder` runs, but not write to it.
    pub(crate) fn show_session(&self, folder: &Path) {
        if let Some(mode) = self.shared_mode {
            let _ = std::fs::set_permissions(folder, Permissions::from_mode(mode & !0o022));
        }
    }

    pub(crate) fn make_folder(&self, path: &Path) -> io::Result<()> {
        match (fs_err::create_dir(path), self.shared_mode) {
            (Ok(()), Some(mode)) => fs_err::set_permissions(path, Permissions::from_mode(mode)),
            (Err(error), _) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
            _ => Ok(()),
        }
    }

    /// Moves a finished file to its place.
    pub(crate) fn publish(&self, from: &Path, to: &Path) -> io::Result<()> {
        if std::fs::rename(from, to).is_ok() {
            return Ok(());
        }
        let folders = to.ancestors().skip(1).take_while(|folder| folder.starts_with(&self.root));
        for folder in folders.collect::<Vec<_>>().into_iter().rev() {
            self.make_folder(folder)?;
        }
        fs_err::rename(from, to)
    }
}

fn make_private_folder(path: &Path) -> io::Result<()> {
    match std::fs::DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}

/// Dates `file` to the present: the one time that a user may set on another user's writable file.
pub(crate) fn touch(file: &File) -> io::Result<()> {
    let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
    Ok(rustix::fs::futimens(file, &Timestamps { last_access: now, last_modification: now })?)
}

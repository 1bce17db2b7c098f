//! A folder of entries named by digest, held open so that a look-up walks two names and allocates
//! nothing. A build with nothing to do consists mostly of these look-ups.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags};
use rustix::io::Errno;

use crate::Digest;

/// The `results` or `blobs` folder of a cache.
pub(crate) struct Area {
    path: PathBuf,
    held: Option<OwnedFd>,
}

impl Area {
    pub(crate) fn at(path: &Path) -> Self {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Self { path: path.to_owned(), held: rustix::fs::open(path, flags, Mode::empty()).ok() }
    }

    /// Gives what `look` finds for an entry, given a folder and the entry's path from there. A miss
    /// is tried again by the whole path, since the folder may have been deleted and made anew.
    fn find<T>(&self, digest: Digest, look: impl Fn(BorrowedFd, &Path) -> Option<T>) -> Option<T> {
        let name = EntryName::of(digest);
        let quickly = self.held.as_ref().and_then(|folder| look(folder.as_fd(), name.as_path()));
        quickly.or_else(|| look(CWD, &self.path.join(name.as_path())))
    }

    /// Opens an entry for reading.
    pub(crate) fn open(&self, digest: Digest) -> Option<File> {
        self.find(digest, |folder, path| {
            let open = |flags| {
                let flags = flags | OFlags::RDONLY | OFlags::CLOEXEC;
                rustix::fs::openat(folder, path, flags, Mode::empty())
            };
            // Noting the access would write the inode. Only the file's owner may decline that.
            let opened = match open(OFlags::NOATIME) {
                Err(Errno::PERM) => open(OFlags::empty()),
                other => other,
            };
            opened.ok().map(File::from)
        })
    }

    /// The length of an entry, if it is a regular file.
    pub(crate) fn size_of(&self, digest: Digest) -> Option<u64> {
        let found = self
            .find(digest, |folder, path| rustix::fs::statat(folder, path, AtFlags::empty()).ok())?;
        FileType::from_raw_mode(found.st_mode).is_file().then_some(found.st_size as u64)
    }
}

/// An entry's path in its area: `ab/DIGEST`.
struct EntryName([u8; 67]);

impl EntryName {
    fn of(digest: Digest) -> Self {
        let hex = digest.hex();
        let mut name = [0; 67];
        name[..2].copy_from_slice(&hex.as_bytes()[..2]);
        name[2] = b'/';
        name[3..].copy_from_slice(hex.as_bytes());
        Self(name)
    }

    fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }
}

#[cfg(test)]
mod tests {
    use crate::Store;

    #[test]
    fn a_blob_is_found_after_its_folder_was_deleted_and_made_anew() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).unwrap();
        std::fs::remove_dir_all(folder.path().join("v1/blobs")).unwrap();
        let blob = store.put(b"bytes").unwrap();
        assert!(store.has(blob));
        assert_eq!(store.read(blob).unwrap(), b"bytes");
    }
}

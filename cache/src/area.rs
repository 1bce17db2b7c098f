//! A folder of entries named by digest, held open so that a look-up walks two names and allocates
//! nothing. A build with nothing to do consists mostly of these look-ups.

use std::ffi::CStr;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;

use crate::Digest;

/// The `results` or `blobs` folder of a cache. One that cannot be opened has no entries.
pub(crate) struct Area(Option<OwnedFd>);

impl Area {
    pub(crate) fn at(path: &Path) -> Self {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Self(rustix::fs::open(path, flags, Mode::empty()).ok())
    }

    /// Opens an entry for reading.
    pub(crate) fn open(&self, digest: Digest) -> Option<File> {
        let folder = self.0.as_ref()?;
        let name = EntryName::of(digest);
        let open = |flags| {
            let flags = flags | OFlags::RDONLY | OFlags::CLOEXEC;
            rustix::fs::openat(folder, name.as_c_str(), flags, Mode::empty())
        };
        // Noting the access would write the inode. Only the file's owner may decline that.
        match open(OFlags::NOATIME) {
            Err(Errno::PERM) => open(OFlags::empty()),
            other => other,
        }
        .ok()
        .map(File::from)
    }

    /// The length of an entry, if it is a regular file.
    pub(crate) fn size_of(&self, digest: Digest) -> Option<u64> {
        let name = EntryName::of(digest);
        let found = rustix::fs::statat(self.0.as_ref()?, name.as_c_str(), AtFlags::empty()).ok()?;
        FileType::from_raw_mode(found.st_mode).is_file().then_some(found.st_size as u64)
    }
}

/// `ab/DIGEST`, and a NUL.
struct EntryName([u8; 68]);

impl EntryName {
    fn of(digest: Digest) -> Self {
        let hex = digest.hex();
        let mut name = [0; 68];
        name[..2].copy_from_slice(&hex.as_bytes()[..2]);
        name[2] = b'/';
        name[3..67].copy_from_slice(hex.as_bytes());
        Self(name)
    }

    fn as_c_str(&self) -> &CStr {
        CStr::from_bytes_with_nul(&self.0).expect("only the last byte is NUL")
    }
}

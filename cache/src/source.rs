//! Inputs that stay where they are: a file, or a slice of one.

use std::fmt;
use std::fs::File;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;

use crate::stamp::FileId;
use crate::verified::{VerifiedReader, copy_range};
use crate::{Blob, Digest, Mode, Stamp};

/// A path that may have to be downloaded or installed first.
pub trait Fetch: Send + Sync {
    /// Makes the path exist, and gives it. Many threads call this often, so do the work only once.
    fn fetch(&self) -> Result<PathBuf>;
}

impl Fetch for PathBuf {
    fn fetch(&self) -> Result<PathBuf> {
        Ok(self.clone())
    }
}

/// A file no longer holds the bytes that a node was keyed on.
#[derive(Debug, thiserror::Error)]
#[error("{} changed while it was in use, so nothing was stored; run the build again", .0.display())]
pub struct Changed(pub PathBuf);

/// A local file as it was when it was hashed.
pub(crate) struct Observation {
    pub(crate) path: PathBuf,
    pub(crate) stamp: Stamp,
    /// Whether any change to the file's bytes must show in its stamp.
    pub(crate) stamp_is_reliable: bool,
    /// Where to report that the remembered digest was wrong.
    pub(crate) disproved: Arc<Mutex<Vec<FileId>>>,
}

#[derive(Clone)]
enum Place {
    Local(Arc<Observation>),
    Pinned(Arc<dyn Fetch>),
}

/// Bytes with a known digest in a file that mlkiln does not own. Every read is checked against the
/// digest, so work that reads only through a `Source` matches its key whatever happens to the file.
#[derive(Clone)]
pub struct Source {
    blob: Blob,
    offset: u64,
    place: Place,
}

impl Source {
    pub(crate) fn local(observed: Arc<Observation>, range: Range<u64>, digest: Digest) -> Self {
        let blob = Blob { digest, size: range.end - range.start };
        Self { blob, offset: range.start, place: Place::Local(observed) }
    }

    /// `blob` at `offset` in a file that is fetched only if the bytes are read.
    pub fn pinned(file: Arc<dyn Fetch>, offset: u64, blob: Blob) -> Self {
        Self { blob, offset, place: Place::Pinned(file) }
    }

    /// The digest of the bytes.
    pub fn digest(&self) -> Digest {
        self.blob.digest
    }

    /// The length in bytes.
    pub fn size(&self) -> u64 {
        self.blob.size
    }

    /// The digest and the length.
    pub fn blob(&self) -> Blob {
        self.blob
    }

    /// Where the bytes start in their file.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Whether the file can be run.
    pub fn mode(&self) -> Mode {
        match &self.place {
            Place::Local(observed) => observed.stamp.mode,
            Place::Pinned(_) => Mode::Plain,
        }
    }

    /// A digest of the bytes and the mode, for work that sees both.
    pub fn digest_with_mode(&self) -> Digest {
        self.mode().mark(self.blob.digest)
    }

    /// The file, fetched if need be. What is read from it directly is not verified.
    pub fn path(&self) -> Result<PathBuf> {
        match &self.place {
            Place::Local(observed) => Ok(observed.path.clone()),
            Place::Pinned(file) => file.fetch(),
        }
    }

    /// Streams the bytes. The read that reaches the end fails if they were not the right ones.
    pub fn reader(&self) -> Result<impl Read + Send + use<>> {
        let (path, file) = self.open()?;
        let source = self.clone();
        let on_mismatch = move || io::Error::other(source.mismatch(&path));
        Ok(VerifiedReader::new(file, self.offset, self.blob, on_mismatch))
    }

    /// Reads the bytes, and checks them against the digest.
    pub fn read(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; usize::try_from(self.blob.size)?];
        self.reader()?.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    /// Writes the bytes to `sink`, which must be discarded if this fails.
    pub fn copy_to(&self, sink: &mut dyn Write) -> Result<()> {
        let (path, file) = self.open()?;
        let range = self.offset..self.offset.saturating_add(self.blob.size);
        let digest = copy_range(&file, range, sink);
        if digest.with_context(|| format!("cannot copy {}", path.display()))? != self.blob.digest {
            return Err(self.mismatch(&path).into());
        }
        Ok(())
    }

    /// Fails with [`Changed`] if a local file no longer holds these bytes.
    pub fn check_unchanged(&self) -> Result<()> {
        let Place::Local(observed) = &self.place else { return Ok(()) };
        let changed = || Changed(observed.path.clone());
        let now = Stamp::of(&std::fs::metadata(&observed.path).map_err(|_| changed())?);
        // A whole file may be a tool, which runs unverified, so it needs a reliable stamp.
        // A slice is checked whenever it is read.
        let whole = self.blob.size == observed.stamp.size;
        if now == observed.stamp && (observed.stamp_is_reliable || !whole) {
            return Ok(());
        }
        if whole && (now.size, now.mode) != (observed.stamp.size, observed.stamp.mode) {
            return Err(changed().into());
        }
        self.copy_to(&mut io::sink())
    }

    fn open(&self) -> Result<(PathBuf, File)> {
        let path = self.path()?;
        let file = fs_err::File::open(&path)?.into_file();
        Ok((path, file))
    }

    fn mismatch(&self, path: &Path) -> Mismatch {
        match &self.place {
            Place::Local(observed) => {
                observed.disproved.lock().push(observed.stamp.id);
                Mismatch::Changed(Changed(path.to_owned()))
            }
            Place::Pinned(_) => Mismatch::NotAsPinned(path.to_owned()),
        }
    }
}

#[derive(Debug, thiserror::Error)]
enum Mismatch {
    #[error(transparent)]
    Changed(Changed),
    #[error("{} differs from its pinned content; delete it to fetch it again", .0.display())]
    NotAsPinned(PathBuf),
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Source({:?}, {} bytes)", self.blob.digest, self.blob.size)
    }
}

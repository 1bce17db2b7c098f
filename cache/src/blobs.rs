//! Bytes into and out of the store. Whatever comes out has been checked against its digest.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::layout::Layout;
use crate::relay::write_behind;
use crate::verified::{Hashing, VerifiedReader, copy_range};
use crate::{Blob, CacheKey, Content, Digest, Mode, Source, Stamp, Store};

/// Below this size a copy is as cheap as asking for a reflink.
const WORTH_A_REFLINK: u64 = 1 << 20;

/// How many chunks of a file may wait to be written. So few stay in the processor's cache.
const WAITING_CHUNKS: usize = 8;

/// A blob that a result names is missing or damaged. Running its producer again heals that.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the cached blob {} is missing or damaged", .0.digest.short())]
pub struct Lost(pub Blob);

impl Lost {
    /// The loss behind `error`, also if it passed through a reader.
    pub fn behind(error: &anyhow::Error) -> Option<Self> {
        error.chain().find_map(|cause| {
            let wrapped = || cause.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref();
            cause.downcast_ref().or_else(wrapped).copied()
        })
    }
}

/// Streams one blob into the store. Nothing is visible until it is finished.
pub struct BlobWriter {
    store: Store,
    path: tempfile::TempPath,
    file: Hashing<BufWriter<fs_err::File>>,
}

impl BlobWriter {
    /// The blob that has been written so far.
    pub fn blob(&self) -> Blob {
        self.file.blob()
    }

    /// Publishes the blob. It replaces an older copy, which may be damaged.
    pub fn finish(mut self) -> Result<Blob> {
        self.file.flush()?;
        let blob = self.blob();
        let layout = self.store.layout();
        layout.publish(&self.path, &layout.blob(blob.digest))?;
        self.path.disable_cleanup(true);
        Ok(blob)
    }

    /// Publishes the blob only if it is the `expected` one.
    pub fn finish_as(self, expected: Blob) -> Result<()> {
        ensure!(self.blob() == expected, "got other bytes for blob {}", expected.digest.short());
        self.finish().map(drop)
    }
}

impl Write for BlobWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Store {
    /// A writer for a new blob.
    pub fn writer(&self) -> Result<BlobWriter> {
        let (path, file) = self.new_file()?;
        let path = tempfile::TempPath::try_from_path(path)?;
        let file = Hashing::new(BufWriter::with_capacity(64 << 10, file));
        Ok(BlobWriter { store: self.clone(), path, file })
    }

    /// Stores `bytes`.
    pub fn put(&self, bytes: &[u8]) -> Result<Blob> {
        let mut writer = self.writer()?;
        writer.write_all(bytes)?;
        writer.finish()
    }

    /// Makes `bytes` a blob for the rest of this session. They are kept in memory, and stored only
    /// if the blob is read.
    pub fn hold(&self, bytes: Vec<u8>) -> Blob {
        let blob = Blob::of(&bytes);
        self.held().insert(blob, bytes.into());
        blob
    }

    /// The digest of a file's bytes, as `b3sum` prints it. A file of several sections is read,
    /// unless a cache [knows](Self::known_digest_of_bytes) its digest.
    pub fn digest_of_bytes(&self, content: &Content) -> Result<Digest> {
        if let Some(digest) = self.known_digest_of_bytes(content)? {
            return Ok(digest);
        }
        let mut sink = Hashing::new(io::sink());
        self.copy_to(content, &mut sink)?;
        self.remember_digest_of_bytes(content, sink.blob().digest)?;
        Ok(sink.blob().digest)
    }

    /// The digest of a file's bytes, if that can be had without reading them.
    pub fn known_digest_of_bytes(&self, content: &Content) -> Result<Option<Digest>> {
        match content.sections[..] {
            [] if content.mode == Mode::Folder => Ok(Some(content.digest())),
            [] => Ok(Some(Digest::of(""))),
            [only] => Ok(Some(only.digest)),
            _ => self.recall(CacheKey::of("digest of sections", &content.sections)),
        }
    }

    /// Notes the digest that the bytes of a file of several sections were found to have.
    pub fn remember_digest_of_bytes(&self, content: &Content, digest: Digest) -> Result<()> {
        if content.sections.len() > 1 && self.known_digest_of_bytes(content)? != Some(digest) {
            self.remember(CacheKey::of("digest of sections", &content.sections), &digest)?;
        }
        Ok(())
    }

    /// Stores a copy of a source.
    pub fn put_source(&self, source: &Source) -> Result<Blob> {
        let mut writer = self.writer()?;
        source.copy_to(&mut writer)?;
        writer.finish()
    }

    /// Stores a copy of a file, with its mode.
    pub fn put_file(&self, path: &Path) -> Result<Content> {
        let found = fs_err::metadata(path)?;
        ensure!(found.is_file(), "{} is not a regular file", path.display());
        let mut writer = self.writer()?;
        copy_range(fs_err::File::open(path)?.file(), 0..found.len(), &mut writer)?;
        let private = found.mode() & 0o077 == 0;
        Ok(Content { sections: vec![writer.finish()?], mode: Stamp::of(&found).mode, private })
    }

    /// Whether this machine has a file of the right size for `blob`. It is not read.
    pub fn has(&self, blob: Blob) -> bool {
        self.locate(blob).is_some()
    }

    /// Downloads those of `blobs` that this machine lacks, as far as the shared cache has them.
    /// Reading does this by itself; asking for many at once lets them travel in parallel.
    pub fn prefetch(&self, blobs: impl IntoIterator<Item = Blob>) -> Result<()> {
        let Some(remote) = self.remote() else { return Ok(()) };
        let mut missing: Vec<_> = blobs.into_iter().filter(|&blob| !self.has(blob)).collect();
        missing.retain(|blob| !self.held().contains_key(blob));
        missing.sort_unstable();
        missing.dedup();
        if missing.is_empty() { Ok(()) } else { remote.download(self, &missing) }
    }

    /// Streams a blob. The read that reaches the end fails with [`Lost`] if it is damaged.
    pub fn reader(&self, blob: Blob) -> Result<impl Read + Send + use<>> {
        let (path, file) = self.open_blob(blob)?;
        let store = self.clone();
        Ok(VerifiedReader::new(file, 0, blob, move || io::Error::other(store.discard(&path, blob))))
    }

    /// The bytes of a blob, checked.
    pub fn read(&self, blob: Blob) -> Result<Vec<u8>> {
        let mut reader = self.reader(blob)?;
        let mut bytes = vec![0; usize::try_from(blob.size)?];
        reader.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    /// The bytes of a file, checked.
    pub fn read_content(&self, content: &Content) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.copy_to(content, &mut bytes)?;
        Ok(bytes)
    }

    /// Writes a file's bytes to `sink`, which must be discarded if this fails.
    pub fn copy_to(&self, content: &Content, sink: &mut dyn Write) -> Result<()> {
        self.prefetch(content.sections.iter().copied())?;
        content.sections.iter().try_for_each(|&blob| self.copy_blob(blob, sink))
    }

    /// Reads a blob only to check it.
    pub fn check(&self, blob: Blob) -> Result<()> {
        self.copy_blob(blob, &mut io::sink())
    }

    /// The file of a blob that has just been checked, for a reader that takes slices of it. It is
    /// the cache's own, so it must not be changed.
    pub fn checked_path(&self, blob: Blob) -> Result<PathBuf> {
        self.check(blob)?;
        Ok(self.open_blob(blob)?.0)
    }

    /// Creates the new file `path` from `content`, and gives the digest of its bytes. It uses a
    /// reflink where the file system can, but never a hard link: root writes through read-only
    /// modes, and would change the cache.
    pub fn write_file(&self, content: &Content, path: &Path) -> Result<Digest> {
        self.create(content, path, 0o777)
    }

    /// Like [`write_file`](Self::write_file), for a file that the user gets: a private one stays so.
    pub fn deliver_file(&self, content: &Content, path: &Path) -> Result<Digest> {
        self.create(content, path, if content.private { 0o700 } else { 0o777 })
    }

    fn create(&self, content: &Content, path: &Path, most_rights: u32) -> Result<Digest> {
        let mode = match content.mode {
            Mode::Folder => return Ok(fs_err::create_dir_all(path).map(|()| content.digest())?),
            Mode::Executable => 0o777,
            Mode::Plain => 0o666,
        };
        let mut options = File::options();
        let file =
            options.read(true).write(true).create_new(true).mode(mode & most_rights).open(path);
        let file = file.with_context(|| format!("cannot create {}", path.display()))?;
        self.fill(file, content).with_context(|| format!("cannot write {}", path.display()))
    }

    fn fill(&self, mut file: File, content: &Content) -> Result<Digest> {
        let [blob] = content.sections[..] else {
            return write_behind(file, WAITING_CHUNKS, |file| {
                let mut sink = Hashing::new(file);
                self.copy_to(content, &mut sink)?;
                Ok(sink.blob().digest)
            });
        };
        if blob.size >= WORTH_A_REFLINK
            && let (origin, stored) = self.open_blob(blob)?
            && rustix::fs::ioctl_ficlone(&file, &stored).is_ok()
        {
            let digest = copy_range(&file, 0..blob.size, &mut io::sink())?;
            ensure!(digest == blob.digest, self.discard(&origin, blob));
        } else {
            self.copy_blob(blob, &mut file)?;
        }
        Ok(blob.digest)
    }

    fn copy_blob(&self, blob: Blob, sink: &mut dyn Write) -> Result<()> {
        let (path, file) = self.open_blob(blob)?;
        ensure!(copy_range(&file, 0..blob.size, sink)? == blob.digest, self.discard(&path, blob));
        Ok(())
    }

    fn open_blob(&self, blob: Blob) -> Result<(PathBuf, File)> {
        let held = self.held().get(&blob).cloned();
        match held {
            Some(bytes) => drop(self.put(&bytes)?),
            None => self.prefetch([blob])?,
        }
        let path = self.locate(blob).ok_or(Lost(blob))?.blob(blob.digest);
        match fs_err::File::open(&path) {
            Ok(file) => Ok((path, file.into_file())),
            Err(error) => Err(match error.kind() {
                io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied => {
                    self.discard(&path, blob).into()
                }
                _ => error.into(),
            }),
        }
    }

    /// The cache folder that has a file of the right size for `blob`.
    fn locate(&self, blob: Blob) -> Option<&Layout> {
        let holds = |layout: &&Layout| layout.blobs.size_of(blob.digest) == Some(blob.size);
        let is_sound =
            |layout: &&Layout| !self.damaged_read_only().contains(&layout.blob(blob.digest));
        let mut layouts = self.layouts();
        layouts.next().filter(holds).or_else(|| layouts.filter(holds).find(is_sound))
    }

    /// Takes a damaged blob out of use, and gives the error to report.
    fn discard(&self, path: &Path, blob: Blob) -> Lost {
        if path.starts_with(&self.layout().root) {
            let _ = std::fs::remove_file(path);
        } else {
            self.damaged_read_only().insert(path.to_owned());
        }
        Lost(blob)
    }
}

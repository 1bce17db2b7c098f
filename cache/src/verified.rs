//! Reading a range of a file against its digest.

use std::fs::File;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::{Blob, Digest};

/// Small enough to stay in the second-level cache between the read, the hash and the write.
const CHUNK: u64 = 256 << 10;

/// Passes `range` of `file` to `sink` and gives its digest. A file that ends early gives the
/// digest of what there is.
pub(crate) fn copy_range(
    file: &File,
    range: Range<u64>,
    sink: &mut dyn Write,
) -> io::Result<Digest> {
    let mut buffer = vec![0; (range.end - range.start).min(CHUNK) as usize];
    let mut hasher = blake3::Hasher::new();
    let mut at = range.start;
    while at < range.end {
        let wanted = (range.end - at).min(CHUNK) as usize;
        let count = match file.read_at(&mut buffer[..wanted], at) {
            Ok(0) => break,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            other => other?,
        };
        hasher.update(&buffer[..count]);
        sink.write_all(&buffer[..count])?;
        at += count as u64;
    }
    Ok(hasher.finalize().into())
}

/// Reads a blob's worth of a file. The read that would complete it fails if the digest is wrong,
/// so a caller that takes all the bytes cannot miss the check.
pub(crate) struct VerifiedReader<F> {
    file: File,
    at: u64,
    left: u64,
    expected: Digest,
    hasher: blake3::Hasher,
    on_mismatch: F,
}

impl<F: Fn() -> io::Error> VerifiedReader<F> {
    pub(crate) fn new(file: File, offset: u64, blob: Blob, on_mismatch: F) -> Self {
        let hasher = blake3::Hasher::new();
        Self { file, at: offset, left: blob.size, expected: blob.digest, hasher, on_mismatch }
    }
}

impl<F: Fn() -> io::Error> Read for VerifiedReader<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.left.min(buffer.len() as u64) as usize;
        let count = self.file.read_at(&mut buffer[..wanted], self.at)?;
        self.hasher.update(&buffer[..count]);
        self.at += count as u64;
        self.left -= count as u64;
        let cut_short = count == 0 && wanted > 0;
        if cut_short || (self.left == 0 && Digest::from(self.hasher.finalize()) != self.expected) {
            return Err((self.on_mismatch)());
        }
        Ok(count)
    }
}

/// Hashes what passes through it.
pub(crate) struct Hashing<W> {
    sink: W,
    hasher: blake3::Hasher,
}

impl<W> Hashing<W> {
    pub(crate) fn new(sink: W) -> Self {
        Self { sink, hasher: blake3::Hasher::new() }
    }

    pub(crate) fn blob(&self) -> Blob {
        Blob { digest: self.hasher.finalize().into(), size: self.hasher.count() }
    }
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.sink.write(bytes)?;
        self.hasher.update(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.sink.flush()
    }
}

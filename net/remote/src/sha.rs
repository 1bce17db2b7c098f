//! SHA-256, by which the servers name what they store.

use std::io::{self, Read, Write};

use sha2::{Digest as _, Sha256};

use crate::proto::Digest;

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self { hash: hex::encode(Sha256::digest(bytes)), size: bytes.len() as u64 }
    }

    pub fn of_reader(reader: impl Read) -> io::Result<Self> {
        let mut hashing = Hashing::new(io::sink());
        io::copy(&mut io::BufReader::with_capacity(1 << 18, reader), &mut hashing)?;
        Ok(hashing.finish())
    }
}

/// Hashes what is written through it.
pub struct Hashing<W> {
    inner: W,
    hasher: Sha256,
    size: u64,
}

impl<W> Hashing<W> {
    pub fn new(inner: W) -> Self {
        Self { inner, hasher: Sha256::new(), size: 0 }
    }

    pub fn finish(self) -> Digest {
        Digest { hash: hex::encode(self.hasher.finalize()), size: self.size }
    }
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.inner.write(bytes)?;
        self.hasher.update(&bytes[..count]);
        self.size += count as u64;
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

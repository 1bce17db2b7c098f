//! The hashes by which the hub names a file's content.

use std::fmt;
use std::io::{self, Read};

use sha2::Digest as _;

use crate::spec::is_hex;

/// What a file must hash to, in lowercase hexadecimal. It is also the blob's name in the cache.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Checksum {
    /// A large file: the SHA-256 of its bytes.
    Sha256(String),
    /// A file kept in Git: the SHA-1 of `blob SIZE\0` and its bytes.
    GitBlob(String),
}

impl Checksum {
    /// Reads a hash of either kind; its length tells which.
    pub fn from_hex(hex: &str) -> Option<Checksum> {
        if is_hex(hex, 64) {
            Some(Checksum::Sha256(hex.to_owned()))
        } else {
            is_hex(hex, 40).then(|| Checksum::GitBlob(hex.to_owned()))
        }
    }

    pub fn hex(&self) -> &str {
        let (Checksum::Sha256(hex) | Checksum::GitBlob(hex)) = self;
        hex
    }

    /// A hasher of this kind, for a file of `size` bytes.
    pub fn hasher(&self, size: u64) -> Hasher {
        match self {
            Checksum::Sha256(_) => Hasher::sha256(),
            Checksum::GitBlob(_) => {
                Hasher::GitBlob(sha1::Sha1::new_with_prefix(format!("blob {size}\0")))
            }
        }
    }
}

impl fmt::Display for Checksum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Checksum::Sha256(hex) => write!(f, "sha256:{hex}"),
            Checksum::GitBlob(hex) => write!(f, "git:{hex}"),
        }
    }
}

pub(crate) enum Hasher {
    Sha256(sha2::Sha256),
    GitBlob(sha1::Sha1),
}

impl Hasher {
    pub fn sha256() -> Hasher {
        Hasher::Sha256(sha2::Sha256::new())
    }

    pub fn update(&mut self, bytes: &[u8]) {
        match self {
            Hasher::Sha256(hasher) => hasher.update(bytes),
            Hasher::GitBlob(hasher) => hasher.update(bytes),
        }
    }

    /// Hashes all that `reader` has left, and returns how many bytes that was.
    pub fn read(&mut self, mut reader: impl Read) -> io::Result<u64> {
        let mut buffer = vec![0; 1 << 18];
        let mut total = 0;
        loop {
            match reader.read(&mut buffer)? {
                0 => return Ok(total),
                count => {
                    self.update(&buffer[..count]);
                    total += count as u64;
                }
            }
        }
    }

    pub fn finish(self) -> Checksum {
        match self {
            Hasher::Sha256(hasher) => Checksum::Sha256(hex::encode(hasher.finalize())),
            Hasher::GitBlob(hasher) => Checksum::GitBlob(hex::encode(hasher.finalize())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_file_hashes_as_in_git() {
        // `echo hello | git hash-object --stdin`
        let expected = Checksum::from_hex("ce013625030ba8dba906f756967f9e9ca394464a").unwrap();
        let mut hasher = expected.hasher(6);
        hasher.update(b"hello\n");
        assert_eq!(hasher.finish(), expected);
    }
}

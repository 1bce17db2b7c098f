//! What a shared cache must do, and how a store of plain objects does it.

use prost::Message;

use crate::health::Fault;
use crate::proto::{ActionResult, Digest};

/// The largest `ActionResult` that is read: room for half a million chunks.
pub const MAX_RESULT: u64 = 96 << 20;

/// An action cache and a content-addressed store. One call is one try, and nothing is verified.
pub trait Backend: Send + Sync {
    /// The encoded result of `action`.
    fn result(&self, action: &Digest) -> Result<Vec<u8>, Fault>;

    /// Stores `result`. `action` is the encoded action, then the encoded command that it names.
    fn put_result(&self, action: &[Vec<u8>; 2], result: &ActionResult) -> Result<(), Fault>;

    /// Whether the store holds the entry with this digest.
    fn has(&self, digest: &Digest) -> Result<bool, Fault>;

    /// Whether the store is known to lack the entry. One that cannot tell neither has nor lacks it.
    fn lacks(&self, digest: &Digest) -> Result<bool, Fault> {
        Ok(!self.has(digest)?)
    }

    /// Appends an entry to `buffer`. Reading stops soon after the size that `digest` states.
    fn get(&self, digest: &Digest, buffer: &mut Vec<u8>) -> Result<(), Fault>;

    /// Stores `bytes`, whose digest is `digest`.
    fn put(&self, digest: &Digest, bytes: &[u8]) -> Result<(), Fault>;
}

/// A store of named objects, which holds a cache as Bazel's HTTP protocol lays it out:
/// `ac/HASH` and `cas/HASH`.
pub trait Objects: Send + Sync {
    /// Appends at most `limit` bytes of an object to `buffer`.
    fn read(&self, area: &str, hash: &str, limit: u64, buffer: &mut Vec<u8>) -> Result<(), Fault>;

    /// Whether an object exists, if the store can tell.
    fn exists(&self, area: &str, hash: &str) -> Result<Option<bool>, Fault>;

    fn write(&self, area: &str, hash: &str, bytes: &[u8]) -> Result<(), Fault>;
}

impl<T: Objects> Backend for T {
    fn result(&self, action: &Digest) -> Result<Vec<u8>, Fault> {
        let mut bytes = Vec::new();
        self.read("ac", &action.hash, MAX_RESULT, &mut bytes).map(|()| bytes)
    }

    fn put_result(&self, action: &[Vec<u8>; 2], result: &ActionResult) -> Result<(), Fault> {
        let bytes = result.encode_to_vec();
        self.write("ac", &Digest::of(&action[0]).hash, &bytes)
    }

    fn has(&self, digest: &Digest) -> Result<bool, Fault> {
        Ok(self.exists("cas", &digest.hash)? == Some(true))
    }

    fn lacks(&self, digest: &Digest) -> Result<bool, Fault> {
        Ok(self.exists("cas", &digest.hash)? == Some(false))
    }

    fn get(&self, digest: &Digest, buffer: &mut Vec<u8>) -> Result<(), Fault> {
        self.read("cas", &digest.hash, digest.size + 1, buffer)
    }

    fn put(&self, digest: &Digest, bytes: &[u8]) -> Result<(), Fault> {
        self.write("cas", &digest.hash, bytes)
    }
}

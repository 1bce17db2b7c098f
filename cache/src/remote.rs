//! The hook through which a store reaches a shared cache.

use anyhow::Result;

use crate::{Blob, CacheKey, Record, Store};

/// A shared cache. It is never trusted: records pass [`Record::decode`] and blobs pass
/// [`BlobWriter::finish_as`](crate::BlobWriter::finish_as).
///
/// An implementation turns a server's faults into misses and a warning. It returns an error only
/// when the build must stop.
pub trait Remote: Send + Sync {
    /// The result stored under `key`, without its blobs.
    fn record(&self, key: CacheKey) -> Result<Option<Record>>;

    /// Brings `blobs` into `store`. Those that cannot be had are left out.
    fn download(&self, store: &Store, blobs: &[Blob]) -> Result<()>;

    /// Queues a result for upload, its blobs first.
    fn upload(&self, store: &Store, key: CacheKey, record: &Record);

    /// Tells of a result that was found locally, which the remote may lack.
    fn offer(&self, _store: &Store, _key: CacheKey, _record: &Record) {}

    /// Whether the person has been told of a fault, which then explains any lost blob.
    fn has_warned(&self) -> bool {
        false
    }

    /// Waits for the uploads.
    fn finish(&self) -> Result<()>;
}

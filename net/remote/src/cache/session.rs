//! One build's dealings with a shared cache: what it has learnt, and the reading and writing of
//! single entries.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::Result;
use mlkiln_cache::{Blob, CacheKey, Record, Store};
use parking_lot::Mutex;
use prost::Message;

use super::entry::{self, Chunks};
use super::ledger::Ledger;
use super::queue::Queue;
use crate::backend::Backend;
use crate::health::{Fault, Health, Purpose};
use crate::proto::{ActionResult, Digest};
use crate::workers::Buffers;

pub struct Session {
    pub backend: Arc<dyn Backend>,
    pub health: Arc<Health>,
    pub writable: AtomicBool,
    pub buffers: Buffers,
    pub uploads: Queue,
    pub knowledge: Mutex<Knowledge>,
    pub ledger: Mutex<Ledger>,
}

/// What this build has learnt.
#[derive(Default)]
pub struct Knowledge {
    /// How the remote stores each blob, by its own account.
    pub chunks: HashMap<Blob, Chunks>,
    /// Local results that name each blob. The remote's copies of them list its chunks.
    pub named_by: HashMap<Blob, Vec<CacheKey>>,
    /// Blobs that the remote has lost or spoilt. They are not asked for again, and are uploaded
    /// whatever it claims to have.
    pub unusable: HashSet<Blob>,
    /// Held while a blob travels, so that it does so once; afterwards, its chunks if it was sent.
    pub transfer_locks: HashMap<Blob, Arc<Mutex<Option<Chunks>>>>,
    /// Local results that the ledger says the remote has, each with a blob of it that is not empty.
    pub in_ledger: Vec<(Store, CacheKey, Option<Blob>)>,
    /// Chunks that the remote has been asked about, and has.
    pub present: HashSet<Digest>,
    /// Results whose upload has been queued, or found unnecessary.
    pub offered: HashSet<CacheKey>,
}

impl Session {
    /// The record under `key`. It also tells how the record's blobs are stored.
    pub fn fetch(&self, key: CacheKey) -> Result<Option<Record>> {
        let Some(mut result) = self.fetch_result(key)? else { return Ok(None) };
        // A server may also move a small record out of its result.
        if let Some(stored) =
            Digest::from_field(&result.stdout_digest).filter(|_| result.stdout_raw.is_empty())
            && stored.size <= Record::MAX_SIZE
            && self.get(&stored, &mut result.stdout_raw)?.is_none()
        {
            return Ok(None);
        }
        let record = Record::decode(key, &result.stdout_raw).ok();
        let Some((chunks, record)) =
            record.and_then(|record| Some((entry::chunks(&result, &record)?, record)))
        else {
            let fault = "holds a result that is damaged, or names a path outside its folder";
            return self.health.complain(fault, "it is rejected, and made here").map(|()| None);
        };
        self.knowledge.lock().chunks.extend(chunks);
        self.ledger.lock().insert(key);
        Ok(Some(record))
    }

    /// The result under `key`, without a record that is stored beside it. A damaged one is empty.
    fn fetch_result(&self, key: CacheKey) -> Result<Option<ActionResult>> {
        let action = Digest::of(&entry::action(key)[0]);
        let ask = || Fault::optional(self.backend.result(&action));
        let Some(Some(bytes)) = self.health.attempt(Purpose::Read, ask)? else { return Ok(None) };
        self.health.totals.received.fetch_add(bytes.len() as u64, Relaxed);
        Ok(Some(ActionResult::decode(&*bytes).unwrap_or_default()))
    }

    /// Whether the remote lacks a sound result of `key`, or the first chunk of that result's `blob`.
    /// It takes two small requests, however large the record is.
    pub fn has_lost(&self, key: CacheKey, blob: Option<Blob>) -> Result<bool> {
        let is_sound = |result: &ActionResult| {
            result.stdout_digest.is_some() || Record::decode(key, &result.stdout_raw).is_ok()
        };
        let Some(result) = self.fetch_result(key)?.filter(is_sound) else { return Ok(true) };
        let chunk = blob.and_then(|blob| entry::first_chunk(&result, blob));
        chunk.map_or(Ok(false), |chunk| self.lacks(&chunk))
    }

    fn lacks(&self, chunk: &Digest) -> Result<bool> {
        Ok(self.health.attempt(Purpose::Write, || self.backend.lacks(chunk))? == Some(true))
    }

    /// Whether the remote lacks the result of `key`, or has lost a chunk of it that `store` can make
    /// up for.
    pub fn needs(&self, store: &Store, key: CacheKey) -> Result<bool> {
        let Some(theirs) = self.fetch(key)? else { return Ok(true) };
        let is_whole_here =
            store.local_record(key).is_ok_and(|ours| ours.sections().all(|blob| store.has(blob)));
        let blobs = theirs
            .blobs()
            .filter(|&blob| store.has(blob) || (is_whole_here && theirs.log != Some(blob)));
        let chunks = blobs.filter_map(|blob| self.knowledge.lock().chunks.get(&blob).cloned());
        for chunk in chunks.flat_map(|chunks| chunks.to_vec()) {
            if self.knowledge.lock().present.contains(&chunk) {
                continue;
            }
            if self.lacks(&chunk)? {
                return Ok(true);
            }
            self.knowledge.lock().present.insert(chunk);
        }
        Ok(false)
    }

    /// Fills `buffer` with an entry, unchecked. Gives whether it exists, if the remote answers.
    pub fn get(&self, digest: &Digest, buffer: &mut Vec<u8>) -> Result<Option<bool>> {
        self.health.attempt(Purpose::Read, || {
            buffer.clear();
            buffer.reserve_exact(digest.size as usize);
            let found = Fault::optional(self.backend.get(digest, buffer));
            self.health.totals.received.fetch_add(buffer.len() as u64, Relaxed);
            Ok(found?.is_some())
        })
    }

    /// Stores an entry, unless the remote has it and is believed.
    pub fn put(&self, bytes: &[u8], overwrite: bool) -> Result<Option<Digest>> {
        let digest = Digest::of(bytes);
        let stored = self.health.attempt(Purpose::Write, || {
            if overwrite || !self.backend.has(&digest)? {
                self.backend.put(&digest, bytes)?;
                self.health.totals.sent.fetch_add(digest.size, Relaxed);
            }
            Ok(())
        })?;
        Ok(stored.map(|()| digest))
    }
}

//! A shared cache behind the store, on any back end.
//!
//! Records are fetched when asked for, and blobs only when read. Uploads run beside the build.

mod blobs;
mod entry;
mod ledger;
mod queue;
mod session;
mod sweep;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, ensure};
use mlkiln_cache::{Blob, CacheKey, Record, Remote, Store};
use parking_lot::Mutex;

use self::ledger::Ledger;
use self::queue::Queue;
use self::session::Session;
pub use self::sweep::SharedFolder;
use crate::backend::Backend;
use crate::health::{Health, Purpose};
use crate::workers::Buffers;

/// How many results are asked for a blob's chunks before it counts as absent.
const MAX_RESULTS_PER_BLOB: usize = 4;

/// A handle on a shared cache.
#[derive(Clone)]
pub struct SharedCache(Arc<Session>);

impl SharedCache {
    pub fn new(
        backend: Arc<dyn Backend>,
        health: Arc<Health>,
        writable: bool,
        store: &Store,
    ) -> Self {
        let ledger = Mutex::new(Ledger::load(store, &health.name));
        Self(Arc::new(Session {
            backend,
            health,
            writable: writable.into(),
            buffers: Buffers::new(),
            uploads: Queue::default(),
            knowledge: Mutex::default(),
            ledger,
        }))
    }

    pub fn stop_uploads(&self) {
        self.0.writable.store(false, Relaxed);
    }

    /// Reads an entry and, if that is allowed, writes one and reads it back.
    pub fn check(&self, store: &Store) -> Result<&'static str> {
        let key = CacheKey::of("remote check", &());
        self.0.fetch(key)?;
        if !self.0.writable.load(Relaxed) {
            return Ok("can be read");
        }
        let record = Record {
            log: Some(store.put(b"mlkiln checks that it can write here\n")?),
            ..Record::default()
        };
        self.0.send(store, key, &record)?;
        ensure!(
            self.0.fetch(key)? == Some(record),
            "the remote {} does not keep what it is sent",
            self.0.health.name
        );
        Ok("can be read and written")
    }

    /// Queues a local result, to be uploaded if the remote lacks any of it.
    fn upload_if_missing(&self, store: &Store, key: CacheKey) {
        let session = self.0.clone();
        let store = store.clone();
        self.0.uploads.push(move || match store.local_record(key) {
            Ok(record) if session.needs(&store, key)? => session.send(&store, key, &record),
            _ => Ok(()),
        });
    }
}

impl Remote for SharedCache {
    fn record(&self, key: CacheKey) -> Result<Option<Record>> {
        self.0.fetch(key)
    }

    fn download(&self, store: &Store, blobs: &[Blob]) -> Result<()> {
        self.0.download(store, blobs)
    }

    fn upload(&self, store: &Store, key: CacheKey, record: &Record) {
        if self.0.writable.load(Relaxed) {
            self.0.knowledge.lock().offered.insert(key);
            let session = self.0.clone();
            let store = store.clone();
            let record = record.clone();
            self.0.uploads.push(move || session.send(&store, key, &record));
        }
    }

    fn offer(&self, store: &Store, key: CacheKey, record: &Record) {
        let mut knowledge = self.0.knowledge.lock();
        if !knowledge.offered.insert(key) {
            return;
        }
        for blob in record.blobs() {
            let named_by = knowledge.named_by.entry(blob).or_default();
            if named_by.len() < MAX_RESULTS_PER_BLOB && !named_by.contains(&key) {
                named_by.push(key);
            }
        }
        match (self.0.writable.load(Relaxed), self.0.ledger.lock().contains(key)) {
            (true, true) => {
                let blob = record.blobs().find(|blob| blob.size > 0);
                knowledge.in_ledger.push((store.clone(), key, blob));
            }
            (true, false) => self.upload_if_missing(store, key),
            (false, _) => {}
        }
    }

    fn has_warned(&self) -> bool {
        self.0.health.totals.first_fault.get().is_some()
    }

    fn finish(&self) -> Result<()> {
        let Session { health, uploads, ledger, knowledge, .. } = &*self.0;
        // One result and one of its chunks show whether the remote has been emptied
        // behind the ledger's back.
        let mut in_ledger = std::mem::take(&mut knowledge.lock().in_ledger);
        fastrand::shuffle(&mut in_ledger);
        // Only a blob that this machine has could be sent again.
        let mut samples =
            in_ledger.iter().map(|(store, key, blob)| (*key, blob.filter(|&blob| store.has(blob))));
        if let Some((key, blob)) =
            samples.clone().find(|(_, blob)| blob.is_some()).or(samples.next())
            && self.0.has_lost(key, blob)?
            && health.serves(Purpose::Write)?
        {
            ledger.lock().clear();
            in_ledger.iter().for_each(|(store, key, _)| self.upload_if_missing(store, *key));
        }
        let drained = uploads.drain(&health.name, &health.totals.sent);
        ledger.lock().save();
        drained.and_then(|()| health.fail_if_required())
    }
}

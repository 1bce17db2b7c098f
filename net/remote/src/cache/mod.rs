//! A shared cache behind the store, on any back end.
//!
//! Records are fetched when asked for, and blobs only when read. Uploads run beside the build.

mod blobs;
mod entry;
mod ledger;
mod queue;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use mlkiln_cache::{Blob, CacheKey, Record, Remote, Store};
use prost::Message;

use self::entry::Chunks;
use self::ledger::Ledger;
use self::queue::Queue;
use crate::backend::Backend;
use crate::link::{Fault, Link, Purpose};
use crate::proto::{ActionResult, Digest};
use crate::workers::{Buffers, for_each, lock};

/// How many results are asked for a blob's chunks before it counts as absent.
const LEADS: usize = 4;

/// A handle on a shared cache.
#[derive(Clone)]
pub struct SharedCache(Arc<Session>);

struct Session {
    backend: Arc<dyn Backend>,
    link: Arc<Link>,
    writable: AtomicBool,
    buffers: Buffers,
    uploads: Queue,
    knowledge: Mutex<Knowledge>,
    ledger: Mutex<Ledger>,
}

/// What this build has learnt.
#[derive(Default)]
struct Knowledge {
    /// How the remote stores each blob, by its own account.
    chunks: HashMap<Blob, Chunks>,
    /// Local results that name each blob. The remote's copies of them list its chunks.
    leads: HashMap<Blob, Vec<CacheKey>>,
    /// Blobs that the remote has lost or spoilt. They are not asked for again, and are uploaded
    /// whatever it claims to have.
    bad: HashSet<Blob>,
    /// Held while a blob travels, so that it does so once; afterwards, its chunks if it was sent.
    turns: HashMap<Blob, Arc<Mutex<Option<Chunks>>>>,
    /// Local results that the ledger vouches for.
    vouched: Vec<(Store, CacheKey)>,
    offered: HashSet<CacheKey>,
}

impl SharedCache {
    pub fn new(backend: Arc<dyn Backend>, link: Arc<Link>, writable: bool, store: &Store) -> Self {
        let ledger = Mutex::new(Ledger::load(store, &link.name));
        let (buffers, uploads, knowledge) = (Buffers::new(), Queue::default(), Mutex::default());
        let writable = writable.into();
        Self(Arc::new(Session { backend, link, writable, buffers, uploads, knowledge, ledger }))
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
            self.0.link.name
        );
        Ok("can be read and written")
    }

    /// Queues a local result, to be uploaded if the remote lacks it.
    fn supply(&self, store: &Store, key: CacheKey) {
        let (session, store) = (self.0.clone(), store.clone());
        self.0.uploads.push(move || match (session.fetch(key)?, store.local_record(key)) {
            (None, Ok(record)) => session.send(&store, key, &record),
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
            lock(&self.0.knowledge).offered.insert(key);
            let (session, store, record) = (self.0.clone(), store.clone(), record.clone());
            self.0.uploads.push(move || session.send(&store, key, &record));
        }
    }

    fn offer(&self, store: &Store, key: CacheKey, record: &Record) {
        let mut knowledge = lock(&self.0.knowledge);
        if !knowledge.offered.insert(key) {
            return;
        }
        for blob in record.blobs() {
            let leads = knowledge.leads.entry(blob).or_default();
            if leads.len() < LEADS && !leads.contains(&key) {
                leads.push(key);
            }
        }
        match (self.0.writable.load(Relaxed), lock(&self.0.ledger).contains(key)) {
            (true, true) => knowledge.vouched.push((store.clone(), key)),
            (true, false) => self.supply(store, key),
            (false, _) => {}
        }
    }

    fn has_warned(&self) -> bool {
        self.0.link.tally.first_fault.get().is_some()
    }

    fn finish(&self) -> Result<()> {
        let Session { link, uploads, ledger, knowledge, .. } = &*self.0;
        // One question shows whether the remote has been emptied behind the ledger's back.
        let vouched = std::mem::take(&mut lock(knowledge).vouched);
        if let Some((_, last)) = vouched.last()
            && self.0.fetch(*last)?.is_none()
            && link.serves(Purpose::Write)?
        {
            lock(ledger).clear();
            vouched.iter().for_each(|(store, key)| self.supply(store, *key));
        }
        let drained = uploads.drain(&link.name, &link.tally.sent);
        lock(ledger).save();
        drained.and_then(|()| link.verdict())
    }
}

impl Session {
    /// The record under `key`. It also tells how the record's blobs are stored.
    fn fetch(&self, key: CacheKey) -> Result<Option<Record>> {
        let action = Digest::of(&entry::action(key)[0]);
        let ask = || Fault::optional(self.backend.result(&action));
        let Some(Some(bytes)) = self.link.attempt(Purpose::Read, ask)? else { return Ok(None) };
        self.link.tally.received.fetch_add(bytes.len() as u64, Relaxed);
        let mut result = ActionResult::decode(&*bytes).unwrap_or_default();
        // A server may also move a small record out of its result.
        if let Some(stored) = result.stdout.as_ref().filter(|_| result.stdout_raw.is_empty())
            && stored.is_valid()
            && stored.size <= Record::MAX_SIZE
            && self.get(stored, &mut result.stdout_raw)?.is_none()
        {
            return Ok(None);
        }
        let record = Record::decode(key, &result.stdout_raw).ok();
        let Some((chunks, record)) =
            record.and_then(|record| Some((entry::chunks(&result, &record)?, record)))
        else {
            let fault = "holds a result that is damaged, or names a path outside its folder";
            return self.link.complain(fault, "it is rejected, and made here").map(|()| None);
        };
        lock(&self.knowledge).chunks.extend(chunks);
        lock(&self.ledger).insert(key);
        Ok(Some(record))
    }

    /// Uploads a result, its blobs first. One with a blob that nobody has is left out.
    fn send(&self, store: &Store, key: CacheKey, record: &Record) -> Result<()> {
        if !self.link.serves(Purpose::Write)? {
            return Ok(());
        }
        let blobs = Vec::from_iter(HashSet::<Blob>::from_iter(record.blobs()));
        let sent = Mutex::new(BTreeMap::new());
        for_each(&blobs, |&blob| {
            let chunks = self.upload(store, blob)?;
            lock(&sent).extend(chunks.map(|chunks| (blob, chunks)));
            Ok(())
        })?;
        let sent = lock(&sent);
        if sent.len() < blobs.len() {
            return Ok(());
        }
        let mut result = ActionResult {
            files: entry::files(&sent),
            stdout_raw: record.encode(key),
            ..ActionResult::default()
        };
        if result.stdout_raw.len() > entry::MAX_INLINE {
            result.stdout = self.put(&std::mem::take(&mut result.stdout_raw), false)?;
        }
        let action = entry::action(key);
        if self
            .link
            .attempt(Purpose::Write, || self.backend.put_result(&action, &result))?
            .is_some()
        {
            self.link.tally.sent.fetch_add(result.encoded_len() as u64, Relaxed);
            lock(&self.ledger).insert(key);
        }
        Ok(())
    }
}

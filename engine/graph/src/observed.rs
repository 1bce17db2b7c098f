//! How the results of an [observed](crate::Node::observed) node are filed.
//!
//! The key of the declared inputs holds the result that was made or used last, with the labels that
//! its run read and one digest of what they stood for. So the usual look-up reads a single record.
//! A result that is displaced moves to a key which adds that digest, and its labels stay behind.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::Result;
use mlkiln_cache::{CacheKey, Digest, Origin, Record, Store};
use serde::{Deserialize, Serialize};

use crate::Description;
use crate::description::{NOT_REUSABLE, Reads};
use crate::node::Resolve;

/// How many lists of labels of displaced results are kept.
const EARLIER_LISTS: usize = 8;

/// The facts of a stored record. A list of labels is one string, with a line for each.
#[derive(Default, Serialize, Deserialize)]
struct Filing {
    labels: String,
    /// The digest of the labels and of what they stood for.
    reads: Option<Digest>,
    earlier: Vec<String>,
    /// The node's own facts.
    facts: serde_json::Value,
}

/// A list of labels, and what they stand for at present.
#[derive(Clone)]
struct Resolved {
    reads: Reads,
    digest: Digest,
}

/// The list of labels that one thread resolved last. Similar nodes read the same files, and share it.
#[derive(Default)]
pub(crate) struct LastList(RefCell<Option<(String, Resolved)>>);

/// Looks for the results that are filed under one key.
pub(crate) struct Search<'a> {
    pub(crate) store: &'a Store,
    pub(crate) key: CacheKey,
    pub(crate) resolve: &'a Resolve<Digest>,
    pub(crate) last: &'a LastList,
}

impl Search<'_> {
    /// Gives what the labels of the record `latest` stand for, and the result that fits the present,
    /// if that is `latest` or one that it displaced. A displaced one becomes the latest here.
    pub(crate) fn from(
        &self,
        (mut latest, origin): (Record, Origin),
    ) -> Result<(Reads, Option<(Record, Origin)>)> {
        let filing = take_filing(&mut latest);
        let present = self.resolve_all(&filing.labels)?;
        if filing.reads == Some(present.digest) {
            return Ok((present.reads, Some((latest, origin))));
        }
        for labels in &filing.earlier {
            let Resolved { reads, digest } = self.resolve_all(labels)?;
            if let Ok((mut record, origin)) = self.store.record(displaced_key(self.key, digest))? {
                take_filing(&mut record);
                self.adopt(&reads, &record, origin)?;
                return Ok((reads, Some((record, origin))));
            }
        }
        Ok((present.reads, None))
    }

    /// Makes `record`, whose run read `reads`, the latest result on this machine.
    pub(crate) fn adopt(&self, reads: &Reads, record: &Record, origin: Origin) -> Result<()> {
        if origin == Origin::Remote && !self.store.keeps_copy_of(record) {
            return Ok(());
        }
        self.store.put_local_record(self.key, &displace(self.store, self.key, reads, record)?)
    }

    fn resolve_all(&self, labels: &str) -> Result<Resolved> {
        let mut last = self.last.0.borrow_mut();
        let holds = |(label, digest): &(Arc<str>, _)| {
            (self.resolve)(label).is_ok_and(|present| present == *digest)
        };
        if let Some((known, resolved)) = &*last
            && known == labels
            && resolved.reads.iter().all(holds)
        {
            return Ok(resolved.clone());
        }
        let read = |label: &str| Ok((label.into(), (self.resolve)(label)?));
        let reads: Reads = labels.split_terminator('\n').map(read).collect::<Result<_>>()?;
        let resolved = Resolved { digest: digest_of(&reads), reads };
        *last = Some((labels.to_owned(), resolved.clone()));
        Ok(resolved)
    }
}

/// Files `record`, whose run read `reads`, as the latest result here and in the shared cache. Gives
/// the description that it is filed under.
pub(crate) fn publish(
    store: &Store,
    declared: &Description,
    reads: Reads,
    record: &Record,
) -> Result<Description> {
    let key = declared.key();
    store.put_record(key, &displace(store, key, &reads, record)?)?;
    Ok(Description { reads, ..declared.clone() })
}

/// Files `record` on this machine under a key that no look-up arrives at, and gives that key.
pub(crate) fn file_unfindable(
    store: &Store,
    declared: &Description,
    why: &str,
    record: &Record,
) -> Result<(CacheKey, Description)> {
    let this_run = Digest::of_value("run", &(SystemTime::now(), std::process::id()));
    let reads = [(format!("{NOT_REUSABLE}{why}").into(), None)].into();
    let key = displaced_key(declared.key(), this_run);
    store.put_local_record(key, record)?;
    Ok((key, Description { reads, ..declared.clone() }))
}

/// Moves the result under `key` aside, and gives `record` as it must be stored in its place.
fn displace(store: &Store, key: CacheKey, reads: &Reads, record: &Record) -> Result<Record> {
    let digest = digest_of(reads);
    let mut earlier = Vec::new();
    if let Ok(old) = store.local_record(key) {
        let filing = take_filing(&mut old.clone());
        earlier = filing.earlier;
        if let Some(old_reads) = filing.reads.filter(|&old_reads| old_reads != digest) {
            let aside = displaced_key(key, old_reads);
            store.put_local_record(aside, &old)?;
            if let Some(remote) = store.remote() {
                remote.offer(store, aside, &old);
            }
            earlier.retain(|labels| *labels != filing.labels);
            earlier.insert(0, filing.labels);
            earlier.truncate(EARLIER_LISTS);
        }
    }
    let labels = reads.iter().flat_map(|(label, _)| [label, "\n"]).collect();
    let filing = Filing { labels, reads: Some(digest), earlier, facts: record.facts.clone() };
    Ok(Record { facts: serde_json::to_value(filing)?, ..record.clone() })
}

/// Takes the filing out of a stored record, and leaves the node's own facts there.
fn take_filing(record: &mut Record) -> Filing {
    let mut filing: Filing = serde_json::from_value(record.facts.take()).unwrap_or_default();
    record.facts = filing.facts.take();
    filing
}

fn digest_of(reads: &Reads) -> Digest {
    Digest::of_value("reads", reads)
}

fn displaced_key(key: CacheKey, reads: Digest) -> CacheKey {
    CacheKey::of("displaced result", &(key, reads))
}

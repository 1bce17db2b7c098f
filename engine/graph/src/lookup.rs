//! Finding a node's result, and filing a new one.
//!
//! A node that discovers sources is filed in two steps. The key of its declared inputs holds the
//! lists of labels that recent runs read; the key that adds those inputs holds the result.

use std::collections::HashSet;
use std::sync::{Arc, RwLock};
use std::time::Duration;

use anyhow::Result;
use mlkiln_cache::{Blob, CacheKey, Digest, Miss, Origin, Record, Store};

use crate::latest::{self, LastList, Search};
use crate::node::Resolver;
use crate::{Description, Node};

/// How often to try again for a key that another thread or process holds.
pub(crate) const LOCK_POLL: Duration = Duration::from_millis(20);

/// How many different lists of reads are kept for one declared key.
const READ_LISTS: usize = 8;

type ReadLists = Vec<Vec<Arc<str>>>;

/// Why a look-up found nothing to use.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Unusable {
    Miss(Miss),
    BlobLost,
    Unconfined,
    Uncached,
}

/// Stored results that this build does not use.
#[derive(Clone, Copy)]
pub(crate) struct Distrust<'a> {
    /// Those that name one of these blobs, unless it is back.
    pub(crate) lost: &'a RwLock<HashSet<Blob>>,
    /// Those that were made outside the sandbox.
    pub(crate) unconfined: bool,
    /// Those that [uncached](Node::uncached) nodes left in earlier builds.
    pub(crate) uncached: bool,
}

impl Distrust<'_> {
    fn judge(
        self,
        store: &Store,
        stored: Result<(Record, Origin), Miss>,
    ) -> Result<(Record, Origin), Unusable> {
        let names_lost_blob = |record: &Record| {
            let lost = self.lost.read().expect("no panic holds the lock");
            !lost.is_empty()
                && record.sections().any(|blob| lost.contains(&blob) && !store.has(blob))
        };
        match stored {
            Ok((record, _)) if names_lost_blob(&record) => Err(Unusable::BlobLost),
            Ok((record, _)) if self.unconfined && record.unconfined => Err(Unusable::Unconfined),
            other => other.map_err(Unusable::Miss),
        }
    }
}

/// The end of a look-up.
pub(crate) struct Found {
    pub(crate) key: CacheKey,
    pub(crate) description: Description,
    pub(crate) result: Result<(Record, Origin), Unusable>,
}

/// Looks for the result of `node`.
pub(crate) fn find(
    store: &Store,
    node: &Node,
    declared: Description,
    distrust: Distrust<'_>,
    last: &LastList,
) -> Result<Found> {
    if node.has_run.is_some() {
        return find_local(store, node, declared, distrust);
    }
    let mut found = find_with(store, node, declared, distrust, last, |key| store.record(key))?;
    // This machine's latest result does not fit, but the shared cache may have another.
    if let (Err(Unusable::Miss(_)), Some(resolver), Some(remote)) =
        (&found.result, &node.resolver, store.remote())
        && !found.description.reads.is_empty()
        && let Some(latest) = remote.record(found.key)?
    {
        let search = Search { store, key: found.key, resolver, last };
        if let (reads, Some((record, _))) = search.from((latest, Origin::Remote))? {
            search.adopt(&reads, &record)?;
            found.description.reads = reads;
            found.result = distrust.judge(store, Ok((record, Origin::Remote)));
        }
    }
    Ok(found)
}

/// Like [`find`], without asking the shared cache for the result a second time.
pub(crate) fn find_local(
    store: &Store,
    node: &Node,
    declared: Description,
    distrust: Distrust<'_>,
) -> Result<Found> {
    if distrust.uncached && node.must_run() {
        let result = Err(Unusable::Uncached);
        return Ok(Found { key: declared.key(), description: declared, result });
    }
    let read = |key| Ok(store.local_record(key).map(|record| (record, Origin::Local)));
    find_with(store, node, declared, distrust, &LastList::default(), read)
}

fn find_with(
    store: &Store,
    node: &Node,
    declared: Description,
    distrust: Distrust<'_>,
    last: &LastList,
    read: impl Fn(CacheKey) -> Result<Result<(Record, Origin), Miss>>,
) -> Result<Found> {
    let look = |description: Description| -> Result<Found> {
        let key = description.key();
        Ok(Found { key, description, result: distrust.judge(store, read(key)?) })
    };
    let Some(resolver) = &node.resolver else { return look(declared) };
    if let Resolver::Digests(_) = resolver {
        let key = declared.key();
        let mut description = declared;
        let result = match read(key)? {
            Ok(latest) => {
                let (reads, result) = Search { store, key, resolver, last }.from(latest)?;
                description.reads = reads;
                result.ok_or(Miss::Absent)
            }
            miss => miss,
        };
        return Ok(Found { key, description, result: distrust.judge(store, result) });
    }
    let mut newest = None;
    for labels in read_lists(store, &declared)? {
        let reads = labels.into_iter().map(|label| resolver.digest(&label).map(|it| (label, it)));
        let found = look(with_reads(&declared, reads.collect::<Result<Vec<_>>>()?))?;
        if found.result.is_ok() {
            return Ok(found);
        }
        newest.get_or_insert(found);
    }
    let result = Err(Unusable::Miss(Miss::Absent));
    Ok(newest.unwrap_or(Found { key: declared.key(), description: declared, result }))
}

/// Files `record`, and gives the description that it is filed under.
pub(crate) fn publish(
    store: &Store,
    node: &Node,
    declared: &Description,
    reads: Vec<(Arc<str>, Option<Digest>)>,
    record: &Record,
) -> Result<Description> {
    if let Some(Resolver::Digests(_)) = node.resolver {
        let description = Description { reads: reads.into(), ..declared.clone() };
        latest::publish(store, description.key(), &description.reads, record)?;
        return Ok(description);
    }
    let labels: Vec<_> = reads.iter().map(|(label, _)| label.clone()).collect();
    let description = with_reads(declared, reads);
    store.put_record(description.key(), record)?;
    if node.resolver.is_some() {
        let mut lists = read_lists(store, declared)?;
        lists.retain(|list| *list != labels);
        lists.insert(0, labels);
        lists.truncate(READ_LISTS);
        store.remember(lists_key(declared), &lists)?;
    }
    Ok(description)
}

fn with_reads(declared: &Description, reads: Vec<(Arc<str>, Option<Digest>)>) -> Description {
    let mut description = declared.clone();
    description.inputs.extend(reads);
    description
}

fn read_lists(store: &Store, declared: &Description) -> Result<ReadLists> {
    Ok(store.recall(lists_key(declared))?.unwrap_or_default())
}

fn lists_key(declared: &Description) -> CacheKey {
    CacheKey::of("read lists", declared)
}

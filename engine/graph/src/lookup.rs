//! Finding a node's result, and filing a new one.
//!
//! A result lies under its node's key. [`discovered`] and [`observed`] add what it takes for a node
//! with [undeclared inputs](Undeclared).

use std::collections::HashSet;
use std::time::Duration;

use anyhow::Result;
use mlkiln_cache::{Blob, CacheKey, Miss, Origin, Record, Store};
use parking_lot::RwLock;

use crate::description::Reads;
use crate::node::Undeclared;
use crate::observed::{self, LastList, Search};
use crate::{Description, Node, discovered};

/// How often to try again for a key that another thread or process holds.
pub(crate) const LOCK_POLL: Duration = Duration::from_millis(20);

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
    /// The blobs that were found lost. A result that names one is not used, unless the blob is back.
    pub(crate) lost: &'a RwLock<HashSet<Blob>>,
    /// Whether to pass over results that were made outside the sandbox.
    pub(crate) unconfined: bool,
    /// Whether to pass over results that [uncached](Node::uncached) nodes left in earlier builds.
    pub(crate) uncached: bool,
}

impl Distrust<'_> {
    fn judge(
        self,
        store: &Store,
        stored: Result<(Record, Origin), Miss>,
    ) -> Result<(Record, Origin), Unusable> {
        let names_lost_blob = |record: &Record| {
            let lost = self.lost.read();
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
    if let (Err(Unusable::Miss(_)), Some(Undeclared::Observed(resolve)), Some(remote)) =
        (&found.result, &node.undeclared, store.remote())
        && !found.description.reads.is_empty()
        && let Some(latest) = remote.record(found.key)?
    {
        let search = Search { store, key: found.key, resolve, last };
        if let (reads, Some((record, _))) = search.from((latest, Origin::Remote))? {
            search.adopt(&reads, &record, Origin::Remote)?;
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
    match &node.undeclared {
        None => look(declared),
        Some(Undeclared::Discovered(resolve)) => {
            let mut newest = None;
            for description in discovered::candidates(store, &declared, resolve)? {
                let found = look(description?)?;
                if found.result.is_ok() {
                    return Ok(found);
                }
                newest.get_or_insert(found);
            }
            let result = Err(Unusable::Miss(Miss::Absent));
            Ok(newest.unwrap_or(Found { key: declared.key(), description: declared, result }))
        }
        Some(Undeclared::Observed(resolve)) => {
            let key = declared.key();
            let mut description = declared;
            let result = match read(key)? {
                Ok(latest) => {
                    let (reads, result) = Search { store, key, resolve, last }.from(latest)?;
                    description.reads = reads;
                    result.ok_or(Miss::Absent)
                }
                miss => miss,
            };
            Ok(Found { key, description, result: distrust.judge(store, result) })
        }
    }
}

/// Files `record`, whose run read the undeclared `reads`, and gives the description that it is
/// filed under.
pub(crate) fn publish(
    store: &Store,
    node: &Node,
    declared: &Description,
    reads: Reads,
    record: &Record,
) -> Result<Description> {
    match node.undeclared {
        None => store.put_record(declared.key(), record).map(|()| declared.clone()),
        Some(Undeclared::Discovered(_)) => discovered::publish(store, declared, &reads, record),
        Some(Undeclared::Observed(_)) => observed::publish(store, declared, reads, record),
    }
}

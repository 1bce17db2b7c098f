//! How the results of a node that [discovers](crate::Node::discovers) its inputs are filed.
//!
//! What a run read joins the declared inputs, so each result has a key of its own. A memo under the
//! declared inputs alone holds the lists of labels that recent runs read, and so leads to those keys.

use std::sync::Arc;

use anyhow::Result;
use mlkiln_cache::{CacheKey, Record, Source, Store};

use crate::Description;
use crate::description::Reads;
use crate::node::Resolve;

/// How many different lists of labels are kept for one set of declared inputs.
const KEPT_LISTS: usize = 8;

type Labels = Vec<Arc<str>>;

/// For each list of labels that a run read, the latest first: `declared` with what those labels
/// stand for at present.
pub(crate) fn candidates(
    store: &Store,
    declared: &Description,
    resolve: &Resolve<Source>,
) -> Result<impl Iterator<Item = Result<Description>>> {
    let describe = move |labels: Labels| -> Result<Description> {
        let mut description = declared.clone();
        for label in labels {
            let digest = resolve(&label)?.map(|source| source.digest());
            description.inputs.push((label, digest));
        }
        Ok(description)
    };
    Ok(known_lists(store, declared)?.into_iter().map(describe))
}

/// Files `record`, whose run read `reads`, and gives the description that it is filed under.
pub(crate) fn publish(
    store: &Store,
    declared: &Description,
    reads: &Reads,
    record: &Record,
) -> Result<Description> {
    let mut description = declared.clone();
    description.inputs.extend_from_slice(reads);
    store.put_record(description.key(), record)?;

    let labels: Labels = reads.iter().map(|(label, _)| label.clone()).collect();
    let mut lists = known_lists(store, declared)?;
    lists.retain(|list| *list != labels);
    lists.insert(0, labels);
    lists.truncate(KEPT_LISTS);
    store.remember(lists_key(declared), &lists)?;
    Ok(description)
}

fn known_lists(store: &Store, declared: &Description) -> Result<Vec<Labels>> {
    Ok(store.recall(lists_key(declared))?.unwrap_or_default())
}

fn lists_key(declared: &Description) -> CacheKey {
    CacheKey::of("read lists", declared)
}

//! Tells the person which other build a node is waiting for.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use mlkiln_cache::{CacheKey, Store};
use parking_lot::Mutex;

use crate::NodeId;

/// A shorter wait is not worth a line.
const QUIET_WAIT: Duration = Duration::from_millis(500);

/// Since when each key has been waited for. `None` once that has been said.
#[derive(Default)]
pub(crate) struct Waiting(Mutex<HashMap<CacheKey, Option<Instant>>>);

impl Waiting {
    /// Notes that the node `id` found its key locked.
    pub(crate) fn note(&self, store: &Store, id: &NodeId, key: CacheKey) {
        let mut keys = self.0.lock();
        let since = keys.entry(key).or_insert_with(|| Some(Instant::now()));
        if since.take_if(|since| since.elapsed() > QUIET_WAIT).is_none() {
            return;
        }
        drop(keys);
        let holder = match store.holder_of(key) {
            Some(process) if process == std::process::id() => return,
            Some(process) => format!("process {process}"),
            None => "an unknown process".to_owned(),
        };
        mlkiln_exec::status("Waiting", format_args!("for another build ({holder}) to finish {id}"));
    }
}

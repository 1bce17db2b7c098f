//! Tells the person which other build a node is waiting for.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use mlkiln_cache::CacheKey;

use crate::NodeId;

/// A shorter wait is not worth a line.
const QUIET_WAIT: Duration = Duration::from_millis(500);

/// Since when each key has been waited for. `None` once that has been said.
#[derive(Default)]
pub(crate) struct Waiting(Mutex<HashMap<CacheKey, Option<Instant>>>);

impl Waiting {
    /// Notes that the node `id` found its key locked.
    pub(crate) fn note(&self, id: &NodeId, key: CacheKey) {
        let mut keys = self.0.lock().expect("no panic holds the lock");
        let since = keys.entry(key).or_insert_with(|| Some(Instant::now()));
        if since.take_if(|since| since.elapsed() > QUIET_WAIT).is_none() {
            return;
        }
        drop(keys);
        let holder = match holder_of(key) {
            Some(process) if process == std::process::id() => return,
            Some(process) => format!("process {process}"),
            None => "of another user or machine".to_owned(),
        };
        mlkiln_exec::status("Waiting", format_args!("for another build ({holder}) to finish {id}"));
    }
}

/// The process that has locked `key`. The lock belongs to an open file, so /proc/locks names no
/// process for it, but the file's entry in `fdinfo` shows the byte that is locked.
fn holder_of(key: CacheKey) -> Option<u32> {
    let byte = u64::from_le_bytes(*key.0.as_bytes().first_chunk()?) >> 2;
    let range = format!(" {byte} {byte}\n");
    std::fs::read_dir("/proc").ok()?.flatten().find_map(|process| {
        let id = process.file_name().to_str()?.parse().ok()?;
        let files = process.path().join("fdinfo").read_dir().ok()?.flatten();
        let mut details = files.filter_map(|file| std::fs::read_to_string(file.path()).ok());
        details.any(|details| details.contains(&range)).then_some(id)
    })
}

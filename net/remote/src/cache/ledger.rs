//! The keys that this machine has seen in one shared cache, so that a build which finds everything
//! locally need not ask about each again. It only saves requests, and may be deleted.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use mlkiln_cache::{CacheKey, Store, load_table, save_table};

const FORMAT: &str = "remote ledger 1";

/// Servers evict, so all is asked again after this long.
const LIFETIME: u64 = 24 * 3600;

pub struct Ledger {
    path: PathBuf,
    begun: u64,
    keys: HashSet<CacheKey>,
    changed: bool,
}

impl Ledger {
    pub fn load(store: &Store, remote: &str) -> Self {
        let path = store.project_folder(Path::new(remote)).join("ledger");
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let table = load_table(&path, FORMAT).filter(|(begun, _)| now.abs_diff(*begun) < LIFETIME);
        let (begun, keys) = table.unwrap_or((now, HashSet::new()));
        Self { path, begun, keys, changed: false }
    }

    pub fn contains(&self, key: CacheKey) -> bool {
        self.keys.contains(&key)
    }

    pub fn insert(&mut self, key: CacheKey) {
        self.changed |= self.keys.insert(key);
    }

    pub fn clear(&mut self) {
        self.keys.clear();
        self.changed = true;
    }

    pub fn save(&mut self) {
        if std::mem::take(&mut self.changed) {
            save_table(&self.path, FORMAT, &(self.begun, &self.keys)).ok();
        }
    }
}

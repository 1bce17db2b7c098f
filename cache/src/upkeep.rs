//! Measuring and checking a cache, and evicting a result by hand.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use anyhow::Result;
use rayon::prelude::*;
use serde::Serialize;

use crate::layout::{BLOBS, RESULTS};
use crate::listing::{StoredFile, Usage, list};
use crate::{Blob, CacheKey, Digest, Lost, Store};

/// The sizes of all that a cache holds, to measure any part of it.
pub struct Inventory {
    /// The size of each result, and the blobs that it names.
    results: HashMap<CacheKey, (u64, Vec<Digest>)>,
    blobs: HashMap<Digest, u64>,
}

impl Inventory {
    /// What the results of `keys` take with their blobs, as far as the cache has them.
    pub fn usage(&self, keys: &HashSet<CacheKey>) -> Usage {
        let results: Vec<_> = keys.iter().filter_map(|key| self.results.get(key)).collect();
        let named: HashSet<_> = results.iter().flat_map(|(_, blobs)| blobs).collect();
        let blobs: Vec<_> = named.into_iter().filter_map(|blob| self.blobs.get(blob)).collect();
        let bytes = results.iter().map(|(size, _)| size).chain(blobs.iter().copied()).sum();
        Usage { results: results.len() as u64, blobs: blobs.len() as u64, bytes }
    }
}

/// What a check of every entry found. Damaged entries have been removed.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Verified {
    /// What was read.
    pub checked: Usage,
    /// The files that failed their check.
    pub damaged: Vec<PathBuf>,
    /// Results that name a blob which is not here. Each is fetched or made again when needed.
    pub incomplete: u64,
    /// The files that this user may not read. They are left alone.
    pub unreadable: u64,
}

impl Store {
    /// Measures the cache.
    pub fn usage(&self) -> Usage {
        let list = |area| self.layouts().flat_map(|l| list(&l.root.join(area))).collect::<Vec<_>>();
        Usage::of(&list(RESULTS), &list(BLOBS))
    }

    /// Reads every result, without counting that as a use.
    pub fn inventory(&self) -> Inventory {
        let list = |area| self.layouts().flat_map(|l| list(&l.root.join(area))).collect::<Vec<_>>();
        let result = |file: StoredFile| {
            let blobs = file.record()?.blobs().map(|blob| blob.digest).collect();
            Some((CacheKey(file.name), (file.size, blobs)))
        };
        Inventory {
            results: list(RESULTS).into_par_iter().filter_map(result).collect(),
            blobs: list(BLOBS).into_iter().map(|file| (file.name, file.size)).collect(),
        }
    }

    /// Forgets the result for `key`, and says whether there was one. The next build makes it anew
    /// even if a shared cache has it, and replaces it there. Its blobs stay until they are
    /// [released](crate::Collector::release).
    pub fn evict(&self, key: CacheKey) -> Result<bool> {
        let existed = self.local_record(key).is_ok();
        let (marker, _) = self.new_file()?;
        self.layout().publish(&marker, &self.layout().eviction(key))?;
        match fs_err::remove_file(self.layout().result(key)) {
            Err(error) if error.kind() != std::io::ErrorKind::NotFound => Err(error.into()),
            _ => Ok(existed),
        }
    }

    /// Reads every result and blob, and removes those that are damaged.
    pub fn verify(&self) -> Result<Verified> {
        let mut verified = Verified { checked: self.usage(), ..Verified::default() };
        for layout in self.layouts() {
            let check = |entry: StoredFile| match self
                .check(Blob { digest: entry.name, size: entry.size })
            {
                Ok(()) => None,
                Err(error) => Some(Lost::behind(&error).map(|_| entry.path).ok_or(error)),
            };
            let [blobs, results] = [BLOBS, RESULTS].map(|area| {
                let mut files = list(&layout.root.join(area));
                verified.unreadable += files.extract_if(.., |it| it.is_forbidden()).count() as u64;
                files
            });
            let blobs = blobs.into_par_iter();
            verified.damaged.extend(blobs.filter_map(check).collect::<Result<Vec<_>>>()?);
            for entry in results {
                match entry.record() {
                    Some(record) => {
                        verified.incomplete += u64::from(!record.sections().all(|b| self.has(b)));
                    }
                    None => {
                        entry.remove();
                        verified.damaged.push(entry.path);
                    }
                }
            }
        }
        Ok(verified)
    }
}

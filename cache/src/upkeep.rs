//! Measuring and checking a cache, and evicting a result by hand.

use std::path::PathBuf;

use anyhow::Result;
use rayon::prelude::*;
use serde::Serialize;

use crate::layout::{BLOBS, RESULTS};
use crate::listing::{StoredFile, Usage, list};
use crate::{Blob, CacheKey, Lost, Store};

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

    /// Forgets the result for `key`, and says whether there was one. The next build makes it anew
    /// even if a shared cache has it, and replaces it there. Its blobs go with the next clean-up.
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

//! Measuring, checking and shrinking a cache.
//!
//! Clean-up drops the least recently used results, then the blobs that no result names. It spares
//! whatever was written or used since the oldest running build began. Should it still take
//! something that a build goes on to need, the build makes that again. An entry dated in the future
//! was written under a wrong clock, and counts as the oldest.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use rayon::prelude::*;
use serde::Serialize;

use crate::layout::{BLOBS, DIGESTS, PROJECTS, RESULTS};
use crate::{Blob, CacheKey, Digest, Lost, Record, Scratch, Store};

/// Indexes of files and projects that were not written for this long are dropped.
const INDEX_LIFETIME: Duration = Duration::from_secs(90 * 24 * 3600);

/// An index may be written while a clean-up runs, so only one dated this far ahead is dropped.
const CLOCK_SLACK: Duration = Duration::from_secs(24 * 3600);

/// What a cache holds.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Usage {
    /// The number of results.
    pub results: u64,
    /// The number of blobs.
    pub blobs: u64,
    /// The size of the results and blobs together.
    pub bytes: u64,
}

/// What a clean-up did.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Collected {
    /// What was removed.
    pub removed: Usage,
    /// What stays. It exceeds the budget only by what running builds use.
    pub kept: Usage,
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
}

/// A result or a blob, as a listing of its folder found it.
struct StoredFile {
    name: Digest,
    path: PathBuf,
    size: u64,
    modified: SystemTime,
}

impl StoredFile {
    /// Reads a result without counting that as a use.
    fn record(&self) -> Option<Record> {
        let bytes = (self.size <= Record::MAX_SIZE).then(|| std::fs::read(&self.path).ok())??;
        Record::decode(CacheKey(self.name), &bytes).ok()
    }

    /// Removes the file, unless it has been used or replaced since it was listed.
    fn remove(&self) -> bool {
        let used = self.path.metadata().and_then(|found| found.modified());
        used.is_ok_and(|used| used == self.modified) && std::fs::remove_file(&self.path).is_ok()
    }
}

impl Usage {
    fn of<'a>(
        results: impl IntoIterator<Item = &'a StoredFile>,
        blobs: impl IntoIterator<Item = &'a StoredFile>,
    ) -> Self {
        let add = |(count, bytes), entry: &StoredFile| (count + 1, bytes + entry.size);
        let (results, bytes) = results.into_iter().fold((0, 0), add);
        let (blobs, bytes) = blobs.into_iter().fold((0, bytes), add);
        Self { results, blobs, bytes }
    }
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

    /// Shrinks the cache to `budget` bytes, and drops results that were unused for `max_age`.
    pub fn collect(&self, budget: u64, max_age: Option<Duration>) -> Result<Collected> {
        let _only_collector = self.lock(CacheKey::of("clean-up", &()))?;
        // A build that starts from here on is younger than this session.
        let began = self.scratch().started()?;
        let in_use_since =
            self.scratch().oldest_neighbour().map_or(began, |other| other.min(began));
        let expired =
            |used: SystemTime| used.elapsed().ok().zip(max_age).is_some_and(|(a, m)| a > m);

        let mut results = list(&self.layout().root.join(RESULTS));
        let blobs = list(&self.layout().root.join(BLOBS));
        let sizes: HashMap<_, _> = blobs.iter().map(|blob| (blob.name, blob.size)).collect();
        // Read after the listing, so that no entry which was honestly dated is later.
        let now = self.clock()?;
        let last_use = |file: &StoredFile| {
            if file.modified > now { SystemTime::UNIX_EPOCH } else { file.modified }
        };
        results.sort_by_key(|result| std::cmp::Reverse(last_use(result)));

        let (mut named, mut total, mut full) = (HashSet::new(), 0, false);
        let (kept_results, removed_results): (Vec<_>, Vec<_>) =
            results.iter().partition(|result| {
                let Some(record) = result.record() else { return !result.remove() };
                let new: HashSet<_> =
                    record.blobs().map(|blob| blob.digest).filter(|d| !named.contains(d)).collect();
                let size = result.size + new.iter().filter_map(|d| sizes.get(d)).sum::<u64>();
                full |= total + size > budget;
                let keep = last_use(result) >= in_use_since || !(full || expired(last_use(result)));
                let kept = keep || !result.remove();
                if kept {
                    named.extend(new);
                    total += size;
                }
                kept
            });
        let (kept_blobs, removed_blobs): (Vec<_>, Vec<_>) = blobs.iter().partition(|blob| {
            named.contains(&blob.name) || last_use(blob) >= in_use_since || !blob.remove()
        });
        self.drop_old_indexes(now);
        Ok(Collected {
            removed: Usage::of(removed_results, removed_blobs),
            kept: Usage::of(kept_results, kept_blobs),
        })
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
            let blobs = list(&layout.root.join(BLOBS)).into_par_iter();
            verified.damaged.extend(blobs.filter_map(check).collect::<Result<Vec<_>>>()?);
            for entry in list(&layout.root.join(RESULTS)) {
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

    /// The time by the clock of the cache's file system, which may be a server's.
    fn clock(&self) -> Result<SystemTime> {
        let (_, file) = self.new_file()?;
        Ok(file.metadata()?.modified()?)
    }

    fn drop_old_indexes(&self, now: SystemTime) {
        let folders =
            [DIGESTS, PROJECTS].map(|area| std::fs::read_dir(self.layout().root.join(area)));
        for entry in folders.into_iter().flatten().flatten().flatten() {
            let written = entry.metadata().and_then(|found| found.modified());
            let lifetime = now - INDEX_LIFETIME..now + CLOCK_SLACK;
            if written.is_ok_and(|written| !lifetime.contains(&written))
                && std::fs::remove_file(entry.path()).is_err()
            {
                Scratch::remove(&entry.path());
            }
        }
    }
}

fn list(area: &Path) -> Vec<StoredFile> {
    let files = walkdir::WalkDir::new(area).min_depth(2).max_depth(2).into_iter().flatten();
    let entry = |file: walkdir::DirEntry| {
        let (name, found) = (file.file_name().to_str()?.parse().ok()?, file.metadata().ok()?);
        Some(StoredFile {
            name,
            size: found.len(),
            modified: found.modified().ok()?,
            path: file.into_path(),
        })
    };
    files.filter_map(entry).collect()
}

//! Shrinking a cache. It creates no file, and so works on a full disk.
//!
//! Clean-up keeps the most recently used results that fit, drops the others, and then drops the
//! blobs that no result names. It spares whatever was written or used since the oldest running
//! build began. Should it still take something that a build goes on to need, the build makes that
//! again. An entry dated in the future was written under a wrong clock, and counts as the oldest.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use serde::Serialize;

use crate::layout::{BLOBS, DIGESTS, Layout, PROJECTS, RESULTS, TMP, USES, touch};
use crate::listing::{StoredFile, Usage, list};
use crate::scratch::{in_use_since, remove_dead_sessions};
use crate::uses::own_results;
use crate::{CacheKey, Digest, KeyLock, Scratch, Store};

/// Indexes of files and projects that were not written for this long are dropped.
const INDEX_LIFETIME: Duration = Duration::from_secs(90 * 24 * 3600);

/// An index may be written while a clean-up runs, so only one dated this far ahead is dropped.
const CLOCK_SLACK: Duration = Duration::from_secs(24 * 3600);

/// What a clean-up keeps.
#[derive(Clone, Copy)]
pub struct Limits<'a> {
    /// The most bytes that results and their blobs may take.
    pub size: u64,
    /// Results that were unused for longer are dropped.
    pub age: Option<Duration>,
    /// Counts and drops only the results that this project, and no other, has used.
    pub project: Option<&'a Path>,
    /// If given, every other result is dropped.
    pub only: Option<&'a HashSet<CacheKey>>,
}

impl Limits<'_> {
    /// No limit but a size for the whole cache.
    pub fn of_size(size: u64) -> Self {
        Self { size, age: None, project: None, only: None }
    }
}

/// What a clean-up did.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Collected {
    /// What was removed.
    pub removed: Usage,
    /// What stays in the whole cache.
    pub kept: Usage,
}

/// Cleans up one cache folder.
pub struct Collector {
    layout: Layout,
    /// The folder of this process's session, and when that began.
    session: Option<(PathBuf, SystemTime)>,
    /// In a dry run, the files that count as removed.
    pretended: Option<RefCell<HashSet<PathBuf>>>,
}

impl Store {
    /// A collector that spares the results of `used`, and all that this session has written.
    pub fn collector(&self, used: &[CacheKey]) -> Result<Collector> {
        for file in used.iter().filter_map(|key| self.layout().results.open(key.0)) {
            let _ = touch(&file);
        }
        let session = Some((self.scratch().path().to_owned(), self.scratch().started()?));
        Ok(Collector { layout: Layout::at(self.folder()), session, pretended: None })
    }
}

impl Collector {
    /// A collector for the cache in `folder`, where a [`Store`] finds no room to open.
    pub fn without_session(folder: &Path) -> Self {
        Self { layout: Layout::at(folder), session: None, pretended: None }
    }

    /// The same collector, which only tells what it would drop.
    pub fn dry_run(self) -> Self {
        Self { pretended: Some(RefCell::default()), ..self }
    }

    /// Drops what exceeds `limits`.
    pub fn collect(&self, limits: Limits<'_>) -> Result<Collected> {
        let (_only_collector, spared_since) = self.begin()?;
        let mut results = self.list(RESULTS);
        let blobs = self.list(BLOBS);
        // Read after the listing, so that no entry which was honestly dated is later.
        let now = self.clock()?;
        let last_use = |file: &StoredFile| {
            if file.modified > now { SystemTime::UNIX_EPOCH } else { file.modified }
        };
        let is_spared = |file: &StoredFile| last_use(file) >= spared_since;
        let is_expired = |file: &StoredFile| {
            last_use(file).elapsed().ok().zip(limits.age).is_some_and(|(age, most)| age > most)
        };
        let is_wanted = |result: &StoredFile| {
            !is_expired(result) && limits.only.is_none_or(|it| it.contains(&CacheKey(result.name)))
        };
        results.sort_by_key(|result| std::cmp::Reverse(last_use(result)));
        let own = limits.project.map(|project| own_results(&self.layout, project));
        let (covered, others): (Vec<_>, Vec<_>) = results.iter().partition(|result| {
            own.as_ref().is_none_or(|own| own.contains(&CacheKey(result.name)))
        });

        let sizes: HashMap<_, _> = blobs.iter().map(|blob| (blob.name, blob.size)).collect();
        let mut named = HashSet::new();
        let mut released = HashSet::new();
        let mut room = limits.size;
        let (kept_results, removed_results): (Vec<_>, Vec<_>) =
            covered.into_iter().partition(|result| {
                let Some(mut new) = blobs_of(result) else { return !self.remove(result) };
                new.retain(|digest| !named.contains(digest));
                let size = result.size + new.iter().filter_map(|d| sizes.get(d)).sum::<u64>();
                let keep = is_spared(result) || (size <= room && is_wanted(result));
                let kept = keep || !self.remove(result);
                // Dropping the others would not make room for a result that is too large by itself.
                if kept && size <= limits.size {
                    room = room.saturating_sub(size);
                }
                if kept { &mut named } else { &mut released }.extend(new);
                kept
            });
        if !released.is_empty() {
            named.extend(others.iter().filter_map(|result| blobs_of(result)).flatten());
        }
        let (kept_blobs, removed_blobs): (Vec<_>, Vec<_>) = blobs.iter().partition(|blob| {
            let is_covered = own.is_none() || released.contains(&blob.name);
            !is_covered || named.contains(&blob.name) || is_spared(blob) || !self.remove(blob)
        });
        if self.pretended.is_none() {
            self.drop_old_indexes(now);
        }
        Ok(Collected {
            removed: Usage::of(removed_results, removed_blobs),
            kept: Usage::of(kept_results.into_iter().chain(others), kept_blobs),
        })
    }

    /// Drops those of `blobs` that no result names and that no running build may have written.
    pub fn release(&self, mut blobs: HashSet<Digest>) -> Result<Usage> {
        let (_only_collector, spared_since) = self.begin()?;
        for named in self.list(RESULTS).iter().filter_map(blobs_of).flatten() {
            blobs.remove(&named);
        }
        let mut unnamed = self.list(BLOBS);
        unnamed.retain(|blob| {
            blobs.contains(&blob.name) && blob.modified < spared_since && self.remove(blob)
        });
        Ok(Usage::of([], &unnamed))
    }

    /// Keeps other collectors out, and gives the time from which on all is spared.
    fn begin(&self) -> Result<(KeyLock, SystemTime)> {
        let sessions = self.layout.root.join(TMP);
        let lock = KeyLock::acquire(self.layout.open_locks()?, CacheKey::of("clean-up", &()))?;
        remove_dead_sessions(&sessions)?;
        // A build that starts from here on is younger than this.
        let began = self.session.as_ref().map_or_else(|| self.clock(), |(_, began)| Ok(*began))?;
        let own_session = self.session.as_ref().map(|(path, _)| path.as_path());
        Ok((lock, in_use_since(&sessions, own_session).map_or(began, |other| other.min(began))))
    }

    fn list(&self, area: &str) -> Vec<StoredFile> {
        let mut files = list(&self.layout.root.join(area));
        if let Some(removed) = &self.pretended {
            files.retain(|file| !removed.borrow().contains(&file.path));
        }
        files
    }

    fn remove(&self, file: &StoredFile) -> bool {
        match &self.pretended {
            Some(removed) => !file.is_forbidden() && removed.borrow_mut().insert(file.path.clone()),
            None => file.remove(),
        }
    }

    /// The time by the clock of the cache's file system, which may be a server's.
    fn clock(&self) -> Result<SystemTime> {
        let file = self.layout.open_locks()?;
        touch(&file)?;
        Ok(file.metadata()?.modified()?)
    }

    fn drop_old_indexes(&self, now: SystemTime) {
        let folders = [DIGESTS, PROJECTS, USES].map(|area| self.layout.root.join(area).read_dir());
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

/// The blobs that a result names, unless it cannot be read.
fn blobs_of(result: &StoredFile) -> Option<HashSet<Digest>> {
    Some(result.record()?.blobs().map(|blob| blob.digest).collect())
}

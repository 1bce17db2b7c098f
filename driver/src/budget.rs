//! The size budgets, and the clean-up after a build that keeps to them.
//!
//! The user sets the budget of the whole cache. A project's budget covers only the results that it
//! alone has used, since somebody else may have written its Build.toml.

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use mlkiln_cache::{CacheKey, Collected, Collector, Limits, Size, Store, write_atomically};
use mlkiln_graph::{Status, Visit};
use mlkiln_plan::{BuildFile, Problem, Section, Setting, Type};

use crate::project::{cache_folder, open_store};

const VARIABLE: &str = "MLKILN_CACHE_MAX_SIZE";

/// The budget that nobody chose: room for two variants of a 70B model at four bits.
const DEFAULT: Size = Size(100_000_000_000);

/// Listing a big cache takes a while, so a budget that nobody chose is checked only this often.
const DEFAULT_INTERVAL: Duration = Duration::from_secs(3600);

/// The `[cache]` table of Build.toml.
pub const SECTION: Section = Section {
    name: "cache",
    about: "The cache on this machine.",
    keys: &[Setting::new(
        "max_size",
        Type::Size,
        "The size that this project's own results are shrunk to after a build. \
         MLKILN_CACHE_MAX_SIZE overrides it.",
    )],
};

/// How large the cache, and one project's part of it, may grow.
pub struct Budgets {
    /// What the user chose for the whole cache.
    pub chosen: Option<Size>,
    /// A project's folder, and the budget for its own results.
    pub project: Option<(PathBuf, Size)>,
}

impl Budgets {
    /// The budgets that the environment and the project set.
    pub fn read(file: Option<&BuildFile>) -> Result<Self, Problem> {
        let value = std::env::var(VARIABLE).ok().filter(|value| !value.is_empty());
        let chosen = value.map(|value| value.parse()).transpose();
        let chosen = chosen.map_err(|error| Problem::new(format_args!("{VARIABLE}: {error}")))?;
        let project = file.filter(|_| chosen.is_none()).and_then(|file| {
            Some((file.root().to_owned(), Size(file.section(SECTION.name).integer("max_size")?)))
        });
        Ok(Self { chosen, project })
    }

    /// The budget of the whole cache.
    pub fn whole(&self) -> Size {
        self.chosen.unwrap_or(DEFAULT)
    }

    /// Shrinks the cache to both budgets, and drops what was unused for `age`. With `only`, it
    /// drops all other results too. The disk may be full.
    pub fn collect(
        &self,
        age: Option<Duration>,
        only: Option<&HashSet<CacheKey>>,
        dry_run: bool,
    ) -> Result<Collected> {
        let store = open_store();
        let collector = match store {
            Ok(ref store) => store.collector(&[])?,
            Err(error) if is_full_disk(&error) => Collector::without_session(&cache_folder()?),
            Err(error) => return Err(error),
        };
        let collector = if dry_run { collector.dry_run() } else { collector };
        let own = self.project_limits().map(|limits| collector.collect(limits)).transpose()?;
        let own = own.unwrap_or_default().removed;
        let mut all = collector.collect(Limits { age, only, ..Limits::of_size(self.whole().0) })?;
        all.removed.results += own.results;
        all.removed.blobs += own.blobs;
        all.removed.bytes += own.bytes;
        Ok(all)
    }

    /// Notes what a build of `file` has used, and shrinks the cache if the build added to it. What
    /// the build used stays. A failure is only a warning, as the outputs are right.
    pub fn after_build(&self, store: &Store, file: &BuildFile, visits: &[Visit]) {
        let mut used = store.memo_keys();
        used.extend(visits.iter().filter(|visit| visit.record.is_some()).filter_map(Visit::key));
        if let Err(error) = store.note_uses(file.root(), &used) {
            mlkiln_exec::detail("Ignoring", format_args!("{error:#}"));
        }
        if visits.iter().any(|visit| matches!(visit.status, Status::Ran | Status::Downloaded))
            && let Err(error) = self.enforce(store, &used)
        {
            mlkiln_exec::warn(format_args!("cannot clean up the cache: {error:#}"));
        }
    }

    fn enforce(&self, store: &Store, used: &[CacheKey]) -> Result<()> {
        let is_whole_due = self.chosen.is_some() || is_default_due(store)?;
        let whole = is_whole_due.then(|| Limits::of_size(self.whole().0));
        for limits in self.project_limits().into_iter().chain(whole) {
            if store.usage().bytes <= limits.size {
                continue;
            }
            let removed = Size(store.collector(used)?.collect(limits)?.removed.bytes);
            if removed.0 > 0 {
                let what = if limits.project.is_some() { "this project's" } else { "the cache" };
                let budget = Size(limits.size);
                mlkiln_exec::status(
                    "Cleaned",
                    format_args!(
                        "{removed} of least recently used results, to keep {what} within {budget}"
                    ),
                );
            }
        }
        Ok(())
    }

    fn project_limits(&self) -> Option<Limits<'_>> {
        let (folder, size) = self.project.as_ref()?;
        Some(Limits { project: Some(folder), ..Limits::of_size(size.0) })
    }
}

/// Whether the default budget is to be checked. If so, the next check is an interval away.
fn is_default_due(store: &Store) -> Result<bool> {
    let marker = store.marker("last-clean-up");
    let age = marker.metadata().and_then(|found| found.modified()).map(|time| time.elapsed());
    if matches!(age, Ok(Ok(age)) if age < DEFAULT_INTERVAL) {
        return Ok(false);
    }
    write_atomically(&marker, b"").map(|()| true)
}

fn is_full_disk(error: &anyhow::Error) -> bool {
    let mut kinds = error.chain().filter_map(|cause| cause.downcast_ref()).map(io::Error::kind);
    kinds.any(|kind| matches!(kind, ErrorKind::StorageFull | ErrorKind::QuotaExceeded))
}

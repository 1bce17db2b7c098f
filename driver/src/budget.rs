//! The cache's size budget, and the clean-up after a build that keeps to it.

use std::time::Duration;

use anyhow::Result;
use mlkiln_cache::{Size, Store, write_atomically};
use mlkiln_plan::{BuildFile, Problem, Section, Setting, Type};

const VARIABLE: &str = "MLKILN_CACHE_MAX_SIZE";

/// The budget that nobody chose: room for two variants of a 70B model at four bits.
pub const DEFAULT: Size = Size(100_000_000_000);

/// Listing a big cache takes a while, so a budget that nobody chose is checked only this often.
const DEFAULT_INTERVAL: Duration = Duration::from_secs(3600);

/// The `[cache]` table of Build.toml.
pub const SECTION: Section = Section {
    name: "cache",
    about: "The cache on this machine.",
    keys: &[Setting::new(
        "max_size",
        Type::Size,
        "The size that the cache is shrunk to after a build. MLKILN_CACHE_MAX_SIZE overrides it.",
    )],
};

/// The budget that the environment or the project sets.
pub fn chosen(file: Option<&BuildFile>) -> Result<Option<Size>, Problem> {
    match std::env::var(VARIABLE).ok().filter(|value| !value.is_empty()) {
        Some(value) => value
            .parse()
            .map(Some)
            .map_err(|error| Problem::new(format_args!("{VARIABLE}: {error}"))),
        None => Ok(file.and_then(|file| file.section(SECTION.name).integer("max_size")).map(Size)),
    }
}

/// Shrinks the cache after a build that added to it. What that build used stays.
pub fn enforce(store: &Store, chosen: Option<Size>) -> Result<()> {
    if chosen.is_none() {
        let marker = store.marker("last-clean-up");
        let age = marker.metadata().and_then(|found| found.modified()).map(|time| time.elapsed());
        if matches!(age, Ok(Ok(age)) if age < DEFAULT_INTERVAL) {
            return Ok(());
        }
        write_atomically(&marker, b"")?;
    }
    let budget = chosen.unwrap_or(DEFAULT);
    if store.usage().bytes > budget.0 {
        let removed = Size(store.collect(budget.0, None)?.removed.bytes);
        if removed.0 > 0 {
            mlkiln_exec::status(
                "Cleaned",
                format_args!(
                    "{removed} of least recently used results, to keep the cache within {budget}"
                ),
            );
        }
    }
    Ok(())
}

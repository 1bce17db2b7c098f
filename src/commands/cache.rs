//! `mlkiln cache`.

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::Subcommand;
use mlkiln_cache::{CacheKey, Digest, Limits, Size};
use mlkiln_driver::budget::Budgets;
use mlkiln_driver::needs::needed_keys;
use mlkiln_driver::project::ProjectOptions;
use mlkiln_plan::{Problem, parse_duration};
use mlkiln_remote::SharedFolder;
use serde_json::json;

use super::bundle;
use super::cache_stats::{self, describe};
use crate::cli::Global;
use crate::console::{answer, answer_json, count};
use crate::exit::{FAILED, Shown};
use crate::project::{self, Project, open_store};
use crate::survey::matching;

#[derive(Subcommand)]
pub enum Arguments {
    /// Show where the cache is and what it holds, by project and target
    Stats {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Drop the least recently used results; safe while builds run. With --remote-cache
    /// file://FOLDER, it cleans up that folder instead
    Gc {
        /// The size to shrink to, such as 20GB; 0 empties the cache [default: the budgets]
        #[arg(long, value_name = "SIZE")]
        max_size: Option<Size>,
        /// Also drop what has not been used for this long, such as 30d
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        max_age: Option<Duration>,
        /// Keep only what the projects in these folders need as they are today
        #[arg(long, value_name = "DIR", num_args = 1..)]
        keep: Vec<PathBuf>,
        /// Show what would be dropped, and drop nothing
        #[arg(long)]
        dry_run: bool,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Check every entry and remove the damaged ones; exits with 1 if there were any
    Verify {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Forget results, so that the next build runs their nodes again
    Evict {
        /// Nodes, pieces or targets as they were last built, or keys
        #[arg(value_name = "NODE", required = true)]
        nodes: Vec<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Write what the cache holds for some targets to one file, for a CI system to keep
    Export {
        /// The file to write
        file: PathBuf,
        /// The targets [default: all]
        #[arg(value_name = "TARGET")]
        targets: Vec<String>,
        /// The most that the file may take, such as 2GB; final outputs go in first
        #[arg(long, value_name = "SIZE")]
        max_size: Option<Size>,
        /// The targets were built with --no-link
        #[arg(long)]
        no_link: bool,
    },
    /// Add what `cache export` wrote to the cache, checking every entry
    Import {
        /// The file to read
        file: PathBuf,
    },
}

pub fn run(global: &Global, arguments: &Arguments) -> Result<()> {
    match arguments {
        Arguments::Stats { json } => cache_stats::run(&budgets_here(global)?, *json),
        Arguments::Gc { max_size, max_age, keep, dry_run, json } => {
            let only = (!keep.is_empty()).then(|| needs_of(global, keep)).transpose()?;
            gc(global, *max_size, *max_age, only.as_ref(), *dry_run, *json)
        }
        Arguments::Verify { json } => verify(*json),
        Arguments::Evict { nodes, json } => evict(global, nodes, *json),
        Arguments::Export { file, targets, max_size, no_link } => {
            bundle::export(global, file, targets, *max_size, *no_link)
        }
        Arguments::Import { file } => bundle::import(file),
    }
}

/// The budgets, by the Build.toml here if there is one.
fn budgets_here(global: &Global) -> Result<Budgets> {
    let file = project::load_if_any(global).transpose()?;
    Ok(Budgets::read(file.as_ref())?)
}

/// The keys that the projects in `folders` need.
fn needs_of(global: &Global, folders: &[PathBuf]) -> Result<HashSet<CacheKey>> {
    mlkiln_plan::only_look();
    let shared = global.remote.cache_by_flag().map(SharedFolder::at).transpose()?;
    let mut keys = HashSet::new();
    for directory in folders {
        let mut options = ProjectOptions { directory, ..global.into() };
        // What this machine's cache must keep does not depend on what a remote has.
        options.remotes.off |= shared.is_none();
        let needed = Project::open(options)
            .and_then(|mut project| needed_keys(&mut project, shared.is_some()));
        let context =
            || format!("nothing was removed, as {} cannot be planned", directory.display());
        keys.extend(needed.with_context(context)?);
    }
    Ok(keys)
}

fn gc(
    global: &Global,
    max_size: Option<Size>,
    age: Option<Duration>,
    only: Option<&HashSet<CacheKey>>,
    dry_run: bool,
    json: bool,
) -> Result<()> {
    let mut why = "";
    let collected = if let Some(url) = global.remote.cache_by_flag() {
        if global.remote.choices().read_only && !dry_run {
            let problem = Problem::new("the remote is read-only, so nothing was removed");
            bail!(problem.help("leave out --remote-read-only, and unset MLKILN_REMOTE_READ_ONLY"));
        }
        // The budgets are this machine's, so a shared folder has none but those on the command line.
        let size = max_size.map_or(u64::MAX, |size| size.0);
        SharedFolder::at(url)?.collect(Limits { age, only, ..Limits::of_size(size) }, dry_run)?
    } else {
        let budgets = match max_size {
            Some(_) => Budgets { chosen: max_size, project: None },
            None => budgets_here(global)?,
        };
        let collected = budgets.collect(age, only, dry_run)?;
        if collected.kept.bytes > budgets.whole().0 {
            why = ", which running builds use or other users own";
        }
        collected
    };
    if json {
        return answer_json(&collected);
    }
    let [removed, kept] =
        if dry_run { ["would remove", "would keep  "] } else { ["removed", "kept   "] };
    let (dropped, left) = (describe(collected.removed), describe(collected.kept));
    answer(format_args!("{removed} {dropped}\n{kept} {left}{why}"));
    Ok(())
}

fn verify(json: bool) -> Result<()> {
    let verified = open_store()?.verify()?;
    if json {
        answer_json(&verified)?;
    } else {
        verified.damaged.iter().for_each(|path| answer(format_args!("damaged {}", path.display())));
        answer(format_args!(
            "checked {}: {} damaged",
            describe(verified.checked),
            verified.damaged.len()
        ));
        if verified.unreadable > 0 {
            let files = count(verified.unreadable, "file");
            answer(format_args!("left alone {files} that you may not read"));
        }
        if verified.incomplete > 0 || !verified.damaged.is_empty() {
            let incomplete = count(verified.incomplete, "result");
            answer(format_args!(
                "files are missing for {incomplete}; a build fetches or makes what it needs"
            ));
        }
    }
    if !verified.damaged.is_empty() {
        bail!(Shown(FAILED));
    }
    Ok(())
}

fn evict(global: &Global, words: &[String], json: bool) -> Result<()> {
    let mut chosen: Vec<_> = words
        .iter()
        .filter_map(|word| Some((word.clone(), CacheKey(word.parse().ok()?))))
        .collect();
    if chosen.len() < words.len() {
        let project = Project::open(global)?;
        let history = project.history.nodes();
        for word in words.iter().filter(|word| word.parse::<Digest>().is_err()) {
            let ids = matching(word, history.keys())?.into_iter();
            chosen.extend(ids.map(|id| (id.to_string(), history[id].description.key())));
        }
    }
    let store = open_store()?;
    let mut evicted = Vec::new();
    let mut blobs = HashSet::new();
    let mut freed = 0;
    for (name, key) in chosen {
        let record = store.local_record(key);
        if store.evict(key)? {
            evicted.push(name);
            blobs.extend(record.iter().flat_map(|it| it.blobs()).map(|blob| blob.digest));
            freed += record.map_or(0, |record| record.encode(key).len() as u64);
        }
    }
    freed += store.collector(&[])?.release(blobs)?.bytes;
    if json {
        return answer_json(&json!({"evicted": evicted, "freed_bytes": freed}));
    }
    answer(format_args!("evicted {}, which freed {}", count(evicted.len(), "result"), Size(freed)));
    Ok(())
}

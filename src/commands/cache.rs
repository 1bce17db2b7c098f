//! `mlkiln cache`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::Subcommand;
use mlkiln_cache::{CacheKey, Digest, Size, Usage, free_space};
use mlkiln_plan::parse_duration;
use serde_json::json;

use super::bundle;
use crate::cli::Global;
use crate::console::{answer, answer_json, count};
use crate::exit::{FAILED, Shown};
use crate::project::{self, Project, open_store};
use crate::survey::matching;
use mlkiln_driver::budget::Budgets;

#[derive(Subcommand)]
pub enum Arguments {
    /// Show where the cache is and what it holds
    Stats {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Drop the least recently used results; safe while builds run
    Gc {
        /// The size to shrink to, such as 20GB; 0 empties the cache [default: the budgets]
        #[arg(long, value_name = "SIZE")]
        max_size: Option<Size>,
        /// Also drop what has not been used for this long, such as 30d
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        max_age: Option<Duration>,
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
        Arguments::Stats { json } => stats(global, *json),
        Arguments::Gc { max_size, max_age, json } => gc(global, *max_size, *max_age, *json),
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

fn stats(global: &Global, json: bool) -> Result<()> {
    let budgets = budgets_here(global)?;
    let budget = budgets.whole();
    let of_project = budgets.project.map(|(_, size)| size);
    let store = open_store()?;
    let (usage, free) = (store.usage(), free_space(store.folder()));
    if json {
        let Usage { results, blobs, bytes } = usage;
        let folder = store.folder().to_string_lossy();
        return answer_json(&json!({
            "folder": folder, "results": results, "blobs": blobs, "bytes": bytes, "max_size": budget.0, "free_bytes": free,
            "project_max_size": of_project.map(|size| size.0),
        }));
    }
    answer(format_args!(
        "folder  {}\nholds   {}\nbudget  {budget}",
        store.folder().display(),
        describe(usage)
    ));
    of_project
        .iter()
        .for_each(|size| answer(format_args!("        {size} for this project's own results")));
    free.iter().for_each(|&free| answer(format_args!("free    {}", Size(free))));
    Ok(())
}

fn gc(
    global: &Global,
    max_size: Option<Size>,
    max_age: Option<Duration>,
    json: bool,
) -> Result<()> {
    let budgets = match max_size {
        Some(_) => Budgets { chosen: max_size, project: None },
        None => budgets_here(global)?,
    };
    let collected = budgets.collect(max_age)?;
    if json {
        return answer_json(&collected);
    }
    let why = if collected.kept.bytes > budgets.whole().0 {
        ", which running builds use or other users own"
    } else {
        ""
    };
    answer(format_args!(
        "removed {}\nkept    {}{why}",
        describe(collected.removed),
        describe(collected.kept)
    ));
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
    let (store, mut evicted) = (open_store()?, Vec::new());
    for (name, key) in chosen {
        if store.evict(key)? {
            evicted.push(name);
        }
    }
    if json {
        return answer_json(&json!({"evicted": evicted}));
    }
    answer(format_args!("evicted {}", count(evicted.len(), "result")));
    Ok(())
}

fn describe(usage: Usage) -> String {
    format!(
        "{} in {} and {}",
        Size(usage.bytes),
        count(usage.results, "result"),
        count(usage.blobs, "blob")
    )
}

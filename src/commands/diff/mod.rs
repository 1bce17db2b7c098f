//! `mlkiln diff`: how two builds differ, from their manifests and their files.

mod difference;
mod named;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::Args;
use mlkiln_cache::TreePath;
use mlkiln_plan::MANIFEST;
use serde_json::json;

use self::difference::Difference;
use self::named::{Named, find, with_one_file};
use crate::cli::Global;
use crate::console::{answer, answer_json, count};
use crate::exit::{FAILED, Shown};

#[derive(Args)]
pub struct Arguments {
    /// A target, an output folder, a file in one, a manifest, or a whole out/ folder
    a: PathBuf,
    /// The build to compare with, named in any of those ways
    b: PathBuf,
    /// Exit with status 1 if the builds differ
    #[arg(long)]
    exit_code: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(global: &Global, arguments: &Arguments) -> Result<()> {
    let same = match (delivered_in(&arguments.a), delivered_in(&arguments.b)) {
        (Some(a), Some(b)) if !(a.is_empty() && b.is_empty()) => {
            all_targets(&a, &b, arguments.json)?
        }
        _ => one_target(global, arguments)?,
    };
    if arguments.exit_code && !same {
        bail!(Shown(FAILED));
    }
    Ok(())
}

/// Shows how two builds of a target differ, and gives whether they are the same.
fn one_target(global: &Global, arguments: &Arguments) -> Result<bool> {
    let (a, b) = match (find(global, &arguments.a)?, find(global, &arguments.b)?) {
        (Named::File { folder: a, file: in_a }, Named::File { folder: b, file: in_b }) => {
            let name = arguments.a.file_name().context("the path names no file")?;
            let name = TreePath::new(name.to_string_lossy())?;
            (with_one_file(&a, &name, &in_a)?, with_one_file(&b, &name, &in_b)?)
        }
        (a, b) => (a.read()?, b.read()?),
    };
    let difference = Difference::between(&a, &b);
    if arguments.json {
        answer_json(&difference.to_json())?;
    } else if difference.is_none() {
        answer("the builds are the same");
    } else {
        difference.print();
    }
    Ok(difference.is_none())
}

/// Delivered folders by their names.
type Folders = BTreeMap<String, PathBuf>;

/// The delivered folders in `folder`, if that is a folder and is not delivered itself.
fn delivered_in(folder: &Path) -> Option<Folders> {
    let entries = folder.read_dir().ok().filter(|_| !folder.join(MANIFEST).exists())?.flatten();
    let delivered = entries.filter(|entry| entry.path().join(MANIFEST).exists());
    Some(delivered.map(|it| (it.file_name().to_string_lossy().into_owned(), it.path())).collect())
}

/// Shows how two whole `out/` folders differ, and gives whether they are the same.
fn all_targets(a: &Folders, b: &Folders, json: bool) -> Result<bool> {
    let only = |these: &Folders, those: &Folders| -> Vec<String> {
        these.keys().filter(|name| !those.contains_key(*name)).cloned().collect()
    };
    let (only_in_a, only_in_b) = (only(a, b), only(b, a));
    let mut both = BTreeMap::new();
    for (name, in_a, in_b) in a.iter().filter_map(|(name, it)| Some((name, it, b.get(name)?))) {
        let [in_a, in_b] = [in_a, in_b].map(|folder| Named::Folder(folder.clone()).read());
        both.insert(name, Difference::between(&in_a?, &in_b?));
    }
    let equal = both.values().filter(|difference| difference.is_none()).count();
    let differing = both.len() - equal + only_in_a.len() + only_in_b.len();
    if json {
        let targets: BTreeMap<_, _> = both.iter().map(|(name, it)| (name, it.to_json())).collect();
        answer_json(&json!({
            "same": differing == 0, "targets": targets, "only_in_a": only_in_a, "only_in_b": only_in_b,
        }))?;
        return Ok(differing == 0);
    }
    for (name, difference) in both.iter().filter(|(_, difference)| !difference.is_none()) {
        answer(format_args!("==> {name}"));
        difference.print();
    }
    only_in_a.iter().for_each(|name| answer(format_args!("==> {name} is only in the first")));
    only_in_b.iter().for_each(|name| answer(format_args!("==> {name} is only in the second")));
    match differing {
        0 => answer(format_args!("the builds are the same: {}", count(equal, "target"))),
        _ => answer(format_args!(
            "{} with a difference, {equal} without",
            count(differing, "target")
        )),
    }
    Ok(differing == 0)
}

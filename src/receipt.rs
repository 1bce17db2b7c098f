//! The receipt of a build: all that it looked at and left behind.
//!
//! While every line of it holds, the same command would plan the same graph, find the same results
//! and deliver nothing, so it need not be planned. Only kinds that note all they read allow one.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::Result;
use mlkiln_cache::{Digest, CacheKey, Sight, Stamp, Store, load_table, save_table};
use mlkiln_graph::Visit;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::project::Project;

const FORMAT: &str = "receipt 1";

/// Lines are checked in batches of at least this many, so that a small receipt starts no thread.
const BATCH: usize = 256;

/// Besides those that start with `MLKILN_`, and those that a plan notes.
const VARIABLES: [&str; 2] = ["HOME", "PATH"];

#[derive(Serialize, Deserialize)]
pub struct Receipt {
    /// The command line, its folder, the program and the values of `variables`.
    invocation: Digest,
    variables: Vec<String>,
    paths: Vec<(String, Sight)>,
    /// Each node's key, and the digest of its result.
    results: Vec<(CacheKey, Digest)>,
    /// What the last line of the build named.
    pub subject: String,
}

impl Receipt {
    /// The receipt of a build that succeeded and left `delivered`, if it can have one.
    pub fn of(
        project: &Project,
        visits: &[Visit],
        delivered: impl FnOnce() -> Option<Vec<(PathBuf, Stamp)>>,
        subject: String,
    ) -> Option<Self> {
        // A shared cache is offered every result, so it needs the whole walk.
        let testimonies =
            project.planner.testify().filter(|_| project.remotes.traffic().is_none())?;
        let variables: Vec<_> = testimonies.iter().flat_map(|it| it.variables.clone()).collect();
        let read = testimonies.into_iter().flat_map(|testimony| testimony.paths);
        let written =
            delivered()?.into_iter().map(|(path, stamp)| (path.into(), Sight::File(stamp)));
        // If another build has changed the history, `explain` needs this one to be noted again.
        let history = project.history.summary_file();
        let history = (history.clone().into(), Sight::at(&history)?);
        let line = |(path, sight): (OsString, _)| Some((path.into_string().ok()?, sight));
        let mut paths =
            read.chain(written).chain([history]).map(line).collect::<Option<Vec<_>>>()?;
        // Neighbours share their folders, which the kernel then finds faster.
        paths.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        let result = |visit: &Visit| Some((visit.key()?, visit.record.as_ref()?.digest()));
        let results = visits.iter().map(result).collect::<Option<_>>()?;
        Some(Self { invocation: invocation(&variables)?, variables, paths, results, subject })
    }

    /// Replaces the receipt in a project's `state` folder.
    pub fn save(&self, state: &Path) -> Result<()> {
        save_table(&state.join("receipt"), FORMAT, self)
    }

    /// The receipt in `state`, if it is this command's and all of it still holds.
    pub fn valid(store: &Store, state: &Path) -> Option<Self> {
        let receipt: Self = load_table(&state.join("receipt"), FORMAT)?;
        let unchanged = |(path, sight): &(String, Sight)| Sight::at(path.as_ref()) == Some(*sight);
        // Reading a result also marks it as used, which keeps it from clean-up.
        let stored = |&(key, digest): &(CacheKey, Digest)| {
            store.local_record(key).is_ok_and(|record| record.digest() == digest)
        };
        (Some(receipt.invocation) == invocation(&receipt.variables)
            && all(&receipt.paths, unchanged)
            && all(&receipt.results, stored))
        .then_some(receipt)
    }

    /// How many nodes the build had.
    pub fn nodes(&self) -> usize {
        self.results.len()
    }
}

fn all<T: Sync>(lines: &[T], holds: impl Fn(&T) -> bool + Send + Sync) -> bool {
    lines.par_iter().with_min_len(BATCH).all(holds)
}

fn invocation(variables: &[String]) -> Option<Digest> {
    let matters = |name: &str| {
        name.starts_with("MLKILN_")
            || VARIABLES.contains(&name)
            || variables.iter().any(|it| it == name)
    };
    let mut values: Vec<_> =
        std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(matters)).collect();
    values.sort();
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let (folder, program) = (std::env::current_dir().ok()?, Sight::at("/proc/self/exe".as_ref())?);
    Some(Digest::of_value("invocation", &(arguments, folder.as_os_str(), program, values)))
}

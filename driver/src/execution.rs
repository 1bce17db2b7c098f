//! Running a project's graph within the limits that the user chose.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::time::Duration;

use anyhow::Result;
use mlkiln_exec::Runner;
use mlkiln_graph::{NodeRef, Observer, Options, Outcome, Status, Visit};
use mlkiln_plan::{OUT, Problem};

use crate::project::Project;

/// The folder in `out/` that keeps the folders of failed commands. No target's name starts with a dot.
pub const FAILED: &str = ".failed";

/// How nodes are run.
pub struct Execution<'a> {
    /// Hears of progress.
    pub observer: &'a dyn Observer,
    /// How many nodes may run at once.
    pub jobs: usize,
    /// How many bytes of memory the running nodes may be expected to take together.
    pub memory: u64,
    /// Goes on with whatever does not depend on a failed node.
    pub keep_going: bool,
    /// How long a node's commands may take, unless its target has a `timeout`.
    pub timeout: Option<Duration>,
    /// Lets commands read only their inputs, their tools and the system's folders.
    pub sandbox: bool,
    /// Keeps the folder of each failed command in [`FAILED`].
    pub keep_failed: bool,
}

impl Execution<'_> {
    /// Runs `goals`, and notes the run in the project's history. Uploads may still be under way
    /// afterwards: `project.remotes.finish()` waits for them.
    pub fn run(&self, project: &Project, goals: &[NodeRef]) -> Result<Outcome> {
        let mut runner = Runner::new(project.store().clone());
        runner.executor = project.remotes.executor();
        runner.sandbox = self.sandbox;
        if self.sandbox {
            mlkiln_exec::sandbox_available().map_err(|error| {
                Problem::new(format_args!("{error:#}")).help("leave out --sandbox")
            })?;
        }
        let timeouts = project.planner.file().targets().iter().filter_map(|target| {
            let timeout = target.settings.duration("timeout")?;
            Some((target.name().to_owned(), timeout))
        });
        let options = Options {
            observer: self.observer,
            jobs: self.jobs,
            memory: self.memory,
            keep_going: self.keep_going,
            timeouts: timeouts.collect(),
            timeout: self.timeout,
            keep_failed_in: self.keep_failed.then(|| project.planner.root().join(OUT).join(FAILED)),
            ..Options::new(&runner, &project.history)
        };
        let outcome = mlkiln_graph::build(project.planner.graph(), goals, &options);
        if let Err(error) = project.history.save(project.store(), &outcome.visits) {
            mlkiln_exec::detail("Ignoring", format_args!("{error:#}"));
        }
        Ok(outcome)
    }

    /// Runs what it takes for the graph to hold all pieces of the planned `targets`. For most
    /// targets that is nothing.
    pub fn find_pieces(&self, project: &Project, targets: &[usize]) -> Result<Outcome> {
        let goals: Vec<_> = targets.iter().filter_map(|&at| project.pieces_after(at)).collect();
        if goals.is_empty() { Ok(Outcome::default()) } else { self.run(project, &goals) }
    }
}

/// The visits of two runs over one graph, with each node once. A node that one run made and the
/// other found in the cache counts as made.
pub fn merge_visits(earlier: Vec<Visit>, later: Vec<Visit>) -> Vec<Visit> {
    if earlier.is_empty() {
        return later;
    }
    let mut merged = Vec::<Visit>::new();
    let mut places = HashMap::new();
    for mut visit in earlier.into_iter().chain(later) {
        match places.entry(visit.id.clone()) {
            Entry::Vacant(place) => {
                place.insert(merged.len());
                merged.push(visit);
            }
            Entry::Occupied(place) => {
                let known = &mut merged[*place.get()];
                visit.incidental &= known.incidental;
                known.incidental = visit.incidental;
                if !matches!(visit.status, Status::Cached | Status::Skipped)
                    || known.status == Status::Skipped
                {
                    *known = visit;
                }
            }
        }
    }
    merged
}

//! Runs a graph.
//!
//! A build is one *pass* over the graph, unless a blob turns out to be lost. Then a further pass
//! treats the results that name that blob as misses. Healing is thus an ordinary build, and a
//! producer that gives other bytes the second time has its dependents keyed again.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use mlkiln_cache::Lost;
use mlkiln_exec::Runner;

use crate::pass::Pass;
use crate::required::RequiredVisits;
use crate::{Graph, History, NodeId, NodeRef, Outcome, Status, Visit};

/// Passes that find no newly lost blob before the loss counts as a failure.
const FRUITLESS_PASSES: u32 = 2;

/// How to build.
pub struct Options<'a> {
    /// Runs jobs, and has the store.
    pub runner: &'a Runner,
    /// The project's history.
    pub history: &'a History,
    /// Hears of progress.
    pub observer: &'a dyn Observer,
    /// How many nodes may run at once.
    pub jobs: usize,
    /// How many bytes of memory they may be expected to take together.
    pub memory: u64,
    /// Goes on with whatever does not depend on a failed node.
    pub keep_going: bool,
    /// Looks up and expands, but runs no work and acts on no goal.
    pub dry_run: bool,
    /// In a dry run, also looks at what cached nodes would need or require if they had to run again.
    pub visit_needs: bool,
    /// How long each node's commands may take, by target.
    pub timeouts: HashMap<String, Duration>,
    /// The same for the other targets.
    pub timeout: Option<Duration>,
    /// Where to keep the folders of failed jobs.
    pub keep_failed_in: Option<PathBuf>,
}

impl<'a> Options<'a> {
    /// One job at a time, no limits, and nobody watching.
    pub fn new(runner: &'a Runner, history: &'a History) -> Self {
        Self {
            runner,
            history,
            observer: &(),
            jobs: 1,
            memory: u64::MAX,
            keep_going: false,
            dry_run: false,
            visit_needs: false,
            timeouts: HashMap::new(),
            timeout: None,
            keep_failed_in: None,
        }
    }
}

/// Hears of a build's progress, from any thread.
pub trait Observer: Sync {
    /// A node's work starts.
    fn started(&self, _id: &NodeId) {}
    /// The work that was started has ended, whatever came of it.
    fn stopped(&self, _id: &NodeId) {}
    /// A node is settled. It is number `done` of the `total` that are known so far.
    fn settled(&self, _visit: &Visit, _done: usize, _total: usize) {}
}

impl Observer for () {}

/// Builds `goals` and all that they lead to.
pub fn build(graph: &Graph, goals: &[NodeRef], options: &Options<'_>) -> Outcome {
    let began = Instant::now();
    let (mut lost, mut fruitless) = (HashSet::new(), 0);
    let mut earlier = HashMap::<NodeId, Visit>::new();
    let required = RequiredVisits::default();
    loop {
        let may_heal = fruitless < FRUITLESS_PASSES;
        let (mut outcome, found) =
            Pass::run(graph, goals, options, &lost, &required, may_heal, began);
        if found.is_empty() {
            if !earlier.is_empty() {
                outcome.visits.iter_mut().for_each(|visit| recall(visit, &mut earlier));
                outcome.visits.extend(earlier.into_values().filter(|v| v.status == Status::Ran));
            }
            outcome.visits.extend(required.into_visits());
            return outcome;
        }
        let known = lost.len();
        lost.extend(found.into_iter().map(|Lost(blob)| blob));
        if lost.len() == known {
            fruitless += 1;
        } else if known == 0
            && !options.dry_run
            && !options.runner.store().remote().is_some_and(|remote| remote.has_warned())
        {
            mlkiln_exec::warn("some cached files are missing or damaged; making them again");
        }
        let news = outcome
            .visits
            .into_iter()
            .filter(|visit| matches!(visit.status, Status::Ran | Status::Downloaded));
        earlier.extend(news.map(|visit| (visit.id.clone(), visit)));
    }
}

/// A node that an earlier pass ran or downloaded is reported as that, not as cached.
fn recall(visit: &mut Visit, earlier: &mut HashMap<NodeId, Visit>) {
    if let Some(before) = earlier.remove(&visit.id)
        && visit.status == Status::Cached
        && before.key() == visit.key()
    {
        *visit = before;
    }
}

//! How to build, and who hears of it.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use mlkiln_exec::Runner;

use crate::{History, NodeId, Visit};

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
    /// How many bytes of memory the running nodes may be expected to take together.
    pub memory: u64,
    /// Goes on with whatever does not depend on a failed node.
    pub keep_going: bool,
    /// Looks up and expands, but runs no work and acts on no goal.
    pub dry_run: bool,
    /// In a dry run, also looks at what cached nodes would need or require if they had to run again.
    pub visit_needs: bool,
    /// Takes the last result of an [uncached](crate::Node::uncached) node for that of its next run.
    pub reuse_uncached: bool,
    /// How long each node's commands may take, by target.
    pub timeouts: HashMap<String, Duration>,
    /// How long each node's commands may take, for targets without an entry in `timeouts`.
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
            reuse_uncached: false,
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

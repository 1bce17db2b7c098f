//! What a build found and did.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use mlkiln_cache::{CacheKey, Origin, Record};
use mlkiln_exec::CommandFailed;
use serde::{Deserialize, Serialize};

use crate::{Description, NodeId, NodeRef, Reason};

/// What became of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    /// The node's work ran and succeeded.
    Ran,
    /// This machine had its result.
    Cached,
    /// The shared cache had its result.
    Downloaded,
    /// The node's work, or finding its key, failed.
    Failed,
    /// The build ended without reaching it.
    Skipped,
    /// A dry run found no result for it.
    WouldRun,
    /// A dry run could not know its key, because something that it depends on would run.
    MayRun,
}

impl Status {
    /// Whether the node has a result.
    pub fn is_success(self) -> bool {
        matches!(self, Self::Ran | Self::Cached | Self::Downloaded)
    }
}

/// Why a node failed.
#[derive(Debug)]
pub struct Failure {
    /// The cause.
    pub error: anyhow::Error,
    /// The file that holds what its commands printed, if they printed anything.
    pub log: Option<PathBuf>,
    /// The kept folder of the failed job.
    pub kept: Option<PathBuf>,
}

impl Failure {
    /// Whether a command ended as the kernel ends a process when memory runs out.
    pub(crate) fn suggests_no_memory(&self) -> bool {
        let command = self.error.downcast_ref::<CommandFailed>();
        command.is_some_and(|command| command.ending.suggests_no_memory())
    }
}

/// One node's part in a build.
#[derive(Debug)]
pub struct Visit {
    /// The name of the node.
    pub id: NodeId,
    /// What became of the node.
    pub status: Status,
    /// The node's key and what went into that, once its dependencies had finished.
    pub keyed: Option<(CacheKey, Description)>,
    /// The node's result, if it has one.
    pub record: Option<Arc<Record>>,
    /// The nodes that it depends on, each with the label of the input, if it is keyed on it.
    pub after: Vec<(Option<Arc<str>>, NodeId)>,
    /// Whether it was reached only because a node that had to run [needs](crate::Node::needs) or
    /// [requires](crate::Run::require) it.
    pub incidental: bool,
    /// Why the node ran or would run.
    pub reasons: Vec<Reason>,
    /// Seconds from the start of the build to the start of its work or look-up.
    pub start: f32,
    /// How long the work or look-up took; in a dry run, how long the work should take.
    pub seconds: f32,
    /// The number of the thread that ran or looked up the node.
    pub worker: usize,
    /// How the work says that it made the result, such as "linked".
    pub method: Option<&'static str>,
    /// Whether a job of it ran on the remote executor.
    pub remote: bool,
    /// What the person should know about the run.
    pub notes: Vec<String>,
    /// Why the node failed.
    pub failure: Option<Failure>,
}

impl Visit {
    pub(crate) fn new(id: NodeId, status: Status) -> Self {
        Self {
            id,
            status,
            keyed: None,
            record: None,
            after: Vec::new(),
            incidental: false,
            reasons: Vec::new(),
            start: 0.0,
            seconds: 0.0,
            worker: 0,
            method: None,
            remote: false,
            notes: Vec::new(),
            failure: None,
        }
    }

    pub(crate) fn failed(id: NodeId, error: anyhow::Error) -> Self {
        let failure = Some(Failure { error, log: None, kept: None });
        Self { failure, ..Self::new(id, Status::Failed) }
    }

    /// A copy of what the visit says of its result, without how this build came by it.
    pub(crate) fn of_result(&self) -> Self {
        Self {
            keyed: self.keyed.clone(),
            record: self.record.clone(),
            after: self.after.clone(),
            ..Self::new(self.id.clone(), self.status)
        }
    }

    /// Notes that a cache had the result.
    pub(crate) fn set_found(&mut self, record: Record, origin: Origin) {
        self.status = if origin == Origin::Remote { Status::Downloaded } else { Status::Cached };
        self.notes.extend_from_slice(&record.notes);
        self.record = Some(Arc::new(record));
        self.reasons.clear();
    }

    /// The key of the node's result, if the build got far enough to know it.
    pub fn key(&self) -> Option<CacheKey> {
        self.keyed.as_ref().map(|(key, _)| *key)
    }
}

/// The end of a build.
#[derive(Debug, Default)]
pub struct Outcome {
    /// Every node that the goals led to, in the order of the graph.
    pub visits: Vec<Visit>,
    /// The results of the goals that were reached.
    pub reached: HashMap<NodeRef, Arc<Record>>,
}

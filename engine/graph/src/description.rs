//! The one value that is hashed for a key, stored in the history and compared for an explanation.

use std::sync::Arc;

use anyhow::Result;
use mlkiln_cache::{CacheKey, Digest, tree_digest};
use serde::{Deserialize, Serialize};

use crate::node::Dependency;
use crate::{Finished, Input, Node};

/// Starts the one label of a run whose reads are not wholly known. The reason follows.
pub(crate) const NOT_REUSABLE: &str = "not reusable: ";

/// Undeclared inputs by label. `None` is an absence.
pub(crate) type Reads = Arc<[(Arc<str>, Option<Digest>)]>;

/// A node with its inputs reduced to digests.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Description {
    /// The kind of work.
    pub kind: Arc<str>,
    /// The digest of the Rust code that shapes its result, if any does.
    pub logic: Option<Digest>,
    /// The digests of the jobs that it may run.
    pub jobs: Vec<Digest>,
    /// Settings by name.
    pub settings: Vec<(Arc<str>, Arc<str>)>,
    /// Inputs by label, in the order that they were declared. `None` is an absence.
    pub inputs: Vec<(Arc<str>, Option<Digest>)>,
    /// What an [observed](Node::observed) run read besides its inputs. It is checked beside the key.
    pub reads: Reads,
}

impl Description {
    pub(crate) fn of(node: &Node, finished: &Finished) -> Result<Self> {
        let input = |(label, dependency): &(Arc<str>, Dependency)| {
            Ok((label.clone(), digest_of(dependency, finished)?))
        };
        Ok(Self {
            kind: node.kind.into(),
            logic: node.logic,
            jobs: node.jobs.clone(),
            settings: node.settings.clone(),
            inputs: node.inputs.iter().map(input).collect::<Result<_>>()?,
            reads: Reads::default(),
        })
    }

    /// The key of the result.
    pub fn key(&self) -> CacheKey {
        let Self { kind, logic, jobs, settings, inputs, reads: _ } = self;
        CacheKey::of("node", &(kind, logic, jobs, settings, inputs))
    }
}

fn digest_of(dependency: &Dependency, finished: &Finished) -> Result<Option<Digest>> {
    Ok(Some(match dependency {
        Dependency::Fixed(digest, _) => return Ok(*digest),
        Dependency::Input(Input::Source(source)) => source.digest_with_mode(),
        Dependency::Input(Input::Output(node, path)) => {
            match finished.record(*node)?.outputs.get(path) {
                Some(file) => file.digest(),
                None => tree_digest(&finished.outputs_within(*node, path)?),
            }
        }
        Dependency::Result(node) => finished.record(*node)?.digest(),
        Dependency::Facts(node) => Digest::of(finished.record(*node)?.facts.to_string()),
    }))
}

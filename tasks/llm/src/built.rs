//! What the Rust front end has planned for a target, kept for those who run it on the host.

use std::sync::Arc;

use anyhow::{Result, bail};
use mlkiln_graph::NodeRef;
use mlkiln_plan::Planner;

use crate::checkpoint::{Checkpoint, Dtype};
use crate::options::Options;

/// A target's checkpoint and settings, and the nodes of its outputs.
pub struct Built {
    pub checkpoint: Checkpoint,
    pub options: Options,
    /// The node that follows the bmodels of all pieces.
    pub model: NodeRef,
    /// The node of `config/`.
    pub config: NodeRef,
    /// The type of `config/embedding.bin`, if the embedding is left to the host.
    pub host_embedding: Option<Dtype>,
}

impl Built {
    /// Keeps this for [`of`](Self::of).
    pub fn register(self, planner: &Planner, target: &str) -> Result<()> {
        planner.shared(target, || Ok(self)).map(drop)
    }

    /// What was registered for a target that has been planned. None if upstream's converter makes it.
    pub fn of(planner: &Planner, target: &str) -> Option<Arc<Self>> {
        planner.shared(target, || bail!("nothing is registered")).ok()
    }
}

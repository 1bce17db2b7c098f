//! Targets that can be planned only once other targets' outputs are known, as when the nodes of a
//! model depend on the checkpoint that a task writes.

use std::sync::Arc;

use anyhow::{Context, Result};
use mlkiln_cache::{Digest, Tree, TreePath, tree_digest};
use mlkiln_graph::{Finished, Node, NodeRef};
use parking_lot::Mutex;
use serde_json::json;

use crate::planned::{PROVENANCE, Planned};
use crate::planner::Planner;
use crate::settings::Settings;

/// The nodes that were added for the outputs with these digests.
struct Added {
    outputs: Vec<Digest>,
    /// Once it has finished, all nodes of the target are in the graph.
    pieces: NodeRef,
    root: NodeRef,
}

impl Planner {
    /// A target that `plan` plans when the nodes `after` have finished, and that will have the
    /// `promised` outputs. Whatever `plan` would pin in Build.lock must be pinned already.
    pub fn plan_later(
        &self,
        settings: &Settings,
        after: Vec<NodeRef>,
        promised: Vec<TreePath>,
        plan: impl Fn(&Planner, &Settings, &Finished) -> Result<Planned> + Send + Sync + 'static,
    ) -> Planned {
        let target = settings.name();
        let latest = Arc::new(Mutex::new(None::<Added>));
        let pieces = self.graph().then(format!("{target}:plan"), after.clone(), {
            let planner = self.handle();
            let settings = settings.clone();
            let latest = latest.clone();
            move |_, done| {
                let digest = |&node| Ok(tree_digest(&done.record(node)?.outputs));
                let outputs = after.iter().map(digest).collect::<Result<Vec<_>>>()?;
                // A command may go over the graph several times.
                let mut latest = latest.lock();
                if let Some(added) = latest.as_ref().filter(|added| added.outputs == outputs) {
                    return Ok(added.pieces);
                }
                let planner = planner.upgrade().context("the project has been closed")?;
                let planned = planner.plan_alone(&settings, || plan(&planner, &settings, done))?;
                let graph = planner.graph();
                let id = format!("{}:plan", settings.name());
                let facts = json!({PROVENANCE: planned.provenance});
                let node = Node::without_logic(id.clone(), "provenance")
                    .digest("what the manifest says of the target", Digest::of(facts.to_string()));
                let noted = graph.add(node, move |run| run.set_facts(&facts));
                let pieces = graph.view(id, noted, planned.pieces_after, |_| Ok(Tree::new()));
                Ok(latest.insert(Added { outputs, pieces, root: planned.root }).pieces)
            }
        });
        let root = self.graph().then(format!("{target}:outputs"), [pieces], move |_, _| {
            let latest = latest.lock();
            Ok(latest.as_ref().context("the target has not been planned")?.root)
        });
        Planned::new().add_all(root, Some(promised)).pieces_after(pieces)
    }
}

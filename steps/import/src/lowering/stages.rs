//! The nodes after the import: one for each stage, and one for the user's passes after each.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, bail};
use mlkiln_graph::{Estimate, Graph, Node, NodeRef, Run};

use super::backend::{Destination, Stage};
use super::census::is_torch;
use super::diagnosis::ModelRunner;
use super::opt::{TorchMlirOpt, was_rejected};

/// A first guess at one run of the tool, for a model like ResNet-18.
pub(super) const ESTIMATE: Estimate = Estimate { seconds: 1.0, memory: 512 << 20, disk: 0 };

/// A user's passes in MLIR's pipeline syntax, by the stage that they follow.
pub type Passes = BTreeMap<Stage, Vec<String>>;

/// Adds the nodes that lower one target's model.
pub struct Lowering<'a> {
    graph: &'a Graph,
    name: &'a str,
    runner: ModelRunner,
}

impl<'a> Lowering<'a> {
    /// For the target `name`, whose model Build.toml calls `model`.
    pub fn new(graph: &'a Graph, name: &'a str, opt: &Arc<TorchMlirOpt>, model: &str) -> Self {
        Self { graph, name, runner: ModelRunner { opt: opt.clone(), model: model.to_owned() } }
    }

    /// The node that holds each stage's IR, the user's passes included. `imported` is the
    /// node that [`import`](super::import()) gave.
    pub fn stages(
        &self,
        imported: NodeRef,
        destination: Destination,
        passes: &Passes,
    ) -> BTreeMap<Stage, NodeRef> {
        let mut stages = BTreeMap::new();
        let mut finish = |stage: Stage, node: NodeRef| {
            let node = passes.get(&stage).map_or(node, |list| self.user_passes(stage, node, list));
            *stages.entry(stage).or_insert(node)
        };
        let mut last = finish(Stage::Import, imported);
        let node = self.node("torch", "lower-torch").facts_of("form", imported);
        last = self.add(node, last, move |runner, run, input| {
            let form = run.facts(imported)?;
            runner.reach_torch_contract(run, input, form)
        });
        last = finish(Stage::Torch, last);
        let Destination::Backend(backend) = destination else { return stages };
        for (stage, pipeline) in [
            (Stage::Convert, backend.convert),
            (Stage::Finalize, backend.finalize),
            (Stage::Verify, backend.verify),
        ] {
            let node = self.node(stage.name(), "lower-passes").setting("passes", pipeline);
            last = self.add(node, last, move |runner, run, input| {
                if stage == Stage::Convert && backend.freezes_random {
                    runner.refuse_random(run, input, backend)?;
                }
                match runner.opt.advance(run, input, pipeline) {
                    Ok(()) => Ok(()),
                    Err(error) => Err(runner.explain(run, input, backend, stage, error)?),
                }
            });
            last = finish(stage, last);
        }
        stages
    }

    /// A node whose output [`TEXT`](super::TEXT) is the module of `node`.
    pub fn print(&self, step: &str, node: NodeRef) -> NodeRef {
        self.add(self.node(step, "lower-print"), node, |runner, run, input| {
            runner.opt.print(run, input)
        })
    }

    fn user_passes(&self, stage: Stage, before: NodeRef, passes: &[String]) -> NodeRef {
        let node = self.node(&format!("{stage}-passes"), "lower-user-passes");
        let passes = passes.to_vec();
        self.add(node.setting("passes", passes.join(",")), before, move |runner, run, input| {
            let pipeline = runner.opt.pipeline(run, &passes)?;
            match runner.opt.advance(run, input, &pipeline) {
                Ok(()) => Ok(()),
                Err(error) if was_rejected(&error) && pipeline.contains("-backend-") => {
                    let left = runner.opt.census_of(run, input)?.only(|name, _| is_torch(name));
                    let Some(table) = left.table(&runner.model) else { return Err(error) };
                    bail!("the IR does not meet the backend contract that `passes` checks: these ops are left{table}")
                }
                Err(error) => Err(error.context(format!("the `passes` after `{stage}` failed"))),
            }
        })
    }

    fn node(&self, step: &str, kind: &'static str) -> Node {
        let node = Node::new(format!("{}:{step}", self.name), kind, crate::logic::LOWERING);
        self.runner.opt.declare(node).estimate(ESTIMATE)
    }

    fn add(
        &self,
        node: Node,
        before: NodeRef,
        work: impl Fn(&ModelRunner, &mut Run<'_>, NodeRef) -> Result<()> + Send + Sync + 'static,
    ) -> NodeRef {
        let runner = self.runner.clone();
        self.graph.add(node.result_of("module", before), move |run| work(&runner, run, before))
    }
}

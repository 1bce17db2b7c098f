//! The nodes after the import, and what they say when ops are left.

use std::collections::BTreeMap;

use anyhow::{Error, Result, anyhow, bail};
use mlkiln_graph::{Graph, Node, NodeRef, Run};
use serde::{Deserialize, Serialize};

use crate::backend::{Backend, Stage, Target};
use crate::census::{Census, MLIR_FILE, is_torch};
use crate::opt::{Opt, TEXT, first_error, was_rejected};
use crate::passes::{self, Passes};

const ONNX_OP: &str = "torch.operator \"onnx.";
const TORCH_ADVICE: &str = "replace it in the model, or fix the model's `input_shapes`";

/// What an imported module holds, which decides how it gets to the Torch backend contract.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Form {
    Onnx,
    Export,
    ScriptModule,
    ScriptFunction,
    /// It has operators that are not PyTorch's own, for `passes` or a backend to convert.
    Custom,
    /// It has `torch_c` ops, so it is past that contract already.
    PartlyConverted,
}

impl Form {
    pub fn of(census: &Census) -> Self {
        let is_custom = |name: &str| {
            name.strip_prefix("torch.operator \"").is_some_and(|name| !name.starts_with("torch."))
        };
        let signs = [
            (census.has(ONNX_OP), Self::Onnx),
            (census.has("torch_c."), Self::PartlyConverted),
            (census.has("torch.nn_module"), Self::ScriptModule),
            (census.has_mutable_tensors, Self::ScriptFunction),
            (census.names().any(is_custom), Self::Custom),
        ];
        signs.into_iter().find(|(found, _)| *found).map_or(Self::Export, |(_, form)| form)
    }

    fn pipeline(self) -> &'static str {
        match self {
            Self::Onnx => {
                "torch-onnx-to-torch-backend-pipeline,torch-verify-backend-contract-no-decompositions"
            }
            Self::Export => {
                "func.func(torch-match-quantized-custom-ops),\
                 torchdynamo-export-to-torch-backend-pipeline"
            }
            Self::ScriptModule => "torchscript-module-to-torch-backend-pipeline",
            Self::ScriptFunction => "torch-function-to-torch-backend-pipeline",
            // The pipeline for exports, but for its pass that refuses every unknown operator.
            Self::Custom => {
                "inline,func.func(canonicalize,torch-decompose-complex-ops,\
                 torch-recompose-complex-ops,canonicalize)"
            }
            Self::PartlyConverted => "",
        }
    }
}

/// Adds one target's nodes.
pub struct Lowering<'a> {
    graph: &'a Graph,
    name: &'a str,
    steps: Steps,
}

/// What the nodes' work needs.
#[derive(Clone)]
struct Steps {
    opt: Opt,
    /// The model as Build.toml names it. It is for messages only.
    model: String,
}

impl<'a> Lowering<'a> {
    pub fn new(graph: &'a Graph, name: &'a str, opt: &Opt, model: &str) -> Self {
        Self { graph, name, steps: Steps { opt: opt.clone(), model: model.to_owned() } }
    }

    /// The node that holds each stage's IR, the user's passes included. `imported` has a [`Form`]
    /// as its facts.
    pub fn stages(
        &self,
        imported: NodeRef,
        target: Target,
        passes: &Passes,
    ) -> BTreeMap<Stage, NodeRef> {
        let mut stages = BTreeMap::new();
        let mut finish = |stage: Stage, node: NodeRef| {
            *stages.entry(stage).or_insert(self.user_passes(stage, node, passes.after(stage)))
        };
        let mut last = finish(Stage::Import, imported);
        let node = self.node("torch", "lower-torch").facts_of("form", imported);
        last = self.add(node, last, move |steps, run, input| {
            let form = run.facts(imported)?;
            steps.torch(run, input, form)
        });
        last = finish(Stage::Torch, last);
        let Target::Backend(backend) = target else { return stages };
        for (stage, pipeline) in [
            (Stage::Convert, backend.convert),
            (Stage::Finalize, backend.finalize),
            (Stage::Verify, backend.verify),
        ] {
            let node = self.node(stage.name(), "lower-passes").setting("passes", pipeline);
            last = self.add(node, last, move |steps, run, input| {
                if stage == Stage::Convert && backend.freezes_random {
                    steps.refuse_random(run, input, backend)?;
                }
                match steps.opt.advance(run, input, pipeline) {
                    Ok(()) => Ok(()),
                    Err(error) => Err(steps.explain(run, input, backend, stage, error)?),
                }
            });
            last = finish(stage, last);
        }
        stages
    }

    /// A node whose output [`TEXT`] is the module of `node`.
    pub fn print(&self, step: &str, node: NodeRef) -> NodeRef {
        self.add(self.node(step, "lower-print"), node, |steps, run, input| {
            let folder = steps.opt.print(run, input, &[], TEXT)?;
            run.keep(&folder, TEXT)
        })
    }

    fn user_passes(&self, stage: Stage, before: NodeRef, passes: &[String]) -> NodeRef {
        if passes.is_empty() {
            return before;
        }
        let node = self.node(&format!("{stage}-passes"), "lower-user-passes");
        let passes = passes.to_vec();
        self.add(node.setting("passes", passes.join(",")), before, move |steps, run, input| {
            let pipeline = passes::pipeline(&steps.opt, run, &passes)?;
            match steps.opt.advance(run, input, &pipeline) {
                Ok(()) => Ok(()),
                Err(error) if was_rejected(&error) && pipeline.contains("-backend-") => {
                    let left = steps.opt.census_of(run, input)?.only(|name, _| is_torch(name));
                    let Some(table) = left.table(&steps.model) else { return Err(error) };
                    bail!("the IR does not meet the backend contract that `passes` checks: these ops are left{table}")
                }
                Err(error) => Err(error.context(format!("the `passes` after `{stage}` failed"))),
            }
        })
    }

    fn node(&self, step: &str, kind: &'static str) -> Node {
        Node::new(format!("{}:{step}", self.name), kind, crate::logic::ALL)
            .tool(&self.steps.opt.tool)
    }

    fn add(
        &self,
        node: Node,
        before: NodeRef,
        work: impl Fn(&Steps, &mut Run<'_>, NodeRef) -> Result<()> + Send + Sync + 'static,
    ) -> NodeRef {
        let steps = self.steps.clone();
        self.graph.add(node.result_of("module", before), move |run| work(&steps, run, before))
    }
}

impl Steps {
    fn torch(&self, run: &mut Run<'_>, input: NodeRef, form: Form) -> Result<()> {
        let model = &self.model;
        let heading = format!("`{model}` does not meet the Torch backend contract");
        let folder = match self.opt.continue_from(run, input, form.pipeline()) {
            Ok(folder) => folder,
            Err(error) => {
                return Err(self.stopped_at(run, input, &heading, TORCH_ADVICE, error)?);
            }
        };
        let left = self.opt.keep_and_count(run, &folder)?.only(|name, _| name.starts_with(ONNX_OP));
        match left.table(model) {
            None => Ok(()),
            Some(table) => bail!(
                "{heading}: these ops are left{table}\n{}",
                TORCH_ADVICE.replace("it in", "them in")
            ),
        }
    }

    fn refuse_random(&self, run: &mut Run<'_>, input: NodeRef, backend: &Backend) -> Result<()> {
        let random = self.opt.census_of(run, input)?.only(|name, _| name == "torch.aten.uniform");
        let Some(table) = random.table(&self.model) else { return Ok(()) };
        bail!(
            "`{}` draws random numbers, which would become constants in {}:{table}\n\
             pass them as an input, or lower to linalg",
            self.model,
            backend.name
        )
    }

    /// Turns the failure of a backend's stage into the list of ops that caused it.
    fn explain(
        &self,
        run: &mut Run<'_>,
        input: NodeRef,
        backend: &Backend,
        stage: Stage,
        error: Error,
    ) -> Result<Error> {
        let Backend { name, advice, .. } = backend;
        let heading = format!("`{}` does not meet the {name} backend contract", self.model);
        if stage == Stage::Convert || !was_rejected(&error) {
            return self.stopped_at(run, input, &heading, advice, error);
        }
        let left = self.opt.census_of(run, input)?.only(|name, _| is_torch(name));
        let Some(table) = left.table(&self.model) else {
            return self.stopped_at(run, input, &heading, advice, error);
        };
        let advice = match left.has("torch_c.get_next_seed") {
            true => "only linalg can hold a random seed, which it keeps in an ml_program global",
            false => advice,
        };
        let before = Stage::ALL[stage as usize - 1];
        Ok(anyhow!(
            "{heading}: these ops are left{table}\n{advice}\n\
             a [lower] target with `until = \"{before}\"` gives this IR"
        ))
    }

    /// For a pass that stops at the first op that it cannot convert: the ops of that origin.
    fn stopped_at(
        &self,
        run: &mut Run<'_>,
        input: NodeRef,
        heading: &str,
        advice: &str,
        error: Error,
    ) -> Result<Error> {
        let Some((place, words)) = first_error(run)?.filter(|_| was_rejected(&error)) else {
            return Ok(error.context(format!("torch-mlir failed on `{}`", self.model)));
        };
        let op = words
            .strip_prefix("failed to legalize operation '")
            .and_then(|rest| rest.split_once('\''));
        let at_fault = |name: &str, origin: Option<&str>| match op {
            Some(("torch.operator", _)) => {
                name.starts_with("torch.operator") && origin == Some(&place)
            }
            Some((op, _)) => name == op,
            None => false,
        };
        let table = self.opt.census_of(run, input)?.only(at_fault).table(&self.model);
        let place = place.replace(&format!("{MLIR_FILE}:"), &format!("{}:", self.model));
        Ok(match table {
            Some(table) => anyhow!(
                "{heading}: the conversion stopped at {place}, and these ops are left{table}\n{advice}"
            ),
            None => anyhow!("{heading}: at {place}: {:.300}\n{advice}", words),
        })
    }
}

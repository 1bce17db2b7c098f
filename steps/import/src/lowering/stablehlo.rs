//! Any model as StableHLO, for the kinds that start from that.

use std::sync::Arc;

use anyhow::{Result, bail};
use mlkiln_cache::TreePath;
use mlkiln_graph::{Graph, Input, NodeRef};
use mlkiln_plan::{Planner, Settings};

use super::backend::{Destination, STABLEHLO, Stage};
use super::import::{OnnxOperators, import, import_mlir};
use super::opt::{TEXT, TorchMlirOpt};
use super::stages::{Lowering, Passes};
use crate::dialect::{Dialect, ONNX_MLIR, ONNX_MLIR_HELP};
use crate::model::{Format, Model};

/// The `model` of the target with these `settings`, as StableHLO text with static shapes. What is
/// StableHLO already is given as it is, and needs no tool.
pub fn to_stablehlo(planner: &Planner, settings: &Settings, model: &Model) -> Result<Input> {
    if let Format::Mlir(input, Some(Dialect::Other)) = &model.format {
        return Ok(input.clone());
    }
    if let Some(summary) = model.onnx().and_then(|onnx| onnx.summary()) {
        let key = if model.shapes.is_empty() { "model" } else { "input_shapes" };
        if let Some((message, help)) = model.shapes.left_dynamic(summary)? {
            bail!(settings.problem(key, message).help(help));
        }
    }
    let name = settings.name();
    let opt = TorchMlirOpt::find(planner)?;
    let text = match &model.format {
        Format::Mlir(Input::Output(producer, path), _) => {
            let written = model.written.clone();
            once_built(planner.graph(), name.to_owned(), opt, *producer, path.clone(), written)
        }
        _ => {
            let imported = import(planner, name, &opt, model, OnnxOperators::RewriteForC)?;
            lower(Lowering::new(planner.graph(), name, &opt, &model.written), imported)
        }
    };
    Ok(Input::Output(text, TreePath::new(TEXT)?))
}

fn lower(lowering: Lowering<'_>, imported: NodeRef) -> NodeRef {
    let stages = lowering.stages(imported, Destination::Backend(&STABLEHLO), &Passes::new());
    lowering.print("print", stages[&Stage::Verify])
}

/// For another target's output, whose dialect is known only when that has been built.
fn once_built(
    graph: &Graph,
    name: String,
    opt: Arc<TorchMlirOpt>,
    producer: NodeRef,
    path: TreePath,
    written: String,
) -> NodeRef {
    graph.then(format!("{name}:import"), [producer], move |graph, done| {
        let content = done.content(producer, path.as_str())?.clone();
        match Dialect::of(done.store(), content.digest(), || done.store().read_content(&content))? {
            Dialect::OnnxMlir => bail!("`{written}` {ONNX_MLIR}\n{ONNX_MLIR_HELP}"),
            Dialect::Torch => {
                let input = Input::Output(producer, path.clone());
                let imported = import_mlir(graph, format!("{name}:import"), &opt, &input, &written);
                Ok(lower(Lowering::new(graph, &name, &opt, &written), imported))
            }
            Dialect::Other => {
                let path = path.clone();
                Ok(graph.view(format!("{name}:model"), producer, [], move |done| {
                    Ok([(TreePath::new(TEXT)?, done.content(producer, path.as_str())?.clone())]
                        .into())
                }))
            }
        }
    })
}

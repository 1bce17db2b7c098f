//! Any model as StableHLO, for the kinds that start from that.

use anyhow::{Result, bail};
use mlkiln_cache::{Digest, TreePath};
use mlkiln_graph::{Graph, Input, NodeRef};
use mlkiln_plan::{Planner, Settings};

use crate::backend::{STABLEHLO, Stage, Target};
use crate::dialect::{Dialect, ONNX_MLIR, ONNX_MLIR_HELP};
use crate::model::{File, Model, import_mlir};
use crate::opt::{Opt, TEXT};
use crate::passes::Passes;
use crate::shapes::require_static;
use crate::stages::Lowering;

/// The target's `model` as StableHLO text with static shapes. What is StableHLO already is given
/// as it is, and needs no tool. The kind must have the key [`INPUT_SHAPES`](crate::INPUT_SHAPES).
pub fn to_stablehlo(planner: &Planner, settings: &Settings) -> Result<Input> {
    let (model, name) = (Model::find(planner, settings, true)?, settings.name());
    match &model.file {
        File::Mlir(input, Some(Dialect::Other)) => return Ok(input.clone()),
        File::Onnx(onnx) => {
            if let Some(summary) = onnx.model.summary() {
                require_static(settings, summary, &onnx.fixed_shapes(summary)?)?;
            }
        }
        _ => {}
    }
    let (opt, written) = (Opt::find(planner)?, model.written().to_owned());
    let text = match &model.file {
        File::Mlir(Input::Output(producer, path), _) => {
            once_built(planner.graph(), name.to_owned(), opt, *producer, path.clone(), written)
        }
        _ => lower(planner.graph(), name, &opt, model.import(planner, name, &opt)?, &written),
    };
    Ok(Input::Output(text, TreePath::new(TEXT)?))
}

fn lower(graph: &Graph, name: &str, opt: &Opt, imported: NodeRef, written: &str) -> NodeRef {
    let lowering = Lowering::new(graph, name, opt, written);
    let stages = lowering.stages(imported, Target::Backend(&STABLEHLO), &Passes::default());
    lowering.print("print", stages[&Stage::Verify])
}

/// For another target's output, whose dialect is known only when that has been built.
fn once_built(
    graph: &Graph,
    name: String,
    opt: Opt,
    producer: NodeRef,
    path: TreePath,
    written: String,
) -> NodeRef {
    graph.then(format!("{name}:import"), [producer], move |graph, done| {
        let content = done.content(producer, path.as_str())?.clone();
        let digest = Digest::of_value("content", &content);
        match Dialect::of(done.store(), digest, || done.store().read_content(&content))? {
            Dialect::OnnxMlir => bail!("`{written}` {ONNX_MLIR}\n{ONNX_MLIR_HELP}"),
            Dialect::Torch => {
                let input = Input::Output(producer, path.clone());
                let imported = import_mlir(graph, &name, &opt, &input, &written);
                Ok(lower(graph, &name, &opt, imported, &written))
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

//! `[lower.NAME]`: ONNX, `torch.export` and Torch-dialect models to Linalg, StableHLO or TOSA.
//!
//! torch-mlir does the work, one [stage](backend::Stage) a node. Stages hand on bytecode, which
//! keeps each op's origin for messages. Nothing before the conversion depends on the backend, so
//! targets that lower one model share those nodes.

mod backend;
mod census;
mod dialect;
mod model;
mod opt;
mod passes;
mod reference;
mod scripts;
mod shapes;
mod stablehlo;
mod stages;

mlkiln_logic::include_digests!();

use anyhow::{Context, Result};
use mlkiln_plan::{Fallback, Kind, Planned, Planner, Setting, Settings, Type};

pub use reference::{onnxruntime_reference, reference_file};
pub use stablehlo::to_stablehlo;

use crate::backend::{Stage, Target};
use crate::model::Model;
use crate::opt::{Opt, TEXT};
use crate::passes::Passes;
use crate::stages::Lowering;

/// The kind `lower`.
pub const KIND: Kind = Kind {
    name: "lower",
    about: "An ONNX or PyTorch model, lowered to Linalg, StableHLO or TOSA.",
    keys: KEYS,
    plan,
    commands: mlkiln_plan::commands::Commands::NONE,
};

/// The key `input_shapes`, for every kind that calls [`to_stablehlo`].
pub const INPUT_SHAPES: Setting = Setting::new(
    "input_shapes",
    Type::Either(&[Type::Map(&shapes::SHAPE), Type::List(&shapes::SHAPE)]),
    "Fixes the dynamic dimensions of an .onnx or .pt2 model: shapes by input name, or in order.",
);

const STAGE: Type = Type::Choice(Stage::NAMES);

const KEYS: &[Setting] = &[
    Setting::new("model", Type::Path, "An .onnx file, a .pt2 file of torch.export, or Torch MLIR.")
        .required(),
    Setting::new("to", Type::Choice(Target::NAMES), "The dialect to lower to.").required(),
    INPUT_SHAPES,
    Setting::new(
        "passes",
        passes::TYPE,
        "More passes of torch-mlir-opt: a list, or lists by stage.",
    ),
    Setting::new("until", STAGE, "The stage to stop after, if not the last."),
    Setting::new(
        "emit",
        Type::List(&STAGE),
        "Stages whose IR is delivered too, as NAME.STAGE.mlir.",
    ),
    Setting::new(
        "rewrite",
        Type::Flag,
        "Whether ONNX's operators are first rewritten into those that torch-mlir lowers well.",
    )
    .or(Fallback::True),
];

fn plan(planner: &Planner, settings: &Settings) -> Result<Planned> {
    let name = settings.name();
    let target = settings.text("to").and_then(Target::named).context("`to` is required")?;
    let stage = |key: &str, written: &str, last: Stage| {
        Stage::named(written).filter(|stage| *stage <= last).ok_or_else(|| {
            let message = format!("this target has no stage `{written}`: it ends with `{last}`");
            settings.item_problem(key, written, message)
        })
    };
    let until = settings.text("until").map(|written| stage("until", written, target.last_stage()));
    let last = until.transpose()?.unwrap_or(target.last_stage());
    let passes = Passes::read(settings, target)?;

    let model = Model::find(planner, settings, settings.flag("rewrite"))?;
    let opt = Opt::find(planner)?;
    let imported = model.import(planner, name, &opt)?;
    let lowering = Lowering::new(planner.graph(), name, &opt, model.written());
    let stages = lowering.stages(imported, target, &passes);

    let main = lowering.print("print", stages[&last]);
    let mut planned = Planned::new().add(&format!("{name}.mlir"), main, TEXT)?;
    for written in settings.texts("emit") {
        let stage = stage("emit", written, last)?;
        let text = lowering.print(&format!("print-{stage}"), stages[&stage]);
        planned = planned.add(&format!("{name}.{stage}.mlir"), text, TEXT)?;
    }
    Ok(planned.provenance("toolchain", format!("torch_mlir {}", opt.version)))
}

//! `[lower.NAME]`: ONNX, `torch.export` and Torch-dialect models to Linalg, StableHLO or TOSA.
//!
//! This crate reads the settings and chooses what is delivered. The nodes are those of
//! [`mlkiln_import::lowering`].

mod keys;
mod passes;
mod target;

use anyhow::Result;
use mlkiln_import::lowering::{Lowering, TEXT, TorchMlirOpt, import};
use mlkiln_plan::{Kind, Planned, Planner, Settings};

use crate::keys::KEYS;
use crate::target::Target;

/// The kind `lower`.
pub const KIND: Kind = Kind {
    name: "lower",
    about: "An ONNX or PyTorch model, lowered to Linalg, StableHLO or TOSA.",
    keys: KEYS,
    plan,
    commands: mlkiln_plan::commands::Commands::NONE,
};

fn plan(planner: &Planner, settings: &Settings) -> Result<Planned> {
    let name = settings.name();
    let target = Target::read(planner, settings)?;
    let opt = TorchMlirOpt::find(planner)?;
    let imported = import(planner, name, &opt, &target.model, target.operators)?;
    let lowering = Lowering::new(planner.graph(), name, &opt, &target.model.written);
    let stages = lowering.stages(imported, target.destination, &target.passes);

    let main = lowering.print("print", stages[&target.until]);
    let mut planned = Planned::new().add(&format!("{name}.mlir"), main, TEXT)?;
    for stage in target.emit {
        let text = lowering.print(&format!("print-{stage}"), stages[&stage]);
        planned = planned.add(&format!("{name}.{stage}.mlir"), text, TEXT)?;
    }
    Ok(planned.provenance("toolchain", format!("torch_mlir {}", opt.version)))
}

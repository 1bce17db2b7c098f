//! Whether a target can run on the host, as `eval` and `run` need.

use std::sync::Arc;

use anyhow::{Result, bail};
use mlkiln_plan::Problem;
use mlkiln_plan::commands::Project;

use crate::assemble::MLIR;
use crate::built::Built;

/// The pieces that show what a family computes.
const SAMPLED_PIECES: [&str; 5] = ["block_0", "block_1", "embedding", "lm_head", "vit"];

/// Plans `target`, and gives what the Rust front end made of it. For a model of upstream's converters,
/// the error names the first operation that cannot be interpreted.
pub fn plan(project: &mut dyn Project, target: usize) -> Result<Arc<Built>> {
    project.plan(target)?;
    let planner = project.planner();
    let name = planner.file().targets()[target].name();
    let plan = planner.plan_of(target).expect("it has been planned");
    if let Some(pieces) = plan.pieces_after.filter(|_| Built::of(planner, name).is_none()) {
        project.reach(pieces)?;
    }
    if let Some(built) = Built::of(planner, name) {
        return Ok(built);
    }
    let cause = first_unknown_operation(project, name)?;
    let cause =
        cause.unwrap_or_else(|| "its modules are written by upstream's converter".to_owned());
    bail!(Problem::new(format_args!("mlkiln cannot interpret {name}: {cause}")).help(
        "only the families of the Rust front end can run on the host; `mlkiln verify` checks any \
         piece on the chip's emulator"
    ))
}

/// Says which piece of `target` has an operation that cannot be interpreted. Nothing is compiled.
fn first_unknown_operation(project: &dyn Project, target: &str) -> Result<Option<String>> {
    let planner = project.planner();
    let nodes = planner.graph().ids();
    for piece in SAMPLED_PIECES {
        let id = format!("{target}/{piece}:mlir");
        let Some((_, node)) = nodes.iter().find(|(known, _)| known.to_string() == id) else {
            continue;
        };
        let record = project.reach(*node)?;
        let Some(module) = record.outputs.get(MLIR) else { continue };
        let text = String::from_utf8(planner.store().read_content(module)?)?;
        if let Some(operation) = mlkiln_interpret::first_unknown_operation(&text) {
            return Ok(Some(format!("its {piece} has the op {operation}")));
        }
    }
    Ok(None)
}

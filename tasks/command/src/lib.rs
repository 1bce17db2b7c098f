//! `[task.NAME]`: any command as a cached node.
//!
//! The key covers the command, its variables, the paths and contents of its inputs, the paths of
//! its outputs, and the content of its program and tools. It also covers what the command was
//! observed to use outside its folder.

mod describe;
mod failure;
mod finder;
mod inputs;
mod label;
mod listing;
mod machine;
mod observed;
mod outputs;
mod outside;
mod pattern;
mod program;
mod shell;
mod task;
mod variables;

use anyhow::Result;
use mlkiln_exec::Job;
use mlkiln_plan::{Kind, Planned, Planner, Settings};

use crate::describe::{Described, describe};
use crate::machine::Machine;
use crate::task::KEYS;

/// The kind `task`.
pub const KIND: Kind = Kind {
    name: "task",
    about: "Any command.",
    keys: KEYS,
    plan,
    commands: mlkiln_plan::commands::Commands::NONE,
};

fn plan(planner: &Planner, settings: &Settings) -> Result<Planned> {
    let Described { node, job, inputs } = describe(planner, settings)?;
    let outputs = job.outputs.clone();
    let machine = Machine::of(planner)?;
    let node = node.discovers_digests({
        let machine = machine.clone();
        let tools = observed::tools_of(&job);
        move |label| Ok(machine.recall(label, &tools))
    });
    let node = planner.graph().add(node, move |run| {
        let job = Job { inputs: inputs.stage(run)?, ..job.clone() };
        let ran = observed::execute(run, &job, &machine);
        ran.and_then(|workspace| run.keep_outputs(&job, &workspace)).map_err(failure::explain)
    });
    Ok(Planned::default().add_all(node, Some(outputs)))
}

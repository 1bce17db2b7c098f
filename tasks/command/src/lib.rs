//! `[task.NAME]`: any command as a cached node.
//!
//! The key covers the command, its variables, the paths and contents of its inputs, the paths of
//! its outputs, and the content of its program and tools. It also covers what the command was
//! observed to use outside its folder.

mod describe;
mod failure;
mod finder;
mod hub;
mod inputs;
mod listing;
mod outputs;
mod outside;
mod pattern;
mod products;
mod program;
mod shell;
mod task;
mod toolchain;
mod variables;

use anyhow::Result;
use mlkiln_observe::Machine;
use mlkiln_plan::{Kind, Planned, Planner, Settings};

use crate::describe::{Described, describe};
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
    let Described { node, mut job, inputs, outputs } = describe(planner, settings)?;
    let promised = outputs.promised();
    let machine = Machine::of(planner)?;
    let node = if settings.flag("cache") {
        mlkiln_observe::declare(node, &job, &machine)
    } else {
        // A farm has a cache of its own.
        job.local_only = true;
        node.uncached()
    };
    let node = planner.graph().add(node, move |run| {
        let staged = inputs.stage(run, outputs.folder.as_ref(), &machine.files)?;
        let mut job = job.clone();
        job.inputs.extend(staged);
        let ran = mlkiln_observe::execute(run, &job, &machine);
        ran.and_then(|workspace| outputs.keep(run, &job, &workspace, &machine))
            .map_err(failure::explain)
    });
    Ok(Planned::default().add_all(node, promised))
}

//! `[task.NAME]`: any command as a cached node.
//!
//! The key covers the command, its variables, the paths and contents of its inputs, the paths of
//! its outputs, and the content of its program and tools. It does not cover what the command reads
//! from the system's folders or by absolute path; `--sandbox` finds the latter.

mod inputs;
mod listing;
mod outputs;
mod pattern;
mod program;
mod shell;
mod task;
mod variables;

use anyhow::Result;
use mlkiln_cache::TreePath;
use mlkiln_exec::{Command, CommandFailed, Ending, Job};
use mlkiln_graph::{Estimate, Node};
use mlkiln_plan::{Kind, Planned, Planner, Settings};

use crate::inputs::{Finder, Written};
use crate::program::Programs;
use crate::task::{KEYS, Task};
use crate::variables::Variable;

/// The time assumed for a task that has never run. Nothing is known of its command, so this is a
/// guess at a short script.
const UNTRIED_SECONDS: f32 = 0.1;

/// A shell's exit status for a program that it cannot find.
const NOT_FOUND: Ending = Ending::Exited(127);

/// The kind `task`.
pub const KIND: Kind = Kind {
    name: "task",
    about: "Any command.",
    keys: KEYS,
    plan,
    commands: mlkiln_plan::commands::Commands::NONE,
};

fn plan(planner: &Planner, settings: &Settings) -> Result<Planned> {
    let task = Task::read(planner, settings)?;
    let mut finder = Finder::new(planner, settings);
    for &text in &task.inputs {
        finder.add(Written { key: "inputs", text })?;
    }
    let programs = Programs::find(planner, settings, &task, &mut finder)?;
    let inputs = finder.finish()?;

    let arguments = &task.arguments;
    let job = Job {
        commands: vec![Command::new(arguments[0]).args(arguments[1..].iter().copied())],
        env: task.variables.iter().filter_map(Variable::assignment).collect(),
        path: programs.folders,
        programs: programs.tools,
        outputs: task.outputs.clone(),
        // A remote executor would keep the secret in its store.
        local_only: task.variables.iter().any(Variable::may_be_secret),
        ..Job::default()
    };

    // The job's digest covers the command, outputs and variables. They are declared once more so
    // that an explanation can say which of them changed.
    let mut sorted_outputs: Vec<_> = task.outputs.iter().map(TreePath::as_str).collect();
    sorted_outputs.sort_unstable();
    let mut node = Node::without_logic(settings.name(), "task")
        .job(&job)
        .setting("run", shell_words::join(arguments))
        .setting("outputs", shell_words::join(sorted_outputs))
        .estimate(Estimate { seconds: UNTRIED_SECONDS, ..Estimate::default() });
    node = inputs.declare(job.programs.iter().fold(node, Node::tool));
    node = task.variables.iter().fold(node, |node, variable| variable.declare(node));

    let node = planner.graph().add(node, move |run| {
        let job = Job { inputs: inputs.stage(run)?, ..job.clone() };
        run.execute_and_keep(&job).map_err(|error| match error.downcast_ref() {
            Some(CommandFailed { ending: NOT_FOUND, .. }) => error.context(
                "a program was not found; name those outside the system's folders in `tools`",
            ),
            _ => error,
        })
    });
    Ok(Planned::default().add_all(node, Some(task.outputs)))
}

//! A task's job, and the node that is keyed on all that Build.toml says of it.

use anyhow::Result;
use mlkiln_exec::{Command, Job};
use mlkiln_graph::{Estimate, Node};
use mlkiln_plan::{OUT, Planner, Settings};

use crate::finder::{Finder, Written};
use crate::inputs::Inputs;
use crate::products::Products;
use crate::program::Programs;
use crate::task::Task;

/// The time assumed for a task that has never run. Nothing is known of its command, so this is a
/// guess at a short script.
const UNTRIED_SECONDS: f32 = 0.1;

/// A task, ready to join the graph.
pub(crate) struct Described {
    pub(crate) node: Node,
    /// The job, without its input files.
    pub(crate) job: Job<'static>,
    pub(crate) inputs: Inputs,
    pub(crate) outputs: Products,
}

/// Reads and checks a task's settings, and finds its inputs and programs.
pub(crate) fn describe(planner: &Planner, settings: &Settings) -> Result<Described> {
    let task = Task::read(planner, settings)?;
    let mut job = Job::default();
    task.outputs.assign(&mut job)?;
    let mut finder = Finder::new(planner, settings, &job.outputs);
    for &text in &task.inputs {
        finder.add(Written { key: "inputs", text })?;
    }
    let programs = Programs::find(planner, settings, &task, &mut finder)?;
    let inputs = finder.finish()?;

    let arguments = &task.arguments;
    let folder = &task.outputs.folder;
    if let Some(folder) = folder.as_ref().filter(|_| inputs.has_some_in_out()) {
        // The outputs of other targets lie beside the command, and `../out` reaches them too.
        let link = Command::new("/bin/ln").args(["-sT", "--", &format!("{folder}/{OUT}"), OUT]);
        job.commands.push(link);
    }
    let command = Command::new(arguments[0]).args(arguments[1..].iter().copied());
    job.commands.push(Command { folder: folder.clone(), ..command });
    task.variables.assign(&mut job);
    programs.assign(&mut job)?;
    let toolchain = job.tools.clone();
    inputs.in_place.prepare(&mut job);

    // The job's digest covers the command, outputs and variables. They are declared once more so
    // that an explanation can say which of them changed.
    let mut node = Node::without_logic(settings.name(), "task")
        .job(&job)
        .setting("run", &task.shown)
        .setting("outputs", task.outputs.shown())
        .estimate(Estimate { seconds: UNTRIED_SECONDS, ..Estimate::default() });
    node = inputs.declare(job.programs.iter().chain(&toolchain).fold(node, Node::tool));
    node = task.variables.declare(node);
    Ok(Described { node, job, inputs, outputs: task.outputs })
}

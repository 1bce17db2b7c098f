//! `[task.NAME]`: any command as a cached node.
//!
//! The key covers the command, its variables, the paths and contents of its inputs, the paths of
//! its outputs, and the content of its program and tools. It does not cover what the command reads
//! from the system's folders or by absolute path; `--sandbox` finds the latter.

mod inputs;
mod program;
mod variables;

use anyhow::{Context, Result};
use mlkiln_cache::TreePath;
use mlkiln_exec::{Command, CommandFailed, Ending, Job};
use mlkiln_graph::Node;
use mlkiln_plan::{Kind, Planned, Planner, Setting, Settings, Type};

use crate::inputs::Inputs;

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

const KEYS: &[Setting] = &[
    Setting::new(
        "run",
        Type::Either(&[Type::Text, Type::List(&Type::Text)]),
        "The command: a string for `sh -c`, or a program and its arguments as a list.",
    )
    .required(),
    Setting::new(
        "inputs",
        Type::List(&Type::Path),
        "Files, folders and globs that it reads; out/NAME/... depends on NAME.",
    ),
    Setting::new("outputs", Type::List(&Type::Text), "Files and folders that it writes."),
    Setting::new(
        "tools",
        Type::List(&Type::Text),
        "Programs on PATH that it uses besides its first word.",
    ),
    Setting::new(
        "env",
        Type::Either(&[
            Type::Map(&Type::Either(&[Type::Text, Type::Integer(0, i64::MAX as u64), Type::Flag])),
            Type::List(&Type::Text),
            Type::Text,
        ]),
        "Variables: a table of values, or a list of names to pass on from the caller.",
    ),
];

fn plan(planner: &Planner, settings: &Settings) -> Result<Planned> {
    let outputs = settings.texts("outputs").into_iter();
    let outputs = outputs.map(|path| inputs::inside_project(planner, settings, "outputs", path));
    let outputs = outputs.collect::<Result<Vec<_>, _>>()?;
    let mut inputs = Inputs::find(planner, settings)?;
    let (arguments, programs) = program::find(planner, settings, &mut inputs)?;
    let variables = variables::read(settings)?;

    let mut sorted: Vec<_> = outputs.iter().map(TreePath::as_str).collect();
    sorted.sort_unstable();
    let mut node = Node::without_logic(settings.name(), "task")
        .setting("run", shell_words::join(&arguments))
        .setting("outputs", shell_words::join(sorted));
    node = programs.iter().fold(node, Node::tool);
    node = variables.iter().fold(inputs.declare(node), |node, variable| variable.declare(node));

    let promised = outputs.clone();
    let node = planner.graph().add(node, move |run| {
        let (program, rest) = arguments.split_first().context("the command is empty")?;
        let job = Job {
            commands: vec![Command::new(program).args(rest)],
            env: variables.iter().filter_map(variables::Variable::assignment).collect(),
            programs: programs.clone(),
            inputs: inputs.stage(run)?,
            outputs: outputs.clone(),
            // A farm would keep the secret in its store.
            local_only: variables.iter().any(variables::Variable::may_be_secret),
            ..Job::default()
        };
        run.execute_and_keep(&job).map_err(|error| match error.downcast_ref() {
            Some(CommandFailed { ending: NOT_FOUND, .. }) => error.context(
                "a program was not found; name those outside the system's folders in `tools`",
            ),
            _ => error,
        })
    });
    Ok(Planned::default().add_all(node, Some(promised)))
}

//! The settings of a `[task]`.

use mlkiln_cache::TreePath;
use mlkiln_plan::{Planner, Problem, Setting, Settings, Type};

use crate::inputs::{Written, inside_project};
use crate::shell::first_word;
use crate::variables::{self, Variable};

pub(crate) const KEYS: &[Setting] = &[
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

/// What a task's table says.
pub(crate) struct Task<'a> {
    /// What is run: a program and its arguments. It is not empty.
    pub(crate) arguments: Vec<&'a str>,
    /// The first program that the command names, if that can be told without running it.
    pub(crate) program: Option<String>,
    pub(crate) inputs: Vec<&'a str>,
    pub(crate) outputs: Vec<TreePath>,
    pub(crate) tools: Vec<&'a str>,
    pub(crate) variables: Vec<Variable>,
}

impl<'a> Task<'a> {
    pub(crate) fn read(planner: &Planner, settings: &'a Settings) -> Result<Self, Problem> {
        let words = settings.texts("run");
        if words.first().is_none_or(|word| word.trim().is_empty()) {
            return Err(settings.problem("run", "`run` is empty"));
        }
        let (program, arguments) = match settings.text("run") {
            Some(script) => (first_word(script), vec!["/bin/sh", "-c", script]),
            None => (Some(words[0].to_owned()), words),
        };
        let output = |text| inside_project(planner, settings, Written { key: "outputs", text });
        Ok(Self {
            arguments,
            program,
            inputs: settings.texts("inputs"),
            outputs: settings.texts("outputs").into_iter().map(output).collect::<Result<_, _>>()?,
            tools: settings.texts("tools"),
            variables: variables::read(settings)?,
        })
    }
}

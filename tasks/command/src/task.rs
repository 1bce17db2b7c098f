//! The settings of a `[task]`.

use mlkiln_plan::{Fallback, Planner, Problem, Setting, Settings, Type, program_from_root};

use crate::products::Products;
use crate::shell::{arguments_for, first_word};
use crate::variables::Variables;

pub(crate) const KEYS: &[Setting] = &[
    Setting::new(
        "run",
        Type::Either(&[Type::Text, Type::List(&Type::Text)]),
        "The command: a shell script, which stops at its first failure, or a program and its arguments as a list.",
    )
    .required(),
    Setting::new(
        "inputs",
        Type::List(&Type::Path),
        "Files, folders and globs that it reads; out/NAME/... depends on NAME, and hf:ORG/NAME/FILE is on the hub.",
    )
    .with_variables_from("env"),
    Setting::new("outputs", Type::List(&Type::Text), "Files, folders and globs that it writes.")
        .with_variables_from("env"),
    Setting::new(
        "tools",
        Type::List(&Type::Program),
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
    Setting::new(
        "secrets",
        Type::List(&Type::Text),
        "Variables to pass on from the caller whose values are masked in logs and in no key.",
    ),
    Setting::new("cache", Type::Flag, "With false, it runs in every build that reaches it.")
        .or(Fallback::True),
];

/// What a task's table says.
pub(crate) struct Task<'a> {
    /// What is run: a program and its arguments. It is not empty.
    pub(crate) arguments: Vec<&'a str>,
    /// The command as `explain` shows it.
    pub(crate) shown: String,
    /// The first program that the command names, if that can be told without running it.
    /// A path is given as seen from the project's root.
    pub(crate) program: Option<String>,
    pub(crate) inputs: Vec<&'a str>,
    pub(crate) outputs: Products,
    pub(crate) tools: Vec<&'a str>,
    pub(crate) variables: Variables,
}

impl<'a> Task<'a> {
    pub(crate) fn read(planner: &Planner, settings: &'a Settings) -> Result<Self, Problem> {
        let words = settings.texts("run");
        if words.first().is_none_or(|word| word.trim().is_empty()) {
            return Err(settings.problem("run", "`run` is empty"));
        }
        let shown = settings.text("run").map_or_else(|| shell_words::join(&words), str::to_owned);
        let variables = Variables::read(settings)?;
        let (program, arguments) = match settings.text("run") {
            Some(script) => (first_word(script), arguments_for(script)),
            // `env` looks the program up from the task's folder, where a relative folder starts.
            None if !words[0].contains(['/', '=']) && variables.has_relative_search_path() => {
                (Some(words[0].to_owned()), [&["/usr/bin/env", "--"], &words[..]].concat())
            }
            None => (Some(words[0].to_owned()), words),
        };
        let program = match settings.folder() {
            "" => program,
            folder => program.map(|word| program_from_root(folder, &word).into_owned()),
        };
        Ok(Self {
            arguments,
            shown,
            program,
            inputs: settings.texts("inputs"),
            outputs: Products::read(planner, settings)?,
            tools: settings.texts("tools"),
            variables,
        })
    }
}

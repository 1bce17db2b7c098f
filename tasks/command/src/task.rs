//! The settings of a `[task]`.

use mlkiln_cache::TreePath;
use mlkiln_plan::{Planner, Problem, Setting, Settings, Type};

use crate::finder::{Written, inside_project};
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
    Setting::new(
        "secrets",
        Type::List(&Type::Text),
        "Variables to pass on from the caller whose values are masked in logs and in no key.",
    ),
];

/// What a task's table says.
pub(crate) struct Task<'a> {
    /// What is run: a program and its arguments. It is not empty.
    pub(crate) arguments: Vec<&'a str>,
    /// The command as `explain` shows it.
    pub(crate) shown: String,
    /// The first program that the command names, if that can be told without running it.
    pub(crate) program: Option<String>,
    pub(crate) inputs: Vec<&'a str>,
    pub(crate) outputs: Vec<TreePath>,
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
        let output = |text| output(planner, settings, text);
        Ok(Self {
            arguments,
            shown,
            program,
            inputs: settings.texts("inputs"),
            outputs: settings.texts("outputs").into_iter().map(output).collect::<Result<_, _>>()?,
            tools: settings.texts("tools"),
            variables,
        })
    }
}

/// The file or folder that an item of `outputs` names. `dist/**` and `dist/*` are the folder `dist`.
fn output(planner: &Planner, settings: &Settings, text: &str) -> Result<TreePath, Problem> {
    let mut path = inside_project(planner, settings, Written { key: "outputs", text })?;
    while let Some((folder, "*" | "**")) = path.as_str().rsplit_once('/')
        && let Ok(folder) = TreePath::new(folder)
    {
        path = folder;
    }
    if path.as_str().contains('*') {
        let message = format!("`outputs` takes files and whole folders, and `{text}` is a pattern");
        let problem = settings.item_problem("outputs", text, message);
        return Err(problem.help("name each file, or write them to a folder and name that"));
    }
    Ok(path)
}

//! A task's environment.

use mlkiln_cache::Digest;
use mlkiln_exec::Text;
use mlkiln_graph::Node;
use mlkiln_plan::{Problem, Settings};

pub(crate) struct Variable {
    name: String,
    value: Option<String>,
    /// It comes from the caller, so it may be a secret: only its digest is written anywhere.
    passed: bool,
}

/// The variables of `env`, by name.
pub(crate) fn read(settings: &Settings) -> Result<Vec<Variable>, Problem> {
    let written =
        |name: &str, value| Variable { name: name.to_owned(), value: Some(value), passed: false };
    let table = settings.text_pairs("env").into_iter();
    let mut variables: Vec<_> = table.map(|(name, value)| written(name, value)).collect();
    for item in settings.texts("env") {
        variables.push(match (item.split_once('='), std::env::var(item)) {
            (Some((name, value)), _) => written(name, value.to_owned()),
            (None, Err(std::env::VarError::NotUnicode(_))) => {
                return Err(settings.item_problem(
                    "env",
                    item,
                    format_args!("the value of {item} is not UTF-8"),
                ));
            }
            (None, value) => Variable { name: item.to_owned(), value: value.ok(), passed: true },
        });
    }
    variables.sort_by(|a, b| a.name.cmp(&b.name));
    if let Some(bad) = variables.iter().find(|v| v.name.is_empty() || v.name.contains(['=', '\0']))
    {
        return Err(
            settings.problem("env", format_args!("{:?} cannot be a variable's name", bad.name))
        );
    }
    match variables.windows(2).find(|pair| pair[0].name == pair[1].name) {
        Some(pair) => {
            Err(settings.problem("env", format_args!("`env` names {} twice", pair[0].name)))
        }
        None => Ok(variables),
    }
}

impl Variable {
    pub(crate) fn declare(&self, node: Node) -> Node {
        let label = format!("variable {}", self.name);
        match &self.value {
            None => node.absent(label),
            Some(value) if self.passed => {
                node.digest(label, Digest::of_value("variable", &(&self.name, value)))
            }
            Some(value) => node.setting(label, value),
        }
    }

    pub(crate) fn may_be_secret(&self) -> bool {
        self.passed && self.value.is_some()
    }

    pub(crate) fn assignment(&self) -> Option<(String, Text)> {
        Some((self.name.clone(), self.value.as_ref()?.into()))
    }
}

//! `mlkiln init`.

use std::io::{ErrorKind, Write};

use anyhow::{Result, bail};
use clap::ArgMatches;
use clap::parser::ValueSource;
use mlkiln_plan::commands::{Commands, Host, ModelCommand};
use mlkiln_plan::{FILE_NAME, Problem};

use crate::cli::Global;
use crate::execution::Execution;
use crate::grammar::GRAMMAR;
use crate::host::Invocation;
use crate::model_file::{self, has_flag};
use crate::parts::{ModelFlags, Slot};

pub type Arguments = ModelFlags<Init>;

pub struct Init;

impl Slot for Init {
    type Part = ModelCommand;

    fn part(commands: &Commands) -> Option<&ModelCommand> {
        commands.init.as_ref()
    }
}

pub fn run(global: &Global, arguments: &Arguments) -> Result<()> {
    let host = Invocation::new(global, Execution::default());
    let given = arguments.given();
    let Some((model, commands)) = model_file::named_in(given, &["words", "model"]) else {
        return arguments.run(&host);
    };
    let text = (commands.init)(&host, model, &keys_in(given))?;
    if has_flag(given, "print") || has_flag(given, "dry_run") {
        host.answer(&text.trim_end());
        return Ok(());
    }
    let path = host.folder()?.join(FILE_NAME);
    match fs_err::File::create_new(&path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            let problem = Problem::new(format_args!("{} exists already", path.display()));
            bail!(problem.help("to add this model to it, append what --print prints"))
        }
        file => file?.write_all(text.as_bytes())?,
    }
    mlkiln_exec::status("Created", format_args!("{FILE_NAME}; run `mlkiln build`"));
    Ok(())
}

/// A line of TOML for each flag that was given and that is a key of some kind, but for `model`.
fn keys_in(given: &ArgMatches) -> String {
    let is_key = |id: &str| GRAMMAR.kinds.iter().flat_map(|kind| kind.keys).any(|it| it.name == id);
    let ids = given.ids().map(|id| id.as_str()).filter(|id| *id != "model" && is_key(id));
    let line = |id: &str| {
        let value = given.get_raw(id)?.next_back()?.to_string_lossy();
        let is_bare = value.parse::<u64>().is_ok() || value.parse::<bool>().is_ok();
        let value = if is_bare { value.into() } else { serde_json::json!(value).to_string() };
        Some(format!("{id} = {value}\n"))
    };
    ids.filter(|id| given.value_source(id) == Some(ValueSource::CommandLine))
        .filter_map(line)
        .collect()
}

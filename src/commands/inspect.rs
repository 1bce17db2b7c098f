//! `mlkiln inspect`.

use anyhow::Result;
use mlkiln_plan::commands::{Commands, ModelCommand};

use crate::cli::Global;
use crate::execution::Execution;
use crate::host::Invocation;
use crate::model_file;
use crate::parts::{ModelFlags, Slot};

pub type Arguments = ModelFlags<Inspect>;

pub struct Inspect;

impl Slot for Inspect {
    type Part = ModelCommand;

    fn part(commands: &Commands) -> Option<&ModelCommand> {
        commands.inspect.as_ref()
    }
}

pub fn run(global: &Global, arguments: &Arguments) -> Result<()> {
    let host = Invocation::new(global, Execution::default());
    match model_file::named_in(arguments.given(), &["model"]) {
        Some((model, commands)) => {
            (commands.inspect)(&host, model, model_file::has_flag(arguments.given(), "json"))
        }
        None => arguments.run(&host),
    }
}

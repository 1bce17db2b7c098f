//! `mlkiln init`.

use anyhow::Result;
use mlkiln_plan::commands::{Commands, ModelCommand};

use crate::cli::Global;
use crate::execution::Execution;
use crate::host::Invocation;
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
    arguments.run(&Invocation::new(global, Execution::default()))
}

//! `mlkiln init`.

use anyhow::Result;
use mlkiln_plan::commands::{Commands, Part};

use crate::cli::Global;
use crate::execution::Execution;
use crate::host::Invocation;
use crate::parts::{ModelFlags, Slot};

pub type Arguments = ModelFlags<Init>;

pub struct Init;

impl Slot for Init {
    fn part(commands: &Commands) -> Option<Part> {
        commands.init
    }
}

pub fn run(global: &Global, arguments: &Arguments) -> Result<()> {
    arguments.run(&Invocation::new(global, Execution::default()))
}

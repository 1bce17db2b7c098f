//! `mlkiln inspect`.

use anyhow::Result;
use mlkiln_plan::commands::{Commands, Part};

use crate::cli::Global;
use crate::execution::Execution;
use crate::host::Invocation;
use crate::parts::{ModelFlags, Slot};

pub type Arguments = ModelFlags<Inspect>;

pub struct Inspect;

impl Slot for Inspect {
    fn part(commands: &Commands) -> Option<Part> {
        commands.inspect
    }
}

pub fn run(global: &Global, arguments: &Arguments) -> Result<()> {
    arguments.run(&Invocation::new(global, Execution::default()))
}

//! `mlkiln convert`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use mlkiln_plan::commands::{Commands, ModelCommand};

use crate::cli::Global;
use crate::execution::Execution;
use crate::host::Invocation;
use crate::parts::{ModelFlags, Slot};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    flags: ModelFlags<Convert>,
    #[command(flatten, next_help_heading = "Not in llm_convert.py")]
    execution: Execution,
    /// Write what was done to FILE as JSON, also if the conversion fails
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
}

struct Convert;

impl Slot for Convert {
    type Part = ModelCommand;

    fn part(commands: &Commands) -> Option<&ModelCommand> {
        commands.convert.as_ref()
    }
}

pub fn run(global: &Global, arguments: &Arguments) -> Result<()> {
    let invocation = Invocation::new(global, arguments.execution.clone());
    let result = arguments.flags.run(&invocation);
    let built = invocation.built.take();
    super::build::report(arguments.report.as_deref(), result, invocation.began, &built)
}

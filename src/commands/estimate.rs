//! `mlkiln estimate`.

use anyhow::Result;
use clap::Args;
use mlkiln_plan::commands::{Commands, MeasureCommand, Project};

use crate::cli::Global;
use crate::comparison::{Comparison, text};
use crate::execution::Execution;
use crate::host::Invocation;
use crate::measuring::{ensure_all_measured, select};
use crate::parts::{Slot, TargetFlags};

#[derive(Args)]
pub struct Arguments {
    /// Targets, or patterns such as 'smollm2.*' [default: all that can be estimated]
    #[arg(value_name = "TARGET")]
    targets: Vec<String>,
    /// Print the figures as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    flags: TargetFlags<Estimate>,
    #[command(flatten)]
    execution: Execution,
}

pub struct Estimate;

impl Slot for Estimate {
    type Part = MeasureCommand;

    fn part(commands: &Commands) -> Option<&MeasureCommand> {
        commands.estimate.as_ref()
    }
}

pub fn run(global: &Global, arguments: &Arguments) -> Result<()> {
    let invocation = Invocation::new(global, arguments.execution.clone());
    let mut project = invocation.open_project()?;
    let selected = select::<Estimate>(project.planner().file(), &arguments.targets, "estimate")?;
    let measured = arguments.flags.run(&invocation, &mut project, &selected)?.concat();
    let comparison = Comparison::new(project.planner().file(), measured);
    text::print(&comparison, arguments.json, false)?;
    ensure_all_measured(&comparison, &selected)
}

//! `mlkiln run`.

use anyhow::{Result, bail};
use clap::Args;
use mlkiln_plan::Problem;
use mlkiln_plan::commands::{Commands, Project, Selected, TargetCommand};

use crate::cli::Global;
use crate::execution::Execution;
use crate::host::Invocation;
use crate::parts::{Slot, TargetFlags};

#[derive(Args)]
pub struct Arguments {
    #[arg(help = format!("A {} target", Flags::kinds(".NAME")))]
    target: String,
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    execution: Execution,
}

type Flags = TargetFlags<Run>;

struct Run;

impl Slot for Run {
    type Part = TargetCommand;

    fn part(commands: &Commands) -> Option<&TargetCommand> {
        commands.run.as_ref()
    }
}

pub fn run(global: &Global, arguments: &Arguments) -> Result<()> {
    let invocation = Invocation::new(global, arguments.execution.clone());
    let mut project = invocation.open_project()?;
    let name = &arguments.target;
    let file = project.planner().file();
    let [target] = file.select(&[name])?[..] else {
        let problem = Problem::new(format_args!("`{name}` names several targets"));
        bail!(problem.help("`mlkiln list` shows them; name one"));
    };
    let kind = file.targets()[target].kind;
    if !Flags::serves(kind) {
        let problem = Problem::new(format_args!("`{name}` is a `{}` target", kind.name));
        bail!(problem.help(format_args!("only {} targets can be run", Flags::kinds(".NAME"))));
    }
    arguments.flags.run(&invocation, &mut project, &[Selected { target, pieces: None }])?;
    Ok(())
}

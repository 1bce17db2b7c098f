//! `mlkiln verify`.

use anyhow::{Result, bail};
use clap::Args;
use mlkiln_plan::commands::{Commands, Project, Selected, TargetCommand};
use mlkiln_plan::{BuildFile, Problem};

use crate::cli::Global;
use crate::execution::Execution;
use crate::host::Invocation;
use crate::parts::{Slot, TargetFlags};

#[derive(Args)]
pub struct Arguments {
    /// Targets, or pieces such as smollm2/block_3 and 'smollm2/block_cache_*'. Of a whole target,
    /// the first and the last piece of each kind are checked
    #[arg(value_name = "TARGET", required = true)]
    words: Vec<String>,
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    execution: Execution,
}

type Flags = TargetFlags<Verify>;

struct Verify;

impl Slot for Verify {
    type Part = TargetCommand;

    fn part(commands: &Commands) -> Option<&TargetCommand> {
        commands.verify.as_ref()
    }
}

pub fn run(global: &Global, arguments: &Arguments) -> Result<()> {
    let invocation = Invocation::new(global, arguments.execution.clone());
    let mut project = invocation.open_project()?;
    let mut selected = Vec::new();
    for word in &arguments.words {
        selected.extend(select(project.planner().file(), word)?);
    }
    arguments.flags.run(&invocation, &mut project, &selected)?;
    Ok(())
}

/// The targets that `TARGETS` or `TARGETS/PIECES` names and that can be verified: at least one.
fn select(file: &BuildFile, word: &str) -> Result<Vec<Selected>> {
    let word = word.trim_end_matches('/');
    let (name, pieces) = word.split_once('/').map_or((word, None), |(name, p)| (name, Some(p)));
    let mut targets = file.select(&[name])?;
    targets.retain(|&target| Flags::serves(file.targets()[target].kind));
    if targets.is_empty() {
        let problem = Problem::new(format_args!("`{name}` is no {} target", Flags::kinds("")));
        bail!(problem.help(
            "[cnn] and [c] targets are checked as they are built; `mlkiln eval` measures them"
        ));
    }
    let selected = |target| Selected { target, pieces: pieces.map(String::from) };
    Ok(targets.into_iter().map(selected).collect())
}

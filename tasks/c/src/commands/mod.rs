//! This kind's part of the commands.

mod eval;
mod run;

use mlkiln_plan::commands::Commands;

pub(crate) const COMMANDS: Commands =
    Commands { run: Some(run::COMMAND), eval: Some(eval::COMMAND), ..Commands::NONE };

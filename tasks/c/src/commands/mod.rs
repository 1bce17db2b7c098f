//! This kind's part of the commands.

use mlkiln_plan::commands::Commands;

pub(crate) const COMMANDS: Commands = Commands::NONE;

//! This kind's part of the commands.

mod convert;
mod estimate;
mod eval;
mod flags;
mod init;
mod inspect;
mod run;
mod runnable;
mod verify;

use mlkiln_plan::commands::Commands;

pub(crate) const COMMANDS: Commands = Commands {
    verify: Some(verify::COMMAND),
    run: Some(run::COMMAND),
    eval: Some(eval::COMMAND),
    estimate: Some(estimate::COMMAND),
    inspect: Some(inspect::COMMAND),
    init: Some(init::COMMAND),
    convert: Some(convert::COMMAND),
    ..Commands::NONE
};

//! This kind's part of the commands.

mod convert;
mod flags;
mod init;
mod inspect;
mod verify;

use mlkiln_plan::commands::Commands;

pub(crate) const COMMANDS: Commands = Commands {
    verify: Some(verify::COMMAND),
    inspect: Some(inspect::COMMAND),
    init: Some(init::COMMAND),
    convert: Some(convert::COMMAND),
    ..Commands::NONE
};

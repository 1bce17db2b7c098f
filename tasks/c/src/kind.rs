//! The kind as the command line knows it.

use mlkiln_plan::Kind;

use crate::keys::KEYS;
use crate::plan::plan;

/// The kind `c`.
pub const KIND: Kind = Kind {
    name: "c",
    about: "A model as dependency-free C.",
    keys: KEYS,
    plan,
    commands: crate::commands::COMMANDS,
};

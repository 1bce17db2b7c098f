//! The arguments that all commands share.

use std::path::PathBuf;

use clap::{ArgAction, Args, ColorChoice};

use crate::remote::RemoteFlags;

/// Options that may stand before or after any command.
#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// Look for Build.toml in DIR and above it, instead of here
    #[arg(short = 'C', long, global = true, value_name = "DIR")]
    pub directory: Option<PathBuf>,
    /// Override a setting of Build.toml: KEY=VALUE, or TARGET.KEY=VALUE
    #[arg(long = "set", global = true, value_name = "KEY=VALUE")]
    pub overrides: Vec<String>,
    /// Fail if Build.lock would have to change
    #[arg(long, global = true)]
    pub locked: bool,
    /// Print only warnings and errors
    #[arg(short, long, global = true, conflicts_with = "verbose")]
    pub quiet: bool,
    /// Also print cached nodes, why each node runs, and what its commands print
    #[arg(short, long, global = true, action = ArgAction::Count)]
    pub verbose: u8,
    /// When to use colour; NO_COLOR turns `auto` off
    #[arg(long, global = true, value_name = "WHEN", default_value = "auto")]
    pub color: ColorChoice,
    #[command(flatten)]
    pub remote: RemoteFlags,
}

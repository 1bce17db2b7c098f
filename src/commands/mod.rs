//! The commands, one file each.

pub mod build;

use anyhow::Result;
use clap::Subcommand;

use crate::cli::Global;

#[derive(Subcommand)]
pub enum Command {
    /// Build all targets, or those named
    Build(build::Arguments),
}

impl Command {
    pub fn run(&self, global: &Global) -> Result<()> {
        match self {
            Self::Build(arguments) => build::run(global, arguments),
        }
    }
}

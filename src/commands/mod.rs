//! The commands, one file each.

pub mod build;
mod toolchain;
mod update;

use anyhow::Result;
use clap::Subcommand;

use crate::cli::Global;

#[derive(Subcommand)]
pub enum Command {
    /// Build all targets, or those named
    Build(build::Arguments),
    /// Pin the newest revisions of models, and this version's default tools, in Build.lock
    Update(update::Arguments),
    /// Install or list the outside tools that builds use
    #[command(subcommand)]
    Toolchain(toolchain::Arguments),
}

impl Command {
    pub fn run(&self, global: &Global) -> Result<()> {
        match self {
            Self::Build(arguments) => build::run(global, arguments),
            Self::Update(arguments) => update::run(global, arguments),
            Self::Toolchain(arguments) => toolchain::run(global, arguments),
        }
    }
}

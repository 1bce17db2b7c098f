//! The command line of mlkiln: arguments in; progress, reports and an exit status out.

mod cli;
mod commands;
mod console;
mod execution;
mod exit;
mod fold;
mod grammar;
mod host;
mod job_page;
mod parts;
mod progress;
mod project;
mod remote;
mod report;
mod summary;
mod survey;
mod target_table;
mod timings;

use std::process::ExitCode;

use clap::Parser;
use mlkiln_driver::{budget, request, resources};

/// glibc's allocator takes a third of the time of a large no-op build.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let cli = cli::Cli::parse();
    console::install(&cli.global);
    let handled = mlkiln_exec::handle_interrupts().map_err(anyhow::Error::from);
    exit::status_of(handled.and_then(|()| cli.command.run(&cli.global)))
}

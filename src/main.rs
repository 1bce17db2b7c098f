//! The command line of mlkiln: arguments in; progress, reports and an exit status out.

mod base_text;
mod cli;
mod columns;
mod commands;
mod comparison;
mod console;
mod events;
mod execution;
mod exit;
mod fold;
mod grammar;
mod host;
mod html;
mod job_page;
mod live;
mod markdown;
mod measuring;
mod model_file;
mod parts;
mod progress;
mod project;
mod remote;
mod report;
mod screen;
mod summary;
mod survey;
mod target_table;
mod timings;
mod watch;

use std::process::ExitCode;

use anyhow::Context;
use clap::Parser;

/// glibc's allocator takes a third of the time of a large no-op build.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let cli = match commands::Cli::try_parse() {
        Ok(cli) => cli,
        Err(mistake) if mistake.use_stderr() => mistake.exit(),
        // Help and the version are answers, which must not be lost in silence.
        Err(help) => {
            console::answer(help.render().ansi().to_string().trim_end());
            return exit::status_of(Ok(()));
        }
    };
    console::install(&cli.global, live::printed);
    exit::status_of(run(&cli))
}

fn run(cli: &commands::Cli) -> anyhow::Result<()> {
    mlkiln_exec::handle_interrupts()
        .context("cannot listen for Ctrl-C; check the limits on processes and open files")?;
    mlkiln_driver::threads::start_pool()?;
    cli.command.run(&cli.global)
}

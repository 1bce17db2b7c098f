//! The commands, one file each.

pub mod build;
mod bundle;
mod cache;
mod cache_stats;
mod check;
mod clean;
mod convert;
mod diff;
mod doctor;
mod estimate;
mod eval;
mod explain;
mod graph;
mod init;
mod inspect;
mod list;
mod log;
mod plan;
mod reference;
mod run;
mod status;
mod toolchain;
mod update;
mod verify;
mod which;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use crate::cli::Global;

/// A build system for compiled ML models
///
/// mlkiln reads a Build.toml, keys every step by the content of its inputs, and runs only what no
/// cache holds. A build that failed or was killed resumes by being run again.
#[derive(Parser)]
#[command(name = "mlkiln", version, after_help = AFTER_HELP)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub global: Global,
}

const AFTER_HELP: &str =
    "Exit status: 0 done; 1 a node failed; 2 a wrong command line or Build.toml; 130 interrupted.";

#[derive(Subcommand)]
pub enum Command {
    /// Build all targets, or those named
    Build(build::Arguments),
    /// Write a commented Build.toml for a model, or for a command line of llm_convert.py
    Init(init::Arguments),
    /// Convert a language model, with the command line and the output folder of llm_convert.py
    Convert(convert::Arguments),
    /// Show a checkpoint's family, quantisation and pieces, an ONNX file's inputs, or a bmodel's nets
    Inspect(inspect::Arguments),
    /// Show what a build would run, why, and how long it should take
    Plan(plan::Arguments),
    /// Show which targets in out/ are current, stale or missing
    Status(status::Arguments),
    /// Show the exact cause for which nodes would run, or last ran
    Explain(explain::Arguments),
    /// List the targets
    List(list::Arguments),
    /// Print the graph of nodes as DOT, Mermaid or JSON
    Graph(graph::Arguments),
    /// Print what a node's commands printed when it last ran
    Log(log::Arguments),
    /// Show how two builds differ
    Diff(diff::Arguments),
    /// Hold a delivered folder against its manifest; needs no project
    Check(check::Arguments),
    /// Name the target, settings and revision that made a file, by its content
    Which(which::Arguments),
    /// Remove outputs from out/; the cache stays
    Clean(clean::Arguments),
    /// Look at the cache, check it, shrink it or move it
    #[command(subcommand)]
    Cache(cache::Arguments),
    /// Check the host, toolchains, disk and remotes
    Doctor(doctor::Arguments),
    /// Measure built models against their sources, and compare variants
    Eval(eval::Arguments),
    /// Estimate the size, device memory and speed of models, with no device
    Estimate(estimate::Arguments),
    /// Run a built model on a prompt or on input files, with no device
    Run(run::Arguments),
    /// Check pieces of a language model on the chip's emulator and against the real compiler
    Verify(verify::Arguments),
    /// Pin the newest revisions of models, and this version's default tools, in Build.lock
    Update(update::Arguments),
    /// Install or list the outside tools that builds use
    #[command(subcommand)]
    Toolchain(toolchain::Arguments),
    /// Print a completion script for a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Print the manual page
    Man {
        /// Write it, and a page per command, into DIR instead
        #[arg(long, value_name = "DIR")]
        out_dir: Option<std::path::PathBuf>,
    },
    /// Print the JSON Schema of Build.toml
    Schema,
}

impl Command {
    pub fn run(&self, global: &Global) -> Result<()> {
        if matches!(
            self,
            Self::Plan(_) | Self::Status(_) | Self::Explain(_) | Self::List(_) | Self::Graph(_)
        ) {
            mlkiln_plan::only_look();
        }
        match self {
            Self::Build(arguments) => build::run(global, arguments),
            Self::Init(arguments) => init::run(global, arguments),
            Self::Convert(arguments) => convert::run(global, arguments),
            Self::Inspect(arguments) => inspect::run(global, arguments),
            Self::Plan(arguments) => plan::run(global, arguments),
            Self::Status(arguments) => status::run(global, arguments),
            Self::Which(arguments) => which::run(global, arguments),
            Self::Explain(arguments) => explain::run(global, arguments),
            Self::List(arguments) => list::run(global, arguments),
            Self::Graph(arguments) => graph::run(global, arguments),
            Self::Log(arguments) => log::run(global, arguments),
            Self::Diff(arguments) => diff::run(global, arguments),
            Self::Check(arguments) => check::run(arguments),
            Self::Clean(arguments) => clean::run(global, arguments),
            Self::Cache(arguments) => cache::run(global, arguments),
            Self::Doctor(arguments) => doctor::run(global, arguments),
            Self::Completions { shell } => reference::completions(Cli::command(), *shell),
            Self::Man { out_dir } => reference::man(Cli::command(), out_dir.as_deref()),
            Self::Schema => reference::schema(),
            Self::Eval(arguments) => eval::run(global, arguments),
            Self::Estimate(arguments) => estimate::run(global, arguments),
            Self::Run(arguments) => run::run(global, arguments),
            Self::Verify(arguments) => verify::run(global, arguments),
            Self::Update(arguments) => update::run(global, arguments),
            Self::Toolchain(arguments) => toolchain::run(global, arguments),
        }
    }
}

//! Runs a folder of StableHLO test programs through generated and compiled C.
//!
//! `cargo run -p mlkiln-c --example conformance -- FOLDER`

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use fs_err as fs;
use mlkiln_c::{Options, Profile, Trial};

/// Runs each program's own checks, with all warnings as errors
#[derive(Parser)]
struct Arguments {
    /// A folder of .mlir files, such as stablehlo/testdata of openxla/stablehlo
    folder: PathBuf,
    /// Only files whose names hold one of these
    filters: Vec<String>,
    #[arg(long, default_value = "host", value_parser = Profile::NAMES.to_vec())]
    profile: String,
    /// Only every Nth file
    #[arg(long, value_name = "N", default_value = "1")]
    every: std::num::NonZeroUsize,
    /// Compile with the profile's optimisation rather than none
    #[arg(long)]
    optimise: bool,
    /// Compile with the address and undefined-behaviour sanitizers
    #[arg(long)]
    sanitize: bool,
    /// Fold constants, which tests the folding instead of the C
    #[arg(long)]
    fold: bool,
    /// How many programs to try at once
    #[arg(short, long, default_value = "2")]
    jobs: usize,
    /// The share that must pass, in percent
    #[arg(long, default_value = "99")]
    require: f64,
}

fn attempt(arguments: &Arguments, file: &Path) -> Result<()> {
    let profile = Profile::named(&arguments.profile).context("unknown profile")?;
    let options = Options { fold: Some(arguments.fold), ..Options::new("model", profile) };
    let mut flags = vec!["-Wall", "-Wextra", "-Werror", "-pipe"];
    if profile != Profile::Coral {
        flags.push("-pedantic");
        flags.extend((!arguments.optimise).then_some("-O0"));
    }
    if arguments.sanitize {
        flags.extend([
            "-fsanitize=address,undefined,float-cast-overflow",
            "-fno-sanitize-recover=all",
        ]);
    }
    let folder = tempfile::tempdir()?;
    let trial = Trial::compile(fs::read(file)?, &options, &flags, folder.path())?;
    ensure!(!trial.interface.checks.is_empty(), "it has no checks");
    trial.run(&[]).map(drop)
}

fn main() -> Result<ExitCode> {
    let arguments = Arguments::parse();
    let entries =
        fs::read_dir(&arguments.folder)?.map(|entry| Ok(entry?.file_name().display().to_string()));
    let mut names = entries.collect::<Result<Vec<_>>>()?;
    let wanted = |name: &str| {
        arguments.filters.is_empty() || arguments.filters.iter().any(|f| name.contains(f))
    };
    names.retain(|name| name.ends_with(".mlir") && wanted(name));
    names.sort();
    let queue = names.iter().step_by(arguments.every.get());
    let total = queue.len();
    let queue = Mutex::new(queue);
    let failed = Mutex::new(0);
    ensure!(total > 0, "no .mlir file in {} is chosen", arguments.folder.display());
    let next = || queue.lock().ok()?.next();
    let work = || {
        for name in std::iter::from_fn(next) {
            if let Err(error) = attempt(&arguments, &arguments.folder.join(name)) {
                let reason = format!("{error:#}");
                println!(
                    "FAILED {name}: {}",
                    reason.lines().take(6).collect::<Vec<_>>().join("\n    ")
                );
                *failed.lock().expect("no panic holds the lock") += 1;
            }
        }
    };
    std::thread::scope(|scope| (0..arguments.jobs.max(1)).for_each(|_| drop(scope.spawn(work))));
    let passed = total - failed.into_inner()?;
    let share = 100.0 * passed as f64 / total as f64;
    println!("{passed} of {total} programs pass ({share:.2}%)");
    Ok(if share >= arguments.require { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

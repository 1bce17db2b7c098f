//! How an error is shown, and which exit status it means.

use std::io;
use std::process::ExitCode;

use mlkiln_exec::{Interrupted, check_interrupt};
use mlkiln_plan::{Problem, Problems};

use crate::console;

/// A failure that has been shown already, with its exit status.
#[derive(Debug)]
pub struct Shown(pub u8);

impl std::fmt::Display for Shown {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("see the errors above")
    }
}

impl std::error::Error for Shown {}

/// The exit status when work failed.
pub const FAILED: u8 = 1;
/// The exit status for a mistake on the command line or in Build.toml.
pub const WRONG_INPUT: u8 = 2;

/// Shows the error of a command, if any, and gives the process's exit status.
pub fn status_of(mut result: anyhow::Result<()>) -> ExitCode {
    if let Some(error) = console::answer_error() {
        console::error(format_args!("cannot write the answer to standard output: {error}"));
        result = result.and(Err(Shown(FAILED).into()));
    }
    let Err(error) = result else { return ExitCode::SUCCESS };
    if check_interrupt().is_err() {
        console::error("interrupted; what had finished is kept, so run the same command to resume");
        return Interrupted::EXIT_STATUS.into();
    }
    show(&error).into()
}

/// Shows `error`, and gives the exit status that it calls for.
pub fn show(error: &anyhow::Error) -> u8 {
    if let Some(Shown(status)) = error.downcast_ref() {
        return *status;
    }
    let problems = problems_in(error);
    if problems.is_empty() {
        console::error(describe(error));
        return FAILED;
    }
    // Variants share their base's lines, so only the context tells which of them is meant.
    let contexts = error.chain().filter(|cause| cause.source().is_some());
    let notes: Vec<_> = contexts.map(ToString::to_string).collect();
    for problem in problems {
        console::raw(format_args!("{}\n", problem.render(&notes)));
    }
    WRONG_INPUT
}

/// The mistakes in Build.toml or on the command line that `error` consists of.
fn problems_in(error: &anyhow::Error) -> &[Problem] {
    let several = error.downcast_ref::<Problems>().map(|problems| &problems.0[..]);
    several.or(error.downcast_ref().map(std::slice::from_ref)).unwrap_or_default()
}

/// An error and its causes, on one line, with advice if the disk is full.
pub fn describe(error: &anyhow::Error) -> String {
    let kind = error
        .downcast_ref()
        .or_else(|| error.chain().find_map(|cause| cause.downcast_ref()))
        .map(io::Error::kind);
    match kind {
        Some(io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) => format!(
            "{error:#}\nthe disk is full: make room, for instance with `mlkiln cache gc --max-size SIZE`, \
             and build again; what had finished is kept"
        ),
        _ => format!("{error:#}"),
    }
}

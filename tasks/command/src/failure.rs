//! Explains the exit statuses by which a shell tells what went wrong.

use mlkiln_exec::{CommandFailed, Ending};

/// A shell's exit status for a program that it cannot find.
const NOT_FOUND: Ending = Ending::Exited(127);

/// A shell's exit status for a program that SIGPIPE ended.
const CLOSED_PIPE: Ending = Ending::Exited(141);

/// Adds the likely cause and the next step to the error of a task's job.
pub(crate) fn explain(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref() {
        Some(CommandFailed { ending: NOT_FOUND, .. }) => error
            .context("a program was not found; name those outside the system's folders in `tools`"),
        Some(CommandFailed { ending: CLOSED_PIPE, .. }) => error.context(
            "a program wrote to a pipe whose reader had ended, as in `cat big | head`, and that \
             fails the pipeline; write `head big` or `head <(cat big)`",
        ),
        _ => error,
    }
}

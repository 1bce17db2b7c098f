//! Runs outside programs.
//!
//! A [`Job`] is plain data, so it can run here or on another machine. Here it gets a private
//! folder, a cleared environment and a process group that dies with mlkiln, however mlkiln dies.
//! A process that leaves its group is followed if it is the command itself, or is observed.

mod console;
mod excerpt;
mod failure;
mod group;
mod interrupt;
mod job;
mod leftovers;
mod lock;
mod log;
mod observe;
mod repro;
mod runner;
mod sandbox;
mod secrets;
mod signals;
mod supervisor;
#[cfg(test)]
mod tests;
mod text;
mod tool;
mod umask;
mod workspace;

pub use console::{Console, Meter, MeterDisplay, detail, set_console, status, warn};
pub use excerpt::log_excerpt;
pub use failure::{CommandFailed, Ending};
pub use group::{Group, spawn};
pub use interrupt::{Interrupted, check_interrupt};
pub use job::{Command, Job, Staged};
pub use lock::lock_file;
pub use log::log_tail;
pub use observe::{Access, Observation, Use, list_folder, observing_available};
pub use runner::{Attempt, Executor, Runner};
pub use sandbox::sandbox_available;
pub use secrets::{check_outputs, secret_in};
pub use signals::handle_interrupts;
pub use text::{Segment, Text, is_shell_safe};
pub use tool::{SYSTEM_PATH, Tool, find_program};
pub use workspace::{INPUT_TIME, Workspace};

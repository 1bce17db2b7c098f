//! A command that only looks installs no tool.
//!
//! Planning needs no install, with one exception: only its wheel tells the hash of a version that
//! mlkiln does not know and Build.lock does not pin. For such a command, that version gets an
//! identity under which nothing can run.

use std::fmt;

/// The error of an install that was left out because this process only looks.
#[derive(Debug)]
pub(crate) struct Forbidden {
    name: String,
    version: String,
}

impl fmt::Display for Forbidden {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, version } = self;
        write!(f, "{name} {version} is not installed, and this command installs nothing")
    }
}

impl std::error::Error for Forbidden {}

/// Fails if installs are forbidden.
pub(crate) fn check(name: &str, version: &str) -> Result<(), Forbidden> {
    if mlkiln_plan::is_only_looking() {
        return Err(Forbidden { name: name.to_owned(), version: version.to_owned() });
    }
    Ok(())
}

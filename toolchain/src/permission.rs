//! Whether this process may install tools.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};

static IS_FORBIDDEN: AtomicBool = AtomicBool::new(false);

/// Keeps this process from downloading or installing any tool, for commands that only look.
///
/// Planning needs no install, with one exception: only its wheel tells the hash of a version that
/// mlkiln does not know and Build.lock does not pin. After this call, such a version gets an
/// identity under which nothing can run.
pub fn forbid_installs() {
    IS_FORBIDDEN.store(true, Ordering::Relaxed);
}

/// The error of an install that [`forbid_installs`] prevented.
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
    if IS_FORBIDDEN.load(Ordering::Relaxed) {
        return Err(Forbidden { name: name.to_owned(), version: version.to_owned() });
    }
    Ok(())
}

//! Whether the person has asked mlkiln to stop.

use std::sync::atomic::{AtomicBool, Ordering};

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// The person asked mlkiln to stop.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted;

impl Interrupted {
    /// The exit status for it.
    pub const EXIT_STATUS: u8 = 130;
}

/// Fails once the person has asked to stop. Long loops call this.
pub fn check_interrupt() -> Result<(), Interrupted> {
    if INTERRUPTED.load(Ordering::SeqCst) { Err(Interrupted) } else { Ok(()) }
}

/// Notes a request to stop, and says whether there had been one before.
pub(crate) fn note_interrupt() -> bool {
    INTERRUPTED.swap(true, Ordering::SeqCst)
}

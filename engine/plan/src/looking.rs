//! Commands that only look, such as `plan`, install no tool and download no file of a model.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};

static ONLY_LOOKS: AtomicBool = AtomicBool::new(false);

/// Says that this process only looks.
pub fn only_look() {
    ONLY_LOOKS.store(true, Ordering::Relaxed);
}

/// Whether [`only_look`] has been called.
pub fn is_only_looking() -> bool {
    ONLY_LOOKS.load(Ordering::Relaxed)
}

/// The error of a download that was left out because this process only looks. A target whose plan
/// meets it gets the single node `TARGET:download`, and its pieces count as not known.
#[derive(Debug)]
pub struct NotDownloaded {
    /// The bytes that the download would fetch.
    pub size: u64,
}

impl fmt::Display for NotDownloaded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the model is not downloaded yet, and this command downloads nothing")
    }
}

impl std::error::Error for NotDownloaded {}

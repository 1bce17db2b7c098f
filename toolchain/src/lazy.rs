//! An install that is made, or checked, when a job first needs it.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow};
use mlkiln_cache::Fetch;

/// Runs `install` at most once. A failure is remembered too: sixty waiting nodes must not each
/// try the download again.
struct Lazy<F> {
    install: F,
    root: OnceLock<Result<PathBuf, String>>,
}

pub(crate) fn lazy(
    install: impl Fn() -> Result<PathBuf> + Send + Sync + 'static,
) -> Arc<dyn Fetch> {
    Arc::new(Lazy { install, root: OnceLock::new() })
}

impl<F: Fn() -> Result<PathBuf> + Send + Sync> Fetch for Lazy<F> {
    fn fetch(&self) -> Result<PathBuf> {
        let root = self.root.get_or_init(|| (self.install)().map_err(|error| format!("{error:#}")));
        root.clone().map_err(|message| anyhow!(message))
    }
}

//! Fixtures for the tests and benchmarks of mlkiln.

pub mod checkpoint;
mod damage;
pub mod emulator;
pub mod gguf;
pub mod git;
pub mod history;
pub mod http;
pub mod judge;
pub mod llama_cpp;
mod observe;
pub mod onnx;
mod project;
pub mod prose;
pub mod published;
mod run;
pub mod servers;
pub mod tokenizer;
pub mod upstream;

use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use damage::{Damage, disturb};
pub use observe::{files_below, processes_in};
pub use project::{Project, binary};
pub use run::{Run, Running, through};

/// Where suites keep installs and reference results between runs: `MLKILN_DEV_DIR`, else
/// `~/.cache/mlkiln-dev`.
pub fn dev_dir() -> PathBuf {
    let chosen = std::env::var_os("MLKILN_DEV_DIR").map(PathBuf::from);
    chosen.unwrap_or_else(|| user_cache().join("mlkiln-dev"))
}

/// The toolchains that all tests share: the user's own, so that each is installed once.
pub fn toolchain_dir() -> PathBuf {
    let chosen = std::env::var_os("MLKILN_TOOLCHAIN_DIR").map(PathBuf::from);
    chosen.unwrap_or_else(|| user_cache().join("mlkiln/toolchains"))
}

/// The root of this repository.
pub fn repository() -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR"))
        .join("../..")
        .canonicalize()
        .expect("the repository exists")
}

/// Waits until `happened` is true. The limit is for hangs only: it is no measure of speed.
#[track_caller]
pub fn wait_until(what: &str, mut happened: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(300);
    while !happened() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn user_cache() -> PathBuf {
    let chosen = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    chosen.unwrap_or_else(|| std::env::home_dir().expect("tests need a home folder").join(".cache"))
}

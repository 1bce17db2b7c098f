//! The ONNX tools that mlkiln installs, and the runner of ONNX's node tests.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::upstream::succeed;
use crate::{Project, binary, dev_dir, repository, toolchain_dir};

/// The root of a tool, which mlkiln installs if it has to.
fn install(tool: &str) -> PathBuf {
    let said = Project::new("").run(&["toolchain", "install", tool]).ok().stderr;
    let root = said.rsplit_once(&format!("Ready {tool} in ")).expect("it says where").1;
    Path::new(root.trim_end()).to_owned()
}

/// The folder that holds the package `torch_mlir`.
pub fn torch_mlir() -> PathBuf {
    install("torch_mlir")
}

/// Python with onnx, onnxruntime and numpy.
pub fn python() -> Command {
    let mut command = Command::new(install("onnx_python").join("bin/python"));
    command.arg("-B");
    command
}

/// Runs Conv's node tests and `every` so many of the others, prints the counts, and asserts that
/// every Conv and 90% of the common operators' float tests pass, and that no value is wrong.
pub fn check_node_tests(every: usize) {
    let packages = std::env::join_paths([repository().join("tasks/lower/python"), torch_mlir()]);
    let mut command = python();
    command.arg(repository().join("tests/lowering/node_tests.py")).arg(binary());
    command.args(["--every", &every.to_string()]).stderr(Stdio::inherit());
    command.env("PYTHONPATH", packages.expect("the paths have no colons"));
    command.env("MLKILN_TOOLCHAIN_DIR", toolchain_dir());
    // The long run keeps its results, so that the next redoes only what has changed.
    let cache = tempfile::tempdir().expect("a temporary folder");
    let kept = dev_dir().join("onnx-node-tests");
    command.env("MLKILN_CACHE_DIR", if every == 1 { &kept } else { cache.path() });
    let text = succeed(&mut command);
    println!("{text}");
    let counts: Value = serde_json::from_str(&text).expect("the runner prints JSON");
    let count = |set: &str, verdict: &str| counts[set][verdict].as_u64().unwrap_or_default();
    assert_eq!(count("all", "WRONG VALUES"), 0);
    assert!(count("conv", "tests") >= 6 && count("conv", "passed") == count("conv", "tests"));
    assert!(count("common", "passed") * 10 >= count("common", "tests").max(1) * 9);
}

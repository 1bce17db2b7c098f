//! The ONNX tools that mlkiln installs, and the runner of ONNX's node tests.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::upstream::{self, succeed};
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

/// The trained ResNet-18 as an ONNX file. It is kept between runs, so leave it as it is.
pub fn resnet18() -> PathBuf {
    const EXPORT: &str = "
import sys, torch, torchvision
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
model = torchvision.models.resnet18().eval()
model.load_state_dict(load_file(hf_hub_download('timm/resnet18.a1_in1k', 'model.safetensors')))
torch.onnx.export(model, (torch.zeros(1, 3, 224, 224),), sys.argv[1], dynamo=False, opset_version=17)";
    let kept =
        dev_dir().join(format!("resnet18-{:.16}.onnx", blake3::hash(EXPORT.as_bytes()).to_hex()));
    if !kept.exists() {
        let mut export = upstream::command("python");
        let file = tempfile::NamedTempFile::new_in(dev_dir()).expect("a temporary file");
        succeed(export.args(["-c", EXPORT]).arg(file.path()));
        file.persist(&kept).expect("keeping the model");
    }
    kept
}

/// Runs Conv's node tests and `every` so many of the others, prints the counts, and asserts that
/// every Conv and 90% of the common operators' float tests pass, and that no value is wrong.
pub fn check_node_tests(every: usize) {
    let packages =
        std::env::join_paths([repository().join("steps/import/src/python"), torch_mlir()]);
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

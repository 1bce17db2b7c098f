//! llama.cpp and PEFT, as the references for what a GGUF file and an adapter mean.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use crate::upstream::{self, succeed};
use crate::{dev_dir, repository};

/// The folder of tools/install-llama-cpp, installed on first need.
fn folder() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        std::fs::create_dir_all(dev_dir()).expect("the folder for installs");
        let lock = File::create(dev_dir().join("llama-cpp.lock")).expect("a lock file");
        lock.lock().expect("a file lock");
        let folder = dev_dir().join("llama-cpp");
        succeed(Command::new(repository().join("tools/install-llama-cpp")).arg(&folder));
        folder
    })
}

/// The path of one of llama.cpp's programs, such as `llama-quantize`.
pub fn program(name: &str) -> PathBuf {
    folder().join("bin").join(name)
}

/// Upstream's Python, with PEFT and all that llama.cpp's converter imports.
pub fn python() -> Command {
    let mut python = upstream::command("python");
    python.env("PYTHONPATH", folder().join("python"));
    python
}

/// Converts a bfloat16 checkpoint to a GGUF file of the same values.
pub fn convert(model: &Path, file: &Path) {
    let mut converter = python();
    converter.arg(program("convert_hf_to_gguf.py")).arg(model);
    succeed(converter.args(["--outtype", "bf16", "--outfile"]).arg(file));
}

/// Writes the file `from` in a `format` such as `Q4_K_M`. `F32` gives its values as llama.cpp
/// dequantises them.
pub fn quantize(from: &Path, to: &Path, format: &str) {
    let mut quantiser = Command::new(program("llama-quantize"));
    succeed(quantiser.arg("--allow-requantize").args([from, to]).args([format, "1"]));
}

/// SmolLM2-135M-Instruct, downloaded on first need.
pub fn smollm2() -> PathBuf {
    let folder = dev_dir().join("smollm2");
    let download = "import sys, huggingface_hub as hub; hub.snapshot_download(\
        'HuggingFaceTB/SmolLM2-135M-Instruct', local_dir=sys.argv[1], \
        allow_patterns=['*.safetensors', 'config.json', 'tokenizer*.json'])";
    if !folder.join("model.safetensors").exists() {
        succeed(upstream::command("python").args(["-c", download]).arg(&folder));
    }
    folder
}

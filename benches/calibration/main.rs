//! Calibration beside transformers and llama.cpp, in one run:
//! `cargo bench --bench calibration -- [OPTIONS]`.
//!
//! ```text
//! --model MODEL        a bfloat16 checkpoint instead of SmolLM2: a folder, or ORG/NAME on the hub
//! --calibration FILE   the text to calibrate on, instead of the manual and three licences
//! --text FILE          a text to measure on, instead of three of the kit's; may be repeated
//! --time               only the time, beside one forward pass of transformers
//! --large              only the memory, on one layer and the head of a model ten times the size
//! ```

#![allow(clippy::unwrap_used)]

#[allow(dead_code)]
#[path = "../llm/measure.rs"]
mod measure;

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use mlkiln_testkit::checkpoint::Model;
use mlkiln_testkit::upstream::{self, succeed};
use mlkiln_testkit::{Project, llama_cpp, prose, repository, tokenizer};
use serde_json::Value;

use crate::measure::{Cost, measure};

const BUILD_FILE: &str = "[llm.plain]\nmodel = 'model'\nseq_length = 256\nquantize = 'w4bf16'\n\
    [llm.plain.variant.calibrated]\ncalibration_text = 'samples.txt'\n";

fn main() {
    let arguments: Vec<_> = std::env::args().collect();
    let has = |flag: &str| arguments.iter().any(|argument| argument == flag);
    let paths = |flag: &str| -> Vec<_> {
        let given = arguments.windows(2).filter(|pair| pair[0] == flag);
        given.map(|pair| fs::canonicalize(&pair[1]).unwrap()).collect()
    };
    let project = Project::new(BUILD_FILE);
    let samples = paths("--calibration").pop().map(|file| fs::read_to_string(file).unwrap());
    project.write("samples.txt", samples.unwrap_or_else(prose::calibration));
    if has("--large") {
        return memory(&project);
    }
    let model = arguments.iter().skip_while(|argument| *argument != "--model").nth(1);
    let model = model.map_or("HuggingFaceTB/SmolLM2-135M-Instruct", String::as_str);
    let model = fs::canonicalize(model).unwrap_or_else(|_| download(model));
    std::os::unix::fs::symlink(&model, project.path("model")).unwrap();

    let (samples, windows) = (project.path("samples.txt"), project.outside("windows.txt"));
    let forward = ask_transformers("forward", [&model, &samples, &windows]).as_f64().unwrap();
    let Cost { seconds, cpu_seconds, own_memory, .. } = calibrate(&project);
    println!("one forward pass of transformers {forward:>7.1} s");
    println!(
        "calibrating and linking          {seconds:>7.1} s, {:.2}x; {cpu_seconds:.0} CPU s, {} MB",
        seconds / forward,
        own_memory / 1_000_000
    );
    if has("--time") {
        return;
    }
    let mut texts = paths("--text");
    if texts.is_empty() {
        for (name, text) in prose::unseen() {
            project.write(name, text);
            texts.push(project.path(name));
        }
    }
    quality(&project, &model, &windows, &texts);
}

/// What the calibrated variant costs once the plain one has compiled the templates.
fn calibrate(project: &Project) -> Cost {
    project.build(&["plain"]);
    measure(project.command(&["build", "plain.calibrated"]))
}

/// A node holds one piece, so one layer takes as much memory as the 20 that make 1,350 million weights.
fn memory(project: &Project) {
    let sizes = Model { hidden: 2048, ffn: 8192, heads: 32, kv_heads: 8, ..Model::tiny("llama") };
    Model { layers: 1, vocab: 49_152, tied: true, ..sizes }.write(project.path("model"));
    tokenizer::write(project.path("model"));
    project.edit("Build.toml", "quantize", "quantize_pieces.lm_head = 'w8bf16'\nquantize");
    let Cost { seconds, own_memory, .. } = calibrate(project);
    println!("a layer and lm_head, 2048 wide: {seconds:.1} s, {} MB", own_memory / 1_000_000);
}

/// Prints the KL of each way to quantise the layers, on each of `texts`.
fn quality(project: &Project, model: &Path, windows: &Path, texts: &[PathBuf]) {
    let print = |name: &str, bits: &str, cells: Vec<String>| {
        let cells: String = cells.iter().map(|cell| format!(" {cell:>12}")).collect();
        println!("{name:<32} {bits:>5}{cells}");
    };
    let cell = |kl: &Value| format!("{:.3}", kl.as_f64().unwrap());
    let names = texts.iter().map(|text| text.file_name().unwrap().display().to_string());
    print("\nKL", "bits", names.collect());

    let eval = |text: &PathBuf| project.run(&["eval", "--json", "--text", text.to_str().unwrap()]);
    let answers: Vec<_> = texts.iter().map(|text| eval(text).ok().json()).collect();
    for (name, target) in [("plain rounding", "plain"), ("calibrated", "plain.calibrated")] {
        let cells = answers.iter().map(|answer| cell(&answer["targets"][target]["kl"]));
        print(name, "4.375", cells.collect());
    }

    let [float, importance] = ["float.gguf", "imatrix.gguf"].map(|name| project.outside(name));
    llama_cpp::convert(model, &float);
    let mut imatrix = Command::new(llama_cpp::program("llama-imatrix"));
    imatrix.args(["-c", "256", "--no-ppl", "-m"]).arg(&float).arg("-f").arg(windows);
    succeed(imatrix.arg("-o").arg(&importance));
    for kind in ["Q4_0", "IQ4_NL"] {
        let file = project.outside(&format!("{kind}.gguf"));
        let mut quantize = Command::new(llama_cpp::program("llama-quantize"));
        quantize.args(["--pure", "--token-embedding-type", "f32", "--output-tensor-type", "f32"]);
        succeed(quantize.arg("--imatrix").args([&importance, &float, &file]).arg(kind));
        let files = [model, &file].into_iter().chain(texts.iter().map(PathBuf::as_path));
        let cells = ask_transformers("kl", files).as_array().unwrap().iter().map(cell).collect();
        print(&format!("llama.cpp's {kind}, with imatrix"), "4.5", cells);
    }
}

fn ask_transformers(question: &str, files: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Value {
    let mut peers = llama_cpp::python();
    peers.arg(repository().join("benches/calibration/peers.py"));
    let answer = succeed(peers.arg(question).args(files));
    serde_json::from_str(answer.lines().last().unwrap()).unwrap()
}

/// The folder of a model on the hub.
fn download(name: &str) -> PathBuf {
    let script = "import sys, huggingface_hub as hub; print(hub.snapshot_download(\
        sys.argv[1], allow_patterns=['*.safetensors', '*.json', 'merges.txt']))";
    succeed(upstream::command("python").args(["-c", script, name])).trim().into()
}

//! Other checkpoint formats beside `llm_convert.py`, from empty caches, in one run:
//! `cargo bench --bench formats -- [ROW]`.
//!
//! Every bmodel that is timed is also compared with upstream's.

#![allow(clippy::unwrap_used)]

#[allow(dead_code)]
#[path = "llm/measure.rs"]
mod measure;

use std::path::Path;

use mlkiln_testkit::checkpoint::{Format, Model};
use mlkiln_testkit::upstream::{self, Reference};
use mlkiln_testkit::{Project, repository};

use crate::measure::measure;

/// One checkpoint to convert.
struct Row {
    name: &'static str,
    /// Writes the checkpoint into a folder.
    write: fn(&Path),
    /// The keys of Build.toml, which are upstream's flags too, but for `frontend`.
    keys: &'static [(&'static str, &'static str)],
}

const ROWS: &[Row] = &[
    Row { name: "awq", write: awq, keys: &[("seq_length", "256")] },
    Row { name: "minicpm", write: minicpm, keys: &[("seq_length", "256"), ("quantize", "w4bf16")] },
    Row {
        name: "qwen3_vl",
        write: qwen3_vl,
        keys: &[
            ("seq_length", "256"),
            ("quantize", "w4bf16"),
            ("max_pixels", "128,128"),
            ("frontend", "upstream"),
        ],
    },
];

/// Bridged: random weights in the shape of MiniCPM4-0.5B.
fn minicpm(folder: &Path) {
    let shape = Model {
        layers: 24,
        hidden: 1024,
        ffn: 4096,
        heads: 16,
        vocab: 73_448,
        ..Model::tiny("llama")
    };
    let mut checkpoint = Model { tied: true, ..shape }.checkpoint();
    checkpoint.config["model_type"] = "minicpm".into();
    checkpoint.write(folder);
}

/// Bridged: a narrow vision model of 24 layers.
fn qwen3_vl(folder: &Path) {
    let (script, parent) = (repository().join("tools/make_tiny.py"), folder.parent().unwrap());
    upstream::succeed(
        upstream::command("python").arg(script).arg("--layers=24").arg(parent).arg("qwen3_vl"),
    );
    std::fs::rename(parent.join("qwen3_vl"), folder).unwrap();
}

/// Random weights in the shape of Qwen2.5-0.5B-Instruct-AWQ.
fn awq(folder: &Path) {
    let shape = Model {
        layers: 24,
        hidden: 896,
        ffn: 4864,
        heads: 14,
        vocab: 151_936,
        ..Model::tiny("qwen2")
    };
    Model { format: Format::Awq, group: 128, dtype: "float16", tied: true, ..shape }.write(folder);
}

fn main() {
    let chosen: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    println!(
        "{:<12} {:>12} {:>9} {:>12} {:>9} {:>8}",
        "checkpoint", "upstream s", "CPU s", "mlkiln s", "CPU s", "ratio"
    );
    ROWS.iter()
        .filter(|row| chosen.is_empty() || chosen.iter().any(|name| name == row.name))
        .for_each(run);
}

fn run(&Row { name, write, keys }: &Row) {
    let table: String = keys.iter().map(|(key, value)| format!("{key} = \"{value}\"\n")).collect();
    let project = Project::new("").with_env("MLKILN_PYTHON", upstream::environment());
    let (model, out) = (project.outside("model"), project.outside("upstream"));
    project.write("Build.toml", format!("[llm.m]\nmodel = {model:?}\n{table}"));
    write(&model);
    // Installing is not timed, and both sides start with their programs in the page cache.
    project.run(&["toolchain", "install"]).ok();
    upstream::succeed(upstream::command("python").args(["-c", "import torch, transformers"]));

    let mut convert = upstream::command("llm_convert.py");
    convert.arg("-m").arg(&model).arg("-o").arg(&out);
    let flags = keys.iter().filter(|(key, _)| *key != "frontend");
    convert.args(flags.map(|(key, value)| format!("--{key}={value}")));
    convert.env("PPL_CACHE_PATH", project.outside("kernels")).current_dir(project.outside(""));
    let (theirs, ours) = (measure(convert), measure(project.command(&["build"])));
    upstream::assert_same_model(
        &project.path("out/m/m.bmodel"),
        &Reference { dir: out }.file("bmodel"),
    );

    let ratio = theirs.seconds / ours.seconds;
    println!(
        "{name:<12} {:>12.1} {:>9.1} {:>12.2} {:>9.1} {ratio:>7.1}x",
        theirs.seconds, theirs.cpu_seconds, ours.seconds, ours.cpu_seconds,
    );
}

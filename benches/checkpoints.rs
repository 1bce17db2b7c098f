//! What an adapter and a GGUF file cost, on SmolLM2: `cargo bench --bench checkpoints -- [CASE]`.
//!
//! ```text
//! adapter    a new LoRA of rank 16 on every matrix, beside a new fine-tune, with a warm cache
//! gguf       a Q8_0 file with an empty cache, beside llm_convert.py
//! ```

#![allow(clippy::unwrap_used)]

#[allow(dead_code)]
#[path = "llm/measure.rs"]
mod measure;

use std::fs;
use std::path::Path;

use mlkiln_testkit::checkpoint::{Fill, Model};
use mlkiln_testkit::{Project, llama_cpp, upstream};
use serde_json::json;

use crate::measure::{Cost, measure};

const ROUNDS: u8 = 3;
const RANK: usize = 16;
const WEIGHTS: &str = "model.safetensors";
/// The outputs and inputs of each matrix of one of SmolLM2's 30 layers.
const MATRICES: [(&str, usize, usize); 7] = [
    ("self_attn.q_proj", 576, 576),
    ("self_attn.k_proj", 192, 576),
    ("self_attn.v_proj", 192, 576),
    ("self_attn.o_proj", 576, 576),
    ("mlp.gate_proj", 1536, 576),
    ("mlp.up_proj", 1536, 576),
    ("mlp.down_proj", 576, 1536),
];

fn main() {
    let cases: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let model = llama_cpp::smollm2();
    for (name, case) in [("adapter", adapter as fn(&Project, &Path)), ("gguf", gguf)] {
        if cases.is_empty() || cases.iter().any(|chosen| chosen == name) {
            let project = Project::new("");
            project.run(&["toolchain", "install"]).ok();
            println!("\n{:<28} {:>9} {:>9} {:>9}", name, "seconds", "CPU s", "own MB");
            case(&project, &model);
        }
    }
}

/// Builds the target that has these `keys`, and gives its cost and its report.
fn build(project: &Project, keys: &str) -> (Cost, String) {
    project.write("Build.toml", format!("[llm.m]\nseq_length = 256\n{keys}\n"));
    let cost = measure(project.command(&["build", "--report", "report.json"]));
    (cost, project.read("report.json"))
}

/// Prints the median of `costs`, and gives its seconds.
fn show(name: &str, mut costs: Vec<Cost>) -> f64 {
    costs.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    let Cost { seconds, cpu_seconds, own_memory, .. } = costs[costs.len() / 2];
    println!("{name:<28} {seconds:>9.3} {cpu_seconds:>9.2} {:>9}", own_memory / 1_000_000);
    seconds
}

fn adapter(project: &Project, model: &Path) {
    let base = format!("quantize = 'w4bf16'\nmodel = {model:?}");
    build(project, &base);
    let relink = |keys: &str| {
        let (cost, report) = build(project, keys);
        assert!(report.matches("\"linked\"").count() >= 60 && !report.contains("\"compiled\""));
        cost
    };
    let (mut tunes, mut adapters) = (Vec::new(), Vec::new());
    for round in 1..=ROUNDS {
        let mut bytes = fs::read(model.join(WEIGHTS)).unwrap();
        let header = u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
        bytes[8 + header..].iter_mut().step_by(2).for_each(|low_byte| *low_byte ^= round);
        project.write(format!("tuned/{WEIGHTS}"), bytes);
        for file in ["config.json", "tokenizer.json", "tokenizer_config.json"] {
            project.write(format!("tuned/{file}"), fs::read(model.join(file)).unwrap());
        }
        tunes.push(relink("quantize = 'w4bf16'\nmodel = 'tuned'"));
        write_adapter(&project.path("lora"), round.into());
        adapters.push(relink(&format!("{base}\nadapter = 'lora'")));
    }
    let ratio = show("a new adapter", adapters) / show("a new fine-tune", tunes);
    println!("an adapter costs {ratio:.2}x a fine-tune");
}

fn write_adapter(folder: &Path, seed: u64) {
    let mut adapter = Model { seed, ..Model::tiny("llama") }.checkpoint();
    adapter.tensors.clear();
    adapter.config =
        json!({"peft_type": "LORA", "r": RANK, "lora_alpha": 32, "target_modules": "all-linear"});
    for layer in 0..30 {
        for (matrix, outputs, inputs) in MATRICES {
            for (half, shape) in [("A", [RANK, inputs]), ("B", [outputs, RANK])] {
                let name =
                    format!("base_model.model.model.layers.{layer}.{matrix}.lora_{half}.weight");
                adapter.add(&name, "F32", &shape, Fill::Around(0.0, 0.02));
            }
        }
    }
    adapter.write(folder);
    fs::remove_file(folder.join("tokenizer_config.json")).unwrap();
    fs::rename(folder.join("config.json"), folder.join("adapter_config.json")).unwrap();
    fs::rename(folder.join(WEIGHTS), folder.join("adapter_model.safetensors")).unwrap();
}

fn gguf(project: &Project, model: &Path) {
    llama_cpp::convert(model, &project.path("floats.gguf"));
    llama_cpp::quantize(&project.path("floats.gguf"), &project.path("m.gguf"), "Q8_0");
    let mut convert = upstream::command("llm_convert.py");
    convert
        .args("-s 256 -q w8bf16 -c bm1684x -o upstream -m".split(' '))
        .arg(project.path("m.gguf"));
    // Upstream fails on a space in the path of its output, and the project's has one.
    convert.env("PPL_CACHE_PATH", project.outside("kernels")).current_dir(project.outside(""));
    let theirs = show("llm_convert.py, cold", vec![measure(convert)]);
    let cold = |_| {
        for folder in [project.cache.clone(), project.path("out")] {
            let _ = fs::remove_dir_all(folder);
        }
        build(project, "quantize = 'w8bf16'\nmodel = 'm.gguf'").0
    };
    let ours = show("mlkiln, empty cache", (0..ROUNDS).map(cold).collect());
    println!("mlkiln is {:.1}x as fast", theirs / ours);
}

//! `mlkiln eval` beside transformers, and `mlkiln run` beside llama.cpp, each in one run:
//! `cargo bench --bench eval -- [eval] [run] [large]`. With no word it does the first two.

#![allow(clippy::unwrap_used)]

#[allow(dead_code)]
#[path = "llm/measure.rs"]
mod measure;

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use mlkiln_testkit::checkpoint::Model;
use mlkiln_testkit::judge::{assert_close, by_transformers, manual};
use mlkiln_testkit::llama_cpp::{self, smollm2};
use mlkiln_testkit::upstream::succeed;
use mlkiln_testkit::{Project, tokenizer};
use serde_json::{Value, json};

use crate::measure::measure;

const SEQ_LENGTH: usize = 512;
const GENERATED_TOKENS: &str = "128";

fn main() {
    let words: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let has = |case: &str| words.iter().any(|word| word == case);
    if has("eval") || has("run") || words.is_empty() {
        let model = smollm2();
        let project = project(&model);
        project.build(&[]);
        if has("eval") || words.is_empty() {
            eval(&project, &model);
        }
        if has("run") || words.is_empty() {
            run(&project, &model);
        }
    }
    if has("large") {
        large();
    }
}

/// The targets `w4bf16` and `bf16` of `model`.
fn project(model: &Path) -> Project {
    let project = Project::new(&format!(
        "[defaults.llm]\nmodel = {model:?}\nseq_length = {SEQ_LENGTH}\neval = {{ text = 'text.txt' }}\n\
         [llm.w4bf16]\nquantize = 'w4bf16'\n[llm.bf16]\nquantize = 'bf16'\n"
    ));
    project.write("text.txt", manual());
    project
}

fn eval(project: &Project, model: &Path) {
    let question = json!({"model": model, "text": "text.txt", "tokens": 2048, "window": SEQ_LENGTH, "bits": 4});
    let began = Instant::now();
    let expected = by_transformers(&project.root, &[question]).remove(0);
    let whole = began.elapsed().as_secs_f64();
    let [first, second] =
        ["w4bf16", "bf16"].map(|target| measure(project.command(&["eval", target])));
    let found = project.run(&["eval", "w4bf16", "--json"]).ok().json();
    assert_close(&found["targets"]["w4bf16"], &expected, 0.02);

    println!("transformers, from its start     {whole:6.1} s");
    println!("transformers, with both loaded   {:6.1} s", expected["seconds"].as_f64().unwrap());
    for (name, cost) in [("a first eval", first), ("a second variant", second)] {
        let megabytes = cost.own_memory / 1_000_000;
        println!(
            "mlkiln, {name:24} {:6.1} s, {:.1} s of CPU, {megabytes} MB",
            cost.seconds, cost.cpu_seconds
        );
    }
}

fn run(project: &Project, model: &Path) {
    let [floats, packed] = ["bf16.gguf", "q4_0.gguf"].map(|name| project.outside(name));
    llama_cpp::convert(model, &floats);
    llama_cpp::quantize(&floats, &packed, "Q4_0");

    let threads = std::thread::available_parallelism().unwrap().to_string();
    for (target, file) in [("bf16", floats), ("w4bf16", packed)] {
        let mut bench = Command::new(llama_cpp::program("llama-bench"));
        bench.args([
            "-p",
            "0",
            "-n",
            GENERATED_TOKENS,
            "-r",
            "1",
            "-t",
            &threads,
            "-o",
            "jsonl",
            "-m",
        ]);
        let printed = succeed(bench.arg(file));
        let theirs: Value = serde_json::from_str(printed.lines().last().unwrap()).unwrap();

        let prompt = "Write a long story about a potter.";
        let ours = project
            .run(&["run", target, "--prompt", prompt, "--max-tokens", GENERATED_TOKENS])
            .ok();
        let rate = ours.stderr.split_once("Generated ").unwrap().1.trim();
        println!("{target:6} mlkiln: {rate}; llama.cpp: {:.1}", theirs["avg_ts"].as_f64().unwrap());
    }
}

/// As many layers and tokens as SmolLM2, but 1,350 million weights instead of 135.
fn large() {
    let folder = tempfile::tempdir().unwrap();
    let shape = Model {
        layers: 30,
        hidden: 1920,
        ffn: 5568,
        heads: 30,
        kv_heads: 10,
        ..Model::tiny("llama")
    };
    Model { vocab: 49152, tied: true, ..shape }.write(folder.path());
    tokenizer::write(folder.path());
    let floats = 2 * folder.path().join("model.safetensors").metadata().unwrap().len();

    let project = project(folder.path());
    project.build(&["w4bf16"]);
    let cost = measure(project.command(&["eval", "w4bf16"]));
    let share = 100.0 * cost.own_memory as f64 / floats as f64;
    let megabytes = cost.own_memory / 1_000_000;
    println!(
        "ten times the size: {:.0} s, {megabytes} MB, {share:.0}% of the float32 model",
        cost.seconds
    );
}

//! Shared caches and remote execution against real servers, which `tools/install-servers` installs.
//! Run with `cargo test --test servers`.

#![allow(clippy::unwrap_used)]

mod caches;
mod execution;
mod farm_faults;
mod faults;
mod proxies;
mod s3;
mod workflows;

use mlkiln_testkit::checkpoint::Model;
use mlkiln_testkit::{Project, Run};

const CACHE: &str = "MLKILN_REMOTE_CACHE";
const EXECUTOR: &str = "MLKILN_REMOTE_EXECUTOR";

const LLM: &str = "[llm.m]\nmodel = 'model'\nseq_length = 128\nquantize = 'w4bf16'\n";
const BMODEL: &str = "out/m/m.bmodel";

/// Two tasks; the first writes three chunks' worth.
const TASKS: &str = r#"
[task.first]
run = "seq 2500000 > o; echo made"
outputs = ["o"]

[task.second]
run = "cksum < out/first/o > o"
inputs = ["out/first/o"]
outputs = ["o"]
"#;

/// A new machine, with an empty cache and a project at a path of its own.
fn llm_machine() -> Project {
    let project = Project::new(LLM);
    Model::tiny("llama").write(project.path("model"));
    project
}

fn bytes(project: &Project, path: &str) -> Vec<u8> {
    std::fs::read(project.path(path)).unwrap()
}

fn warnings(run: &Run) -> Vec<&str> {
    run.stderr.lines().filter(|line| line.starts_with("warning")).collect()
}

fn moved(run: &Run, direction: &str) -> u64 {
    run.report["remote"][format!("{direction}_bytes")].as_u64().unwrap()
}

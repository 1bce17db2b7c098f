//! One timed build, by mlkiln or by upstream.

use std::fs;
use std::path::{Path, PathBuf};

use mlkiln_testkit::Project;
use mlkiln_testkit::upstream::{self, Reference};
use serde_json::Value;

use crate::measure::{Cost, measure};

/// Runs a command, and writes the peak memory of its largest process to a file, in bytes.
const WITH_PEAK_MEMORY: &str = "import resource, subprocess, sys
subprocess.run(sys.argv[2:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024, file=open(sys.argv[1], 'w'))";

/// The arguments of `llm_convert.py` for the target that [`build`] builds.
pub fn flags(seq_length: u32) -> Vec<String> {
    format!("-s {seq_length} -q w4bf16 -g 64 -c bm1684x").split(' ').map(String::from).collect()
}

/// Upstream's cost with an empty kernel cache, and its bmodel.
pub fn run_upstream(project: &Project, model: &Path, seq_length: u32) -> (Cost, PathBuf) {
    eprintln!("timing llm_convert.py");
    // Once for nothing, so that its Python is in the page cache as our toolchain is.
    upstream::succeed(upstream::command("python").args(["-c", "import torch, transformers"]));
    let out = project.outside("upstream");
    let peak = project.outside("peak");
    let mut convert = upstream::command("python");
    convert
        .args(["-c", WITH_PEAK_MEMORY])
        .arg(&peak)
        .arg(upstream::command("llm_convert.py").get_program());
    convert.arg("-m").arg(model).args(flags(seq_length)).arg("-o").arg(&out);
    convert.env("PPL_CACHE_PATH", project.outside("kernels")).current_dir(project.outside(""));
    let cost = measure(convert);
    let largest_memory = fs::read_to_string(peak).unwrap().trim().parse().unwrap();
    (Cost { largest_memory, ..cost }, Reference { dir: out }.file("bmodel"))
}

/// Builds `model` as `out/m/m.bmodel`, with its report in `report.json`.
pub fn build(project: &Project, model: &Path, seq_length: u32, options: &[&str]) -> Cost {
    let table =
        format!("[llm.m]\nmodel = {model:?}\nseq_length = {seq_length}\nquantize = \"w4bf16\"\n");
    if project.read("Build.toml") != table {
        project.write("Build.toml", table);
    }
    let cost = measure(project.command(&[&["build", "--report", "report.json"], options].concat()));
    let report: Value = serde_json::from_str(&project.read("report.json")).unwrap();
    let ran = report["nodes"].as_array().unwrap().iter().filter(|node| node["status"] == "ran");
    let peaks = ran.filter_map(|node| node["peak_memory"].as_u64());
    Cost { largest_memory: peaks.fold(cost.own_memory, u64::max), ..cost }
}

/// Removes the cache and all that was delivered.
pub fn start_afresh(project: &Project) {
    for folder in [project.cache.clone(), project.path("out")] {
        let _ = fs::remove_dir_all(folder);
    }
}

//! Restoring SmolLM2 on an empty machine from each kind of shared cache on loopback, beside
//! `llm_convert.py`. Needs `tools/install-servers`, and takes about two minutes.
//!
//! `cargo bench --bench remote -- alone` leaves `llm_convert.py` out.

#![allow(clippy::unwrap_used)]

#[path = "llm/measure.rs"]
#[allow(dead_code, reason = "the llm benchmark uses the rest")]
mod measure;

use std::fs;

use mlkiln_testkit::servers::Server;
use mlkiln_testkit::{Project, repository, upstream};
use serde_json::Value;

use crate::measure::{Cost, measure};

const TARGET: &str = "smollm2";
const BMODEL: &str = "out/smollm2/smollm2.bmodel";
const CACHE: &str = "MLKILN_REMOTE_CACHE";
const ROUNDS: usize = 5;

fn main() {
    let build_toml = fs::read_to_string(repository().join("Build.toml")).unwrap();
    let first = Project::new(&build_toml);
    first.build(&[TARGET]);
    let bmodel = fs::read(first.path(BMODEL)).unwrap();
    let peer = std::env::args().all(|word| word != "alone").then(|| run_upstream(&first));
    println!("The bmodel has {:.1} MB.", bmodel.len() as f64 / 1e6);
    if let Some(Cost { seconds, cpu_seconds, .. }) = peer {
        println!("llm_convert.py takes {seconds:.1} s, and {cpu_seconds:.1} s of CPU.");
    }
    println!("\n| Back end | Upload | Restore | Its CPU | Memory | Moved | On loopback | Faster |");
    println!("|---|--:|--:|--:|--:|--:|--:|--:|");

    let row = |name: &str, attach: &dyn Fn(Project) -> Project| {
        let upload =
            measure(attach(first.clone()).command(&["build", TARGET, "--remote-required"]));
        let mut rounds = [(); ROUNDS].map(|()| {
            let machine = attach(Project::new(&build_toml));
            machine.write("Build.lock", first.read("Build.lock"));
            restore(machine, &bmodel)
        });
        rounds.sort_by(|a, b| a.0.seconds.total_cmp(&b.0.seconds));
        let (cost, moved, _) = rounds[ROUNDS / 2];
        // Other programs use loopback too, and can only add to this.
        let wire = rounds.iter().map(|round| round.2).fold(f64::MAX, f64::min);
        let speedup = peer.map(|peer| peer.seconds / cost.seconds);
        println!(
            "| {name} | {:.2} s | {:.2} s | {:.2} s | {} MB | {moved:.3}x | {wire:.3}x | {} |",
            upload.seconds,
            cost.seconds,
            cost.cpu_seconds,
            cost.own_memory / 1_000_000,
            speedup.map_or(String::new(), |speedup| format!("{speedup:.0}x")),
        );
    };
    let folder = format!("file://{}", first.outside("shared").display());
    row("a folder", &|project| project.with_env(CACHE, &folder));
    let servers: [(_, fn() -> Server); 3] = [
        ("nginx WebDAV", Server::webdav),
        ("MinIO", Server::minio),
        ("buildbox-casd", Server::casd),
    ];
    for (name, start) in servers {
        let server = start();
        row(name, &|project| server.attach(project, CACHE));
    }
}

/// Builds on a machine with no cache, checkpoint or toolchain. Gives the cost, and the bytes that
/// mlkiln counted and that crossed loopback, each over the size of `bmodel`.
fn restore(machine: Project, bmodel: &[u8]) -> (Cost, f64, f64) {
    let downloads = machine.outside("downloads");
    let machine =
        machine.with_env("HF_HUB_CACHE", &downloads).with_env("MLKILN_TOOLCHAIN_DIR", &downloads);
    let before = loopback_bytes();
    let cost = measure(machine.command(&[
        "build",
        TARGET,
        "--locked",
        "--remote-required",
        "--report",
        "report.json",
    ]));
    let wire = loopback_bytes() - before;
    let report: Value = serde_json::from_str(&machine.read("report.json")).unwrap();
    assert!(report["nodes"].as_array().unwrap().iter().all(|node| node["status"] != "ran"));
    assert!(!downloads.exists() && fs::read(machine.path(BMODEL)).unwrap() == bmodel);
    let moved = ["downloaded_bytes", "uploaded_bytes"]
        .map(|field| report["remote"][field].as_f64().unwrap());
    (cost, (moved[0] + moved[1]) / bmodel.len() as f64, wire / bmodel.len() as f64)
}

fn loopback_bytes() -> f64 {
    let table = fs::read_to_string("/proc/net/dev").unwrap();
    table.split_once(" lo:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

/// Times upstream on the checkpoint that `project` has downloaded, with its imports warm.
fn run_upstream(project: &Project) -> Cost {
    let lock = project.read("Build.lock");
    let commit = &lock.split_once("commit = \"").unwrap().1[..40];
    let find = "import torch, transformers, huggingface_hub.constants as c; print(c.HF_HUB_CACHE)";
    let hub = upstream::succeed(upstream::command("python").args(["-c", find]));
    let model =
        format!("{}/models--HuggingFaceTB--SmolLM2-135M-Instruct/snapshots/{commit}", hub.trim());
    let mut convert = upstream::command("llm_convert.py");
    convert.args([
        "-m", &model, "-s", "256", "-q", "w4bf16", "-g", "64", "-c", "bm1684x", "-o", "upstream",
    ]);
    convert.env("PPL_CACHE_PATH", project.outside("kernels")).current_dir(project.outside(""));
    measure(convert)
}

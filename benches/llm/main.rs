//! mlkiln beside `llm_convert.py`, in one run: `cargo bench --bench llm -- [OPTIONS]`.
//!
//! Every bmodel that is timed is also compared with upstream's for the same checkpoint.
//!
//! ```text
//! --large        a synthetic checkpoint ten times the size of SmolLM2, instead of SmolLM2
//! --packer       only the packer's throughput, beside memcpy
//! --model DIR    this checkpoint instead of SmolLM2; it must be one bfloat16 file
//! --rounds N     how often mlkiln's rows are measured; the median is shown
//! ```

#![allow(clippy::unwrap_used)]

mod checkpoints;
mod measure;
mod packer;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use mlkiln_testkit::Project;
use mlkiln_testkit::upstream::{self, Reference};

use crate::checkpoints::Checkpoints;
use crate::measure::{Cost, measure, size_of};

const SEQ_LENGTH: u32 = 256;
const OTHER_SEQ_LENGTH: u32 = 512;

/// One line of the table.
struct Row {
    name: &'static str,
    costs: Vec<Cost>,
}

fn main() {
    let arguments: Vec<_> = std::env::args().collect();
    let has = |flag: &str| arguments.iter().any(|argument| argument == flag);
    let value = |flag: &str| arguments.iter().skip_while(|argument| *argument != flag).nth(1);
    packer::run();
    if has("--packer") {
        return;
    }
    let large = has("--large");
    let rounds =
        value("--rounds").map_or(if large { 1 } else { 3 }, |rounds| rounds.parse().unwrap());

    let project = Project::new("");
    project.run(&["toolchain", "install"]).ok();
    let base = match value("--model") {
        Some(folder) => fs::canonicalize(folder).unwrap(),
        None if large => checkpoints::synthetic(&project.outside("synthetic")),
        None => checkpoints::smollm2(),
    };
    let models = Checkpoints::from(base, &project, large);
    let (peer, reference) = run_upstream(&project, &models.base);
    let mut bench = Bench { project, reference, base: models.base.clone(), rows: Vec::new() };
    let sizes: Vec<_> = (0..rounds).map(|_| bench.round(&models)).collect();

    println!("\n{:<32} {:>9} {:>9} {:>9} {:>9}", "case", "seconds", "CPU s", "own MB", "ratio");
    println!("{:<32} {:>9.3} {:>9.2}", "llm_convert.py, cold", peer.seconds, peer.cpu_seconds);
    for Row { name, costs } in &mut bench.rows {
        costs.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        let Cost { seconds, cpu_seconds, .. } = costs[costs.len() / 2];
        let memory = costs.iter().map(|cost| cost.own_memory).max().unwrap() / 1_000_000;
        let ratio = peer.seconds / seconds;
        println!("{name:<32} {seconds:>9.3} {cpu_seconds:>9.2} {memory:>9} {ratio:>8.1}x");
    }
    let (cache, bmodel) = sizes[0];
    println!(
        "\ncache after one variant: {} MB, {:.2}x the bmodel; upstream leaves {:.1}x",
        cache / 1_000_000,
        cache as f64 / bmodel as f64,
        size_of(bench.reference.parent().unwrap()) as f64 / bmodel as f64
    );
}

fn flags(seq_length: u32) -> Vec<String> {
    format!("-s {seq_length} -q w4bf16 -g 64 -c bm1684x").split(' ').map(String::from).collect()
}

/// Upstream's cost with an empty kernel cache, and its bmodel.
fn run_upstream(project: &Project, model: &Path) -> (Cost, PathBuf) {
    eprintln!("timing llm_convert.py");
    // Once for nothing, so that its Python is in the page cache as our toolchain is.
    upstream::succeed(upstream::command("python").args(["-c", "import torch, transformers"]));
    let (mut convert, out) = (upstream::command("llm_convert.py"), project.outside("upstream"));
    convert.arg("-m").arg(model).args(flags(SEQ_LENGTH)).arg("-o").arg(&out);
    convert.env("PPL_CACHE_PATH", project.outside("kernels")).current_dir(project.outside(""));
    let cost = measure(convert);
    (cost, Reference { dir: out }.file("bmodel"))
}

struct Bench {
    project: Project,
    base: PathBuf,
    /// Upstream's bmodel of `base`.
    reference: PathBuf,
    rows: Vec<Row>,
}

impl Bench {
    /// Measures each row once. Gives the sizes of the cache and of the bmodel after one variant.
    fn round(&mut self, Checkpoints { base, tuned, edited }: &Checkpoints) -> (u64, u64) {
        self.start_afresh();
        self.row("empty cache", base, SEQ_LENGTH, &[]);
        let sizes = (size_of(&self.project.cache), size_of(&self.project.path("out/m/m.bmodel")));
        if let Some(edited) = edited {
            // A file is trusted by its stamp only once it is two seconds old.
            std::thread::sleep(Duration::from_millis(2100));
            self.project.build(&[]).ran_only(&[]);
            self.row("nothing changed", base, SEQ_LENGTH, &[]);
            self.row("one tensor changed", edited, SEQ_LENGTH, &[]);
        }
        self.row("same shape, all weights changed", tuned, SEQ_LENGTH, &[]);
        let report = self.project.read("report.json");
        assert!(
            report.contains("\"linked\"") && !report.contains("\"compiled\""),
            "a fine-tune was compiled"
        );
        if edited.is_some() {
            self.row("another seq_length", base, OTHER_SEQ_LENGTH, &[]);
            self.start_afresh();
            self.row("empty cache, --no-link", base, SEQ_LENGTH, &["--no-link"]);
        }
        sizes
    }

    fn start_afresh(&self) {
        for folder in [self.project.cache.clone(), self.project.path("out")] {
            let _ = fs::remove_dir_all(folder);
        }
    }

    fn row(&mut self, name: &'static str, model: &Path, seq_length: u32, options: &[&str]) {
        eprintln!("timing mlkiln: {name}");
        let table = format!(
            "[llm.m]\nmodel = {model:?}\nseq_length = {seq_length}\nquantize = \"w4bf16\"\n"
        );
        if self.project.read("Build.toml") != table {
            self.project.write("Build.toml", table);
        }
        let cost = measure(
            self.project.command(&[&["build", "--report", "report.json"], options].concat()),
        );
        let expected = if (model, seq_length) == (&self.base, SEQ_LENGTH) {
            self.reference.clone()
        } else {
            Reference::of(model, &flags(seq_length)).file("bmodel")
        };
        upstream::assert_same_model(&self.project.path("out/m/m.bmodel"), &expected);
        match self.rows.iter_mut().find(|row| row.name == name) {
            Some(row) => row.costs.push(cost),
            None => self.rows.push(Row { name, costs: vec![cost] }),
        }
    }
}

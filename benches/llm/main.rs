//! mlkiln beside `llm_convert.py`, in one run: `cargo bench --bench llm -- [OPTIONS]`.
//!
//! Every bmodel of SmolLM2 that is timed is also compared with upstream's for the same checkpoint. At
//! real sizes upstream runs once at most, and pieces of the other bmodels are verified instead.
//!
//! ```text
//! --large        the shape of Qwen3-1.7B with random weights, instead of SmolLM2
//! --7b           the shape of Qwen2.5-7B, without upstream; it needs 29 GB of disk
//! --vision F     the shape of Qwen2.5-VL-3B (F is qwen2_5_vl) or Qwen3-VL-2B (qwen3_vl)
//! --layers N     with these three: so many layers
//! --tokens N     with these three: a vocabulary of so many tokens
//! --packer       only the packer's throughput, beside memcpy
//! --model DIR    this checkpoint instead of SmolLM2; it must be one bfloat16 file
//! --rounds N     how often mlkiln's rows are measured; the median is shown
//! ```

#![allow(clippy::unwrap_used)]

mod builds;
mod checkpoints;
mod measure;
mod packer;
mod real_sizes;
mod vision;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use mlkiln_testkit::Project;
use mlkiln_testkit::checkpoint::Model;
use mlkiln_testkit::upstream::{self, Reference};

use crate::builds::{build, flags, run_upstream, start_afresh};
use crate::checkpoints::Checkpoints;
use crate::measure::{Cost, size_of};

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
    let number = |flag, default| value(flag).map_or(default, |number| number.parse().unwrap());
    if has("--packer") {
        return packer::run();
    }
    let project = Project::new("");
    project.run(&["toolchain", "install"]).ok();
    let resized = |model: Model| Model {
        layers: number("--layers", model.layers),
        vocab: number("--tokens", model.vocab),
        ..model
    };
    if has("--large") {
        return real_sizes::beside_upstream(&project, &resized(real_sizes::qwen3_1_7b()));
    }
    if let Some(family) = value("--vision") {
        let mut model = vision::published(family);
        model.language = resized(model.language);
        return vision::beside_upstream(project, &model);
    }
    if has("--7b") {
        return real_sizes::alone(&project, &resized(real_sizes::qwen2_5_7b()));
    }

    let rounds = number("--rounds", 3);
    let base = match value("--model") {
        Some(folder) => fs::canonicalize(folder).unwrap(),
        None => checkpoints::smollm2(),
    };
    let models = Checkpoints::from(base, &project);
    let (peer, reference) = run_upstream(&project, &models.base, SEQ_LENGTH);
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
        start_afresh(&self.project);
        self.row("empty cache", base, SEQ_LENGTH, &[]);
        let sizes = (size_of(&self.project.cache), size_of(&self.project.path("out/m/m.bmodel")));
        // A file is trusted by its stamp only once it is two seconds old.
        std::thread::sleep(Duration::from_millis(2100));
        self.project.build(&[]).ran_only(&[]);
        self.row("nothing changed", base, SEQ_LENGTH, &[]);
        self.row("one tensor changed", edited, SEQ_LENGTH, &[]);
        self.row("same shape, all weights changed", tuned, SEQ_LENGTH, &[]);
        let report = self.project.read("report.json");
        assert!(
            report.contains("\"linked\"") && !report.contains("\"compiled\""),
            "a fine-tune was compiled"
        );
        self.row("another seq_length", base, OTHER_SEQ_LENGTH, &[]);
        start_afresh(&self.project);
        self.row("empty cache, --no-link", base, SEQ_LENGTH, &["--no-link"]);
        sizes
    }

    fn row(&mut self, name: &'static str, model: &Path, seq_length: u32, options: &[&str]) {
        eprintln!("timing mlkiln: {name}");
        let cost = build(&self.project, model, seq_length, options);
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

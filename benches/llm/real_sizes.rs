//! Checkpoints with the shapes of real models, and random weights.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use mlkiln_testkit::checkpoint::{Checkpoint, Fill, Model};
use mlkiln_testkit::{Project, upstream};

use crate::builds::{build, run_upstream, start_afresh};
use crate::measure::{Cost, measure, size_of};

pub const SEQ_LENGTH: u32 = 1024;
const OTHER_SEQ_LENGTH: u32 = 2048;
const GIB: f64 = (1u64 << 30) as f64;

pub fn qwen3_1_7b() -> Model {
    let widths = Model { hidden: 2048, ffn: 6144, heads: 16, kv_heads: 8, ..Model::tiny("qwen3") };
    Model { layers: 28, head_dim: 128, vocab: 151_936, tied: true, ..widths }
}

pub fn qwen2_5_7b() -> Model {
    let widths = Model { hidden: 3584, ffn: 18944, heads: 28, kv_heads: 4, ..Model::tiny("qwen2") };
    Model { layers: 28, head_dim: 128, vocab: 152_064, tied: false, ..widths }
}

/// Times each case of `model` once, beside one run of upstream and a copy of the checkpoint.
pub fn beside_upstream(project: &Project, model: &Model) {
    // Upstream's own files take most of it: about four times the checkpoint.
    require_disk(project, &model.checkpoint(), 6.0);
    let base = write(project, "base", model.checkpoint());
    let (peer, kept) = time_upstream(project, &base);
    let tuned = write(project, "tuned", Model { seed: 2, ..model.clone() }.checkpoint());
    print_header();
    print_row("llm_convert.py, cold", peer, None);

    // Upstream may have pushed the checkpoint out of the page cache; copying brings it back.
    copy(project, &base);
    print_row("cp of the checkpoint", copy(project, &base), Some(peer));
    print_row("empty cache", build(project, &base, SEQ_LENGTH, &[]), Some(peer));
    let bmodel = project.path("out/m/m.bmodel");
    upstream::assert_same_model(&bmodel, &kept);
    let cached = size_of(&project.cache);
    verify(project, "lm_head");

    // Like upstream's checkpoint and the first one, it is read from the page cache.
    copy(project, &tuned);
    print_row("a fine-tune", build(project, &tuned, SEQ_LENGTH, &[]), Some(peer));
    assert!(!project.read("report.json").contains("\"compiled\""), "a fine-tune was compiled");
    verify(project, &format!("block_cache_{}", model.layers - 1));

    let before = size_of(&project.cache);
    print_row("another seq_length", build(project, &tuned, OTHER_SEQ_LENGTH, &[]), Some(peer));
    let added = size_of(&project.cache) - before;
    verify(project, "block_0");
    let share = |bytes: u64| 100.0 * bytes as f64 / size_of(&bmodel) as f64;
    println!("\nthe first bmodel is the same model as upstream's, and its lm_head is verified");
    println!(
        "the cache after one variant: {} MB, {:.1}% of the bmodel",
        cached / 1_000_000,
        share(cached)
    );
    println!("another seq_length adds {:.2}% of its bmodel to the cache", share(added));

    start_afresh(project);
    let remote = project.outside("remote");
    fs::create_dir(&remote).unwrap();
    let options = ["--remote-required", "--remote-cache", &format!("file://{}", remote.display())];
    build(project, &base, SEQ_LENGTH, &options);
    let before = size_of(&remote);
    build(project, &base, OTHER_SEQ_LENGTH, &options);
    let sent = share(size_of(&remote) - before);
    println!("and {sent:.2}% to a remote that holds {} MB of the first", before / 1_000_000);
}

/// Times one cold build of `model`, and another length. Upstream is not run.
pub fn alone(project: &Project, model: &Model) {
    // The checkpoint, and at 0.4 of its size each the cache and the bmodel.
    require_disk(project, &model.checkpoint(), 1.9);
    let base = write(project, "base", model.checkpoint());
    print_header();
    print_row("empty cache", build(project, &base, SEQ_LENGTH, &[]), None);
    let bmodel = size_of(&project.path("out/m/m.bmodel"));
    let cached = size_of(&project.cache);
    // There may be no room for two bmodels.
    fs::remove_dir_all(project.path("out")).unwrap();
    print_row("another seq_length", build(project, &base, OTHER_SEQ_LENGTH, &[]), None);
    let sizes = [size_of(&base), bmodel, cached, size_of(&project.cache) - cached];
    let [checkpoint, bmodel, cached, added] = sizes.map(|bytes| bytes / 1_000_000);
    println!(
        "\nMB: checkpoint {checkpoint}, bmodel {bmodel}, cache {cached}, second length {added}"
    );
}

/// Upstream's cost and its bmodel. Its other files are removed, to make room for mlkiln's.
pub fn time_upstream(project: &Project, model: &Path) -> (Cost, PathBuf) {
    let (cost, reference) = run_upstream(project, model, SEQ_LENGTH);
    let kept = project.outside("upstream.bmodel");
    fs::rename(&reference, &kept).unwrap();
    fs::remove_dir_all(project.outside("upstream")).unwrap();
    (cost, kept)
}

/// Fails unless the disk has room for `checkpoint` so many `times`.
pub fn require_disk(project: &Project, checkpoint: &Checkpoint, times: f64) {
    let tensors = checkpoint.tensors.values();
    let weights: usize = tensors.map(|tensor| tensor.shape.iter().product::<usize>()).sum();
    let needed = times * 2.0 * weights as f64;
    let printed =
        upstream::succeed(Command::new("df").args(["-B1", "--output=avail"]).arg(&project.root));
    let free: f64 = printed.split_whitespace().last().unwrap().parse().unwrap();
    assert!(
        free >= needed,
        "this needs {:.0} GB of disk, and {:.0} are free",
        needed / 1e9,
        free / 1e9
    );
    println!("\n{} million weights", weights / 1_000_000);
}

pub fn write(project: &Project, name: &str, mut checkpoint: Checkpoint) -> PathBuf {
    eprintln!("writing the checkpoint `{name}`");
    checkpoint.tensors.values_mut().for_each(|tensor| tensor.fill = Fill::Quick);
    checkpoint.write(project.outside(name));
    project.outside(name)
}

/// The cost of reading and writing the checkpoint once.
pub fn copy(project: &Project, model: &Path) -> Cost {
    let mut command = Command::new("cp");
    command.args(["-r", "--reflink=never"]).arg(model).arg(project.outside("copy"));
    let cost = measure(command);
    fs::remove_dir_all(project.outside("copy")).unwrap();
    cost
}

/// Fails unless the real compiler gives the `piece` that the last build linked.
fn verify(project: &Project, piece: &str) {
    eprintln!("verifying {piece}");
    project.run(&["verify", &format!("m/{piece}"), "--no-emulator"]).ok().says("same");
}

pub fn print_header() {
    println!(
        "{:<24} {:>9} {:>9} {:>9} {:>12} {:>8}",
        "case", "seconds", "CPU s", "own GiB", "largest GiB", "ratio"
    );
}

pub fn print_row(name: &str, cost: Cost, peer: Option<Cost>) {
    let Cost { seconds, cpu_seconds, .. } = cost;
    let [own, largest] = [cost.own_memory, cost.largest_memory].map(|bytes| bytes as f64 / GIB);
    let ratio = peer.map(|peer| format!("{:.1}x", peer.seconds / seconds)).unwrap_or_default();
    println!("{name:<24} {seconds:>9.2} {cpu_seconds:>9.2} {own:>9.2} {largest:>12.2} {ratio:>8}");
}

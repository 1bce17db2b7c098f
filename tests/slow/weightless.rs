//! At the widths of Qwen3-0.6B, templates that were compiled without their weights give the bytes
//! that the real weights give: for each chip and mode.

use std::fs;

use mlkiln_testkit::Project;
use mlkiln_testkit::checkpoint::{Fill, Model};

/// The vocabulary of Qwen3.
const ALL_TOKENS: usize = 151_936;
/// A vocabulary that the real compiler takes in a moment, and that is still left out.
const FEW_TOKENS: usize = 8192;

fn write_model(project: &Project, dtype: &'static str, vocab: usize) {
    let widths = Model { hidden: 1024, ffn: 3072, heads: 16, kv_heads: 8, ..Model::tiny("qwen3") };
    let model = Model { layers: 1, head_dim: 128, tied: true, dtype, vocab, ..widths };
    let mut checkpoint = model.checkpoint();
    // Random bytes are quick to make, and without these bits they are small finite numbers.
    checkpoint.tensors.values_mut().for_each(|tensor| tensor.fill = Fill::Bits(0xBD));
    checkpoint.write(project.path("model"));
}

fn assert_linked_as_compiled(project: &Project, keys: &str) {
    let table = "[llm.m]\nmodel = 'model'\nseq_length = 256\nruntime = 'own'";
    project.write("Build.toml", format!("{table}\n{keys}\n"));
    let run = project.build(&[]);
    // A template that had all its weights says so in a note, as does a piece that was compiled.
    let noted = |id: &&str| run.node(id)["notes"].as_array().is_some_and(|notes| !notes.is_empty());
    assert!(!run.ran().iter().any(noted), "{keys}\n{}", run.stderr);
    assert_eq!(run.node("m/block_0:bmodel")["method"], "linked", "{keys}");
    let linked = fs::read(project.path("out/m/m.bmodel")).unwrap();
    assert_eq!(project.build(&["--no-link"]).node("m/block_0:bmodel")["method"], "compiled");
    assert!(linked == fs::read(project.path("out/m/m.bmodel")).unwrap(), "{keys}");
}

/// Every mode, with the group sizes, symmetry and `dynamic` shifted by `turn` from chip to chip.
fn every_mode(chip: &str, turn: usize) {
    let project = Project::new("");
    let groups = [(64, false), (128, true), (32, false), (64, true), (0, false)];
    let mut groups = groups.into_iter().cycle().skip(turn);
    for (half, dtype) in [("bf16", "bfloat16"), ("f16", "float16")] {
        write_model(&project, dtype, FEW_TOKENS);
        for (number, prefix) in (turn..).zip(["", "w8", "w4"]) {
            let dynamic = half == "f16" && number % 3 == 0;
            let mut keys =
                format!("chip = '{chip}'\nquantize = '{prefix}{half}'\ndynamic = {dynamic}");
            if !prefix.is_empty() {
                let (size, symmetric) = groups.next().expect("a cycle has no end");
                keys += &format!("\nq_group_size = {size}\nsymmetric = {symmetric}");
            }
            assert_linked_as_compiled(&project, &keys);
        }
    }
}

#[test]
fn every_mode_on_bm1684x() {
    every_mode("bm1684x", 0);
}

#[test]
fn every_mode_on_bm1688() {
    every_mode("bm1688", 1);
}

#[test]
fn every_mode_on_cv186x() {
    every_mode("cv186x", 2);
}

#[test]
fn every_mode_on_bm1684x2() {
    every_mode("bm1684x2", 3);
}

#[test]
fn every_mode_on_bm1690() {
    every_mode("bm1690", 0);
}

#[test]
fn a_whole_vocabulary_on_every_chip() {
    let project = Project::new("");
    write_model(&project, "bfloat16", ALL_TOKENS);
    for chip in ["bm1684x", "bm1688", "cv186x", "bm1684x2", "bm1690"] {
        assert_linked_as_compiled(&project, &format!("chip = '{chip}'\nquantize = 'w4bf16'"));
    }
}

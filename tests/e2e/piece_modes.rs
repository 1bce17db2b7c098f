//! `quantize_pieces` gives lm_head and chosen layers a mode of their own.

use std::fs;

use mlkiln_testkit::Project;
use mlkiln_testkit::checkpoint::{Checkpoint, Format, Model};

const W4: &str = "quantize = 'w4bf16'";

fn project(checkpoint: &Checkpoint, keys: &str) -> Project {
    let project = Project::new(&format!("[llm.m]\nmodel = 'model'\nseq_length = 64\n{keys}\n"));
    checkpoint.write(project.path("model"));
    project
}

fn size(project: &Project) -> u64 {
    fs::metadata(project.path("out/m/m.bmodel")).unwrap().len()
}

/// The bits of each matrix that the compiler quantised in a piece of an `only_mlir` target.
fn bits(project: &Project, piece: &str) -> String {
    let lowered = project.read(format!("out/m/mlir/{piece}/{piece}_tpu.mlir"));
    let products = lowered.lines().filter(|line| line.contains("\"tpu.A16MatMul\""));
    products.map(|line| &line.split_once("weight_bits = ").unwrap().1[..1]).collect()
}

#[test]
fn only_the_named_pieces_are_made_again_and_they_are_linked() {
    let model = Model { tied: true, vocab: 4096, ..Model::tiny("llama") };
    let project = project(&model.checkpoint(), &format!("{W4}\nquantize_pieces = {{}}"));
    project.build(&[]);
    let tied = size(&project);

    project.edit("Build.toml", "{}", "{ lm_head = 'w8bf16' }");
    let run = project.build(&[]);
    assert!(run.ran().iter().all(|id| id.starts_with("m/lm_head:") || *id == "m:combine"));
    assert_eq!(run.node("m/lm_head:bmodel")["method"], "linked");
    // The head cannot share the embedding's table, and has a byte and a little for each weight.
    let weights = (model.vocab * model.hidden) as u64;
    assert!((weights..weights * 11 / 10).contains(&(size(&project) - tied)));

    project.edit("Build.toml", " }", ", block_1 = 'w8bf16' }");
    let run = project.build(&[]);
    let pieces: Vec<_> = run.ran().into_iter().filter(|id| id.ends_with(":bmodel")).collect();
    assert_eq!(pieces, ["m/block_1:bmodel", "m/block_cache_1:bmodel"]);
    project.run(&["verify", "--no-emulator", "m/lm_head"]).ok();
}

#[test]
fn a_name_beats_a_pattern_and_a_narrow_pattern_beats_a_wide_one() {
    let checkpoint = Model::tiny("llama").checkpoint();
    for (pieces, block, head) in [
        ("block_0 = 'bf16', '*' = 'w8bf16'", "", "8"),
        ("'*' = 'w4bf16', 'block_*' = 'w8bf16'", "8888888", "4"),
        ("'block_[0]' = 'bf16', block_0 = 'W8BF16'", "8888888", ""),
    ] {
        let keys = format!("{W4}\nonly_mlir = true\nquantize_pieces = {{ {pieces} }}");
        let project = project(&checkpoint, &keys);
        project.build(&[]);
        let found = ["block_0", "block_cache_0", "lm_head"].map(|piece| bits(&project, piece));
        assert_eq!(found, [block, block, head], "{pieces}");
    }
}

#[test]
fn a_range_counts_layers_and_not_digits() {
    let checkpoint = Model { layers: 12, ..Model::tiny("llama") }.checkpoint();
    let project = project(&checkpoint, &format!("{W4}\nquantize_pieces = {{}}"));
    let pieces = ["m/block_1", "m/block_10"];
    project.build(&pieces);
    project.edit("Build.toml", "{}", "{ 'block_[10-20]' = 'w8bf16' }");
    let run = project.build(&pieces);
    let linked: Vec<_> = run.ran().into_iter().filter(|id| id.ends_with(":bmodel")).collect();
    assert_eq!(linked, ["m/block_10:bmodel"]);
}

#[test]
fn what_a_quantised_checkpoint_left_in_floats_can_be_quantised() {
    let float = Model { layers: 1, ..Model::tiny("llama") };
    let mut checkpoint = Model { format: Format::Gptq { bits: 4 }, ..float.clone() }.checkpoint();
    checkpoint.tensors.retain(|name, _| !name.contains("down_proj"));
    let down = float.checkpoint().tensors.into_iter().filter(|entry| entry.0.contains("down_proj"));
    checkpoint.tensors.extend(down);
    let project = project(&checkpoint, "only_mlir = true\nquantize_pieces = {}");
    project.build(&[]);
    assert_eq!([bits(&project, "block_0"), bits(&project, "lm_head")], ["444444", ""]);
    project.edit("Build.toml", "{}", "{ '*' = 'w8bf16' }");
    project.build(&[]);
    assert_eq!([bits(&project, "block_0"), bits(&project, "lm_head")], ["4444448", "8"]);
    project.edit("Build.toml", "only_mlir = true", "");
    project.run(&["verify", "--no-emulator", "m/block_cache_0"]).ok();
}

#[test]
fn a_quantised_head_compiles_whatever_the_size_of_the_vocabulary() {
    for vocab in [523, 544] {
        let model = Model { layers: 1, vocab, ..Model::tiny("llama") };
        let keys = format!("{W4}\nchip = 'bm1688'\nquantize_pieces = {{ lm_head = 'w8bf16' }}");
        project(&model.checkpoint(), &keys).build(&["m/lm_head"]);
    }
}

#[test]
fn a_mode_that_cannot_be_carried_out_is_refused() {
    let float = Model::tiny("llama").checkpoint();
    let gptq = Model { format: Format::Gptq { bits: 4 }, ..Model::tiny("llama") }.checkpoint();
    let narrow = "quantize = 'bf16'\nq_group_size = 96";
    let bridged = "quantize = 'bf16'\nfrontend = 'upstream'";
    for (checkpoint, keys, pieces, message) in [
        (&float, W4, "block_2 = 'bf16'", "`block_0` to `block_1`"),
        (&float, W4, "'layer*' = 'bf16'", "`layer*` in `quantize_pieces` matches no piece"),
        (&float, W4, "'block_[10-20]' = 'bf16'", "matches no piece"),
        (&float, W4, "'block_[1-0]' = 'bf16'", "matches no piece"),
        (&float, W4, "block_cache_1 = 'bf16'", "write `block_1`"),
        (&float, W4, "embedding = 'w8bf16'", "stays in 16 bits"),
        (&float, W4, "'block_[0' = 'bf16'", "is no pattern"),
        (&float, W4, "lm_head = 'int8'", "w8bf16"),
        (&float, W4, "lm_head = 'w8f16'", "write \"w8bf16\""),
        (&float, W4, "'b*' = 'bf16', '{block_0,lm_head}' = 'w8bf16'", "block_0 different modes"),
        (&float, narrow, "lm_head = 'w8bf16'", "groups of 96 do not divide its width 256"),
        (&float, bridged, "lm_head = 'w8bf16'", "needs the Rust front end"),
        (&gptq, "", "block_0 = 'w8bf16'", "block_0 is already quantised"),
    ] {
        let keys = format!("{keys}\nquantize_pieces = {{ {pieces} }}");
        project(checkpoint, &keys).run(&["plan"]).exits(2).says(message);
    }
}

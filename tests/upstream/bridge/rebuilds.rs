//! A bridged model rebuilds only what a change reaches, and starts Python only for that.

use std::fs;

use mlkiln_testkit::checkpoint::edit_tensor;
use mlkiln_testkit::files_below;
use serde_json::json;

use super::{PYTHON, assert_as_upstream, bmodel, project, ran, table};

const WEIGHTS: &str = "qwen3_vl/model.safetensors";

#[test]
fn the_vision_tower_and_the_layers_leave_each_other_alone() {
    let keys = json!({"quantize": "w4bf16", "max_pixels": "128,128"});
    let project = project(&["qwen3_vl"], &table("m", "qwen3_vl", &keys));
    project.build(&[]).says(PYTHON);
    assert_as_upstream(&project, "m", "qwen3_vl", &keys);

    let again = project.build(&[]).ran_only(&[]);
    assert!(!again.stderr.contains(PYTHON));
    let moved = project.sibling(
        "moved",
        &project.read("Build.toml").replace("qwen3_vl", "../my projèct/qwen3_vl"),
    );
    assert!(!moved.build(&[]).ran_only(&[]).stderr.contains(PYTHON));

    edit_tensor(project.path(WEIGHTS), "model.language_model.layers.0.mlp.up_proj.weight");
    let run = project.build(&[]);
    assert_eq!(ran(&run, "m", "convert"), ["block_0"]);
    assert_eq!(ran(&run, "m", "bmodel"), ["block_0", "block_cache_0"]);

    edit_tensor(project.path(WEIGHTS), "model.visual.blocks.1.attn.proj.weight");
    let run = project.build(&[]);
    assert_eq!([ran(&run, "m", "convert"), ran(&run, "m", "bmodel")], [["vit"], ["vit"]]);

    project.edit("Build.toml", "128,128", "128,256");
    let run = project.build(&[]);
    assert_eq!([ran(&run, "m", "convert"), ran(&run, "m", "bmodel")], [["vit"], ["vit"]]);

    // A setting that a generator sees only through the converter's state.
    project.edit("qwen3_vl/config.json", "\"rms_norm_eps\": 1e-06", "\"rms_norm_eps\": 1e-05");
    let run = project.build(&["m/block_1:mlir"]);
    assert_eq!([ran(&run, "m", "convert"), ran(&run, "m", "mlir")], [["block_1"], ["block_1"]]);
}

#[test]
fn weights_that_the_cache_lost_are_converted_again() {
    let keys = json!({"quantize": "bf16", "frontend": "upstream"});
    let project = project(&["qwen3"], &table("m", "qwen3", &keys));
    project.build(&["m/lm_head:mlir"]);
    let is_matrix = |file: &&std::path::PathBuf| file.metadata().unwrap().len() == 512 * 256 * 2;
    let files = files_below(&project.cache);
    assert_eq!(
        files.iter().filter(is_matrix).map(|file| fs::remove_file(file).unwrap()).count(),
        2
    );

    let run = project.build(&["m/lm_head"]);
    assert_eq!(ran(&run, "m", "convert"), ["ends"]);
    assert_eq!(ran(&run, "m", "bmodel"), ["lm_head"]);
    assert!(!bmodel(&project, "m").exists());
}

//! A bridged model rebuilds only what a change reaches, and starts Python only for that.

use std::fs;
use std::process::Command;

use mlkiln_testkit::checkpoint::{Model, edit_tensor};
use mlkiln_testkit::{files_below, upstream};
use serde_json::json;

use super::{PYTHON, assert_as_upstream, bmodel, edit_config, project, ran, table};

const WEIGHTS: &str = "qwen3_vl/model.safetensors";

#[test]
fn the_vision_tower_and_the_layers_leave_each_other_alone() {
    let keys = json!({"quantize": "w4bf16", "max_pixels": "128,128", "frontend": "upstream"});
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
    assert_eq!([ran(&run, "m", "mlir"), ran(&run, "m", "bmodel")], [["vit"], ["vit"]]);

    project.edit("qwen3_vl/config.json", "\"rms_norm_eps\": 1e-06", "\"rms_norm_eps\": 1e-05");
    let run = project.build(&["m/block_1:mlir"]);
    assert_eq!([ran(&run, "m", "convert"), ran(&run, "m", "mlir")], [["block_1"], ["block_1"]]);
}

/// Makes the blocks take their epsilon from config.json and the command line themselves, past every
/// attribute of the converter.
const READS_BY_ANOTHER_PATH: &str = r#"
def _gen_block_mlir(self, layer, generate=LlmConverter.gen_block_mlir):
    import json, sys
    with open(self.model_path + "/config.json") as file:
        self.rms_norm_eps = json.load(file)["own_eps"] * (2 if "--audio_length=7" in sys.argv else 1)
    generate(self, layer)
LlmConverter.gen_block_mlir = _gen_block_mlir
"#;

#[test]
fn a_group_follows_config_json_and_the_flags_however_the_converter_reads_them() {
    let keys = json!({"quantize": "bf16", "frontend": "upstream"});
    let toolchain = "[toolchain]\ntpu_mlir = '../tpu_mlir'\n";
    let project = project(&[], &(toolchain.to_owned() + &table("m", "model", &keys)));
    let copy = project.outside("tpu_mlir");
    upstream::succeed(Command::new("cp").arg("-r").arg(upstream::package()).arg(&copy));
    let converter = copy.join("python/llm/LlmConverter.py");
    fs::write(&converter, fs::read_to_string(&converter).unwrap() + READS_BY_ANOTHER_PATH).unwrap();
    Model::tiny("llama").write(project.path("model"));

    let remade = |eps: f64, flags: &[&str]| {
        edit_config(&project, "model", |config| config["own_eps"] = json!(eps));
        let run = project.build(&[&["m/block_0:mlir", "m/lm_head:mlir"], flags].concat());
        ran(&run, "m", "mlir").join(" ")
    };
    assert_eq!(remade(1e-3, &[]), "block_0 lm_head");
    assert_eq!(remade(3e-3, &[]), "block_0");
    assert_eq!(remade(3e-3, &["--set", "audio_length=7"]), "block_0");
}

#[test]
fn queries_start_no_python_and_a_piece_can_be_named_on_a_cold_cache() {
    let keys = json!({"quantize": "bf16", "frontend": "upstream"});
    let project = project(&[], &table("m", "model", &keys));
    Model::tiny("llama").write(project.path("model"));
    for query in ["plan", "list", "explain", "graph"] {
        let run = project.run(&[query]).ok();
        assert!(!run.stderr.contains(PYTHON), "{query}: {}", run.stderr);
    }
    project.run(&["plan"]).ok().says("not known");

    let run = project.build(&["m/lm_head:mlir"]).says(PYTHON);
    run.ran_only(&["m/ends:convert", "m/lm_head:mlir", "m:pieces", "m:survey"]);
    let plan = project.run(&["plan", "--json"]).ok();
    assert!(plan.stdout.contains("m/block_1:convert") && !plan.stderr.contains(PYTHON));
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

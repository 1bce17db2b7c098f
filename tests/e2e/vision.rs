//! Qwen's vision models, with no Python. tests/upstream/vision.rs holds them against upstream and
//! transformers.

use std::fs;

use mlkiln_testkit::checkpoint::vision::{VisionModel, rename};
use mlkiln_testkit::checkpoint::{Checkpoint, Fill, Format, Model, edit_tensor};
use mlkiln_testkit::{Project, Run, tokenizer};
use serde_json::{Value, json};

const WEIGHTS: &str = "model/model.safetensors";
const BMODEL: &str = "out/m/m.bmodel";

/// A model of `family` with one layer in its language half.
fn model(family: &str) -> VisionModel {
    let tiny = VisionModel::tiny(family);
    VisionModel { language: Model { layers: 1, tied: true, ..tiny.language }, ..tiny }
}

/// The target `m`, for images of 64 patches.
fn project(checkpoint: &Checkpoint) -> Project {
    let side = if checkpoint.config["model_type"] == "qwen3_vl" { 128 } else { 112 };
    let keys = format!("seq_length = 32\nquantize = 'w4bf16'\nmax_pixels = [{side}, {side}]");
    let project = Project::new(&format!("[llm.m]\nmodel = 'model'\n{keys}\n"));
    write(&project, checkpoint);
    project.with_env("MLKILN_PYTHON", "/nowhere")
}

fn write(project: &Project, checkpoint: &Checkpoint) {
    checkpoint.write(project.path("model"));
    tokenizer::write(project.path("model"));
}

fn bmodel(project: &Project) -> Vec<u8> {
    fs::read(project.path(BMODEL)).unwrap()
}

/// Asserts that only the tower was made again, and that it was linked.
#[track_caller]
fn linked_the_tower(run: Run) {
    let run = run.ran_only(&["m/vit:mlir", "m/vit:weights", "m/vit:bmodel", "m:combine"]);
    assert_eq!(run.node("m/vit:bmodel")["method"], "linked");
}

/// The steps share one project, since its compiles are most of the time.
#[test]
fn a_qwen2_5_vl_is_built_tuned_and_run() {
    let mut checkpoint = model("qwen2_5_vl").checkpoint();
    let project = project(&checkpoint);
    project.run(&["plan"]).ok().says("has no preprocessor_config.json");
    project.write("model/preprocessor_config.json", "{}");
    assert!(!project.build(&[]).stderr.contains("preprocessor_config.json"));
    assert_eq!(project.read("out/m/config/preprocessor_config.json"), "{}");
    project.build(&[]).ran_only(&[]);
    the_estimate_counts_the_tower(&project);

    pin_values(&mut checkpoint);
    the_layout_of_transformers_5_gives_the_same_model(&project, checkpoint.clone());
    write(&project, &checkpoint);
    edit_tensor(project.path(WEIGHTS), "visual.blocks.1.attn.qkv.weight");
    linked_the_tower(project.build(&[]));
    write(&project, &checkpoint);
    an_adapter_reaches_both_halves(&project, checkpoint);
    the_language_half_runs(&project);
}

#[test]
fn a_fine_tuned_qwen3_vl_starts_no_compiler() {
    let base = model("qwen3_vl");
    let project = project(&base.checkpoint());
    project.build(&[]);
    the_estimate_counts_the_tower(&project);
    edit_tensor(project.path(WEIGHTS), "model.visual.deepstack_merger_list.0.norm.bias");
    linked_the_tower(project.build(&[]));

    let tuned = VisionModel { language: Model { seed: 2, ..base.language }, ..base };
    write(&project, &tuned.checkpoint());
    let run = project.build(&[]);
    assert!(run.ran().contains(&"m/vit:bmodel") && run.ran().contains(&"m/block_0:bmodel"));
    assert!(run.ran().iter().all(|id| run.node(id)["method"] != "compiled"), "{}", run.stderr);
    project.run(&["verify", "m/vit", "--no-emulator"]).ok().says("same");

    project.edit("Build.toml", "[128, 128]", "[128, 256]");
    project.run(&["explain", "m/vit"]).ok().says("max_pixels");
    project.build(&["m/vit:mlir", "m/block_0"]).ran_only(&["m/vit:mlir"]);
    the_language_half_runs(&project);
}

fn the_estimate_counts_the_tower(project: &Project) {
    let figures = project.run(&["estimate", "--json"]).ok().json();
    let ratio =
        figures["targets"]["m"]["bmodel_bytes"].as_f64().unwrap() / bmodel(project).len() as f64;
    assert!((ratio - 1.0).abs() < 0.02, "{ratio}");
}

/// Makes the values of the tensors independent of their names.
fn pin_values(checkpoint: &mut Checkpoint) {
    for (name, tensor) in checkpoint.tensors.clone() {
        checkpoint.add(&name, tensor.dtype, &tensor.shape, Fill::Bytes(checkpoint.bytes(&name)));
    }
}

fn the_layout_of_transformers_5_gives_the_same_model(
    project: &Project,
    mut checkpoint: Checkpoint,
) {
    rename(&mut checkpoint, "model.", "model.language_model.");
    rename(&mut checkpoint, "visual.", "model.visual.");
    let mut text = checkpoint.config.take();
    let mut take = |key| text.as_object_mut().unwrap().remove(key).unwrap();
    let [tower, dtype, theta, rope] =
        ["vision_config", "torch_dtype", "rope_theta", "rope_scaling"].map(&mut take);
    text["model_type"] = json!("qwen2_5_vl_text");
    text["rope_parameters"] = json!({"rope_type": "default", "rope_theta": theta, "mrope_section": rope["mrope_section"]});
    checkpoint.config = json!({"model_type": "qwen2_5_vl", "dtype": dtype, "text_config": text, "vision_config": tower});
    write(project, &checkpoint);
    project.build(&[]).ran_only(&["m:config"]);
}

/// The adapter has transformers 5's names, and a pattern for them. Each LoRA adds a half to a matrix of
/// ones, or of minus ones in its first row.
fn an_adapter_reaches_both_halves(project: &Project, mut checkpoint: Checkpoint) {
    let filled = |first: f32, others: f32, [rows, columns]: [usize; 2]| {
        let value = |at| half::bf16::from_f32(if at < columns { first } else { others });
        Fill::Bytes((0..rows * columns).flat_map(|at| value(at).to_le_bytes()).collect())
    };
    let mut adapter = checkpoint.clone();
    adapter.tensors.clear();
    adapter.config = json!({"peft_type": "LORA", "r": 1, "lora_alpha": 1,
                            "target_modules": r"model\.(visual|language_model)\..*(0\.attn\.qkv|q_proj)"});
    let mut merged = checkpoint.clone();
    for (old, new) in [
        ("visual.blocks.0.attn.qkv", "model.visual.blocks.0.attn.qkv"),
        ("model.layers.0.self_attn.q_proj", "model.language_model.layers.0.self_attn.q_proj"),
    ] {
        let name = format!("{old}.weight");
        let shape @ [rows, columns] = checkpoint.tensors[&name].shape[..].try_into().unwrap();
        checkpoint.add(&name, "BF16", &shape, filled(-1.0, 1.0, shape));
        merged.add(&name, "BF16", &shape, filled(-0.5, 1.5, shape));
        for (letter, value, shape) in [("A", 1.0, [1, columns]), ("B", 0.5, [rows, 1])] {
            let name = format!("base_model.model.{new}.lora_{letter}.weight");
            adapter.add(&name, "BF16", &shape, filled(value, value, shape));
        }
    }
    adapter.write(project.path("lora"));
    fs::remove_file(project.path("lora/tokenizer_config.json")).unwrap();
    for (from, to) in
        [("config.json", "adapter_config.json"), ("model.safetensors", "adapter_model.safetensors")]
    {
        fs::rename(project.path("lora").join(from), project.path("lora").join(to)).unwrap();
    }
    let original = fs::read(project.path(WEIGHTS)).unwrap();
    write(project, &merged);
    project.build(&[]);
    let expected = bmodel(project);
    write(project, &checkpoint);
    let run = project.build(&["--set", "adapter=lora"]);
    assert_eq!(run.node("m/vit:bmodel")["method"], "linked");
    assert!(bmodel(project) == expected, "{}", run.stderr);
    project.write(WEIGHTS, original);

    // Neither an adapter nor the settings for videos make up for the image processor's.
    let [image, video] =
        ["", "video_"].map(|of| project.path(format!("model/{of}preprocessor_config.json")));
    fs::rename(&image, &video).unwrap();
    project.run(&["plan", "--set", "adapter=lora"]).ok().says("has no preprocessor_config.json");
    fs::rename(video, image).unwrap();
}

fn the_language_half_runs(project: &Project) {
    project.edit(
        "Build.toml",
        "seq_length",
        "eval = { text = 'text.txt', tokens = 64 }\nseq_length",
    );
    project.write("Build.toml", project.read("Build.toml").replace("[128, 256]", "[128, 128]"));
    project
        .write("text.txt", "The kiln is fired at dawn, and by noon the glaze has run. ".repeat(4));
    let kl = |more: &[&str]| {
        let run = project.run(&[&["eval", "--json"], more].concat()).ok();
        run.json()["targets"]["m"]["kl"].as_f64().unwrap()
    };
    let calibrated = kl(&["--set", "calibration_text=text.txt", "--set", "calibration_tokens=128"]);
    assert!(calibrated < kl(&[]) && calibrated > 0.0);
    let answer = project.run(&["run", "m", "--prompt", "Why?", "--max-tokens", "3", "--json"]).ok();
    assert_eq!(answer.json()["tokens"].as_array().unwrap().len(), 3);
    project.run(&["run", "m", "--prompt", "Why?", "-i", "cat.png"]).exits(2).says("runs no tower");
}

#[test]
fn a_setting_for_a_tower_that_the_model_lacks_is_named() {
    let plan = |checkpoint: Checkpoint| {
        let run = project(&checkpoint).run(&["plan", "--set", "audio_length=30"]).ok();
        run.says("`audio_length` changes nothing").stderr.matches("`max_pixels` changes").count()
    };
    assert_eq!(plan(Model::tiny("qwen2").checkpoint()), 1);
    assert_eq!(plan(model("qwen2_5_vl").checkpoint()), 0);
}

#[test]
fn what_would_be_another_model_is_refused_by_name() {
    let refused = |family, edit: &dyn Fn(&mut Checkpoint), expected: &str| {
        let mut checkpoint = model(family).checkpoint();
        edit(&mut checkpoint);
        assert_ne!(project(&checkpoint).run(&["plan"]).says(expected).status, 0);
    };
    let set = |family, path: &str, value: Value, expected| {
        let (object, key) = path.rsplit_once('/').unwrap();
        refused(
            family,
            &|it| it.config.pointer_mut(object).unwrap()[key] = value.clone(),
            expected,
        );
    };
    set("qwen2_5_vl", "/rope_scaling/mrope_section", json!([8, 12]), "`mrope_section` is [8,12]");
    set("qwen2_5_vl", "/rope_scaling/mrope_section", json!([8, 8, 8]), "the 32 frequencies");
    set("qwen2_5_vl", "/vision_config/hidden_act", json!("mish"), "in `vision_config`");
    set("qwen2_5_vl", "/vision_config/out_hidden_size", json!(64), "`out_hidden_size` is 64");
    set("qwen2_5_vl", "/vision_config/num_heads", json!(3), "each of 3 heads");
    set("qwen2_5_vl", "/vision_config/depth", json!(1), "visual.blocks.1.attn.proj.bias");
    set("qwen2_5_vl", "/vision_config/spatial_merge_size", json!(3), "multiples of 42");
    let split = project(&model("qwen3_vl").checkpoint()).run(&["plan", "--set", "num_device=2"]);
    split.exits(2).says("a vision tower on several devices");
    set("qwen3_vl", "/text_config/rope_scaling/own", json!(1), "`own` is not known");
    set("qwen3_vl", "/text_config/is_causal", json!(false), "`is_causal` is false");
    set("qwen3_vl", "/text_config", Value::Null, "`text_config` is missing");
    set(
        "qwen3_vl",
        "/vision_config/deepstack_visual_indexes",
        json!([7]),
        "deepstack_merger_list.0",
    );
    refused(
        "qwen3_vl",
        &|it| drop(it.tensors.remove("model.visual.merger.norm.bias")),
        "merger.norm.bias",
    );
}

#[test]
fn a_tower_in_floats_is_native_beside_packed_layers_and_a_packed_one_is_bridged() {
    let float = model("qwen2_5_vl");
    let mut checkpoint =
        VisionModel { language: Model { format: Format::Awq, ..float.language }, ..float }
            .checkpoint();
    let front_end = |checkpoint: &Checkpoint| {
        project(checkpoint).run(&["inspect", "--json", "model"]).json()["frontend"].clone()
    };
    assert_eq!(front_end(&checkpoint), "native");
    checkpoint.add("visual.blocks.0.attn.proj.qweight", "I32", &[160, 20], Fill::Bits(0xff));
    assert_eq!(front_end(&checkpoint), "upstream");
}

/// Upstream differs in both.
#[test]
fn a_tower_has_its_own_epsilon_and_each_tapped_layer_its_own_merger() {
    let tower = |checkpoint: &Checkpoint| {
        let project = project(checkpoint);
        project.build(&["m/vit:mlir"]);
        project.read("out/m/pieces/vit/mlir/vit.mlir")
    };
    let mut checkpoint = model("qwen2_5_vl").checkpoint();
    let usual = tower(&checkpoint);
    checkpoint.config["rms_norm_eps"] = json!(1e-5);
    assert_eq!(tower(&checkpoint), usual);

    let text = tower(&VisionModel { special_layers: vec![1, 0], ..model("qwen3_vl") }.checkpoint());
    let line = |name: &str| text.lines().find(|line| line.contains(name)).unwrap();
    let first_layer = line("blocks.0.mlp.linear_fc2.add").split_whitespace().next().unwrap();
    assert!(line("merger_list.1.linear_fc1.preshape").contains(&format!("({first_layer})")));
}

//! Where upstream's converters fail or give a wrong model, the bridge corrects them or refuses.

use mlkiln_testkit::checkpoint::{Fill, Format, Model};
use mlkiln_testkit::upstream::{self, Reference};
use serde_json::json;

use super::{bmodel, edit_config, flags, project, ran, table};

/// Makes the one edit that upstream needs for gemma3, just before it checks the module.
const FOUR_PADS: &str = r#"
import pathlib, subprocess
run = subprocess.run
def edit_and_run(command, **options):
    if "--shape-infer" in command and "vit.mlir" in command:
        path = pathlib.Path("vit/vit.mlir")
        path.write_text(path.read_text().replace("pads = [0, 0, 0, 0, 0, 0, 0, 0]", "pads = [0, 0, 0, 0]"))
    return run(command, **options)
subprocess.run = edit_and_run
"#;

const BRIDGED: &str = "frontend = 'upstream'\n";

#[test]
fn an_untied_phi3_keeps_its_final_norm() {
    let keys = json!({"quantize": "w4bf16"});
    let tables = table("tied", "phi3_tied", &keys) + &table("untied", "phi3", &keys);
    let project = project(&["phi3_tied", "phi3"], &tables);
    project.build(&["tied"]).says("the rope is a table");
    // The two checkpoints differ in lm_head alone, and upstream keeps the tied one's norm.
    let run = project.build(&["untied"]).says("the final norm is applied");
    assert_eq!(ran(&run, "untied", "bmodel"), ["lm_head"]);

    let history = project.try_build(&["tied", "--set", "use_history_kv=true"]);
    history.exits(1).says("cannot make block_").says("`use_history_kv`");
}

#[test]
fn a_gguf_file_is_the_model_that_it_was_made_from() {
    let keys = json!({"quantize": "w4bf16"});
    let tables = table("original", "llama", &keys) + &table("gguf", "gguf_llama", &keys) + BRIDGED;
    let project = project(&["llama", "gguf_llama"], &tables);
    edit_config(&project, "llama", |config| config["rms_norm_eps"] = json!(1e-5));
    project.build(&[]).says("lm_head is output.weight").says("epsilon").says("query and key rows");
    upstream::assert_same_model(&bmodel(&project, "gguf"), &bmodel(&project, "original"));
}

#[test]
fn rope_settings_and_modes_that_upstream_passes_over_are_carried_out() {
    let keys = json!({"quantize": "w4bf16", "q_group_size": 32});
    let mut tables = table("native", "llama", &keys)
        + &table("yarn", "yarn", &keys)
        + "[llm.yarn.variant.bridged]\nfrontend = 'upstream'\n";
    let changes = ["linear", "rope_freqs", "mixed", "unpacked"];
    for change in changes {
        tables += &table(change, &format!("./gguf_llama/gguf_llama.gguf.{change}.gguf"), &keys);
        tables += BRIDGED;
    }
    let project = project(&["llama", "gguf_llama"], &tables);
    for change in changes {
        let file = project.path("gguf_llama/gguf_llama.gguf");
        let mut python = upstream::command("python");
        upstream::succeed(python.args(["-c", include_str!("edit_gguf.py")]).arg(file).arg(change));
    }
    edit_config(&project, "llama", |config| {
        config["rms_norm_eps"] = json!(1e-5);
        config["rope_parameters"] = json!({"rope_type": "linear", "factor": 4.0});
    });
    let mut yarn = Model::tiny("llama").checkpoint();
    yarn.config["rope_parameters"] = json!({"rope_type": "yarn", "factor": 4.0});
    yarn.write(project.path("yarn"));

    let twins = [
        ["linear", "native"],
        ["rope_freqs", "native"],
        ["mixed", "unpacked"],
        ["yarn.bridged", "yarn"],
    ];
    let mut goals: Vec<_> =
        twins.as_flattened().iter().map(|target| format!("{target}/block_0")).collect();
    goals.push("rope_freqs:tensors".to_owned());
    project
        .build(&goals.iter().map(String::as_str).collect::<Vec<_>>())
        .says("2 of 2 layers are quantised again");
    for pair in twins {
        let [ours, twin] = pair.map(|target| {
            project.path(format!("out/{target}/pieces/block_0/bmodel/block_0.bmodel"))
        });
        upstream::assert_same_model(&ours, &twin);
    }
}

#[test]
fn an_untied_quantised_gguf_file_has_an_lm_head_of_its_own() {
    let keys = json!({"quantize": "w8bf16", "frontend": "upstream"});
    let tables = table("tied", "gguf_tied_q8_0", &keys) + &table("untied", "gguf_q8_0", &keys);
    let project = project(&["gguf_tied_q8_0", "gguf_q8_0"], &tables);
    project.build(&["tied/embedding:mlir", "tied/lm_head:mlir"]);
    let run = project.build(&["untied/embedding:mlir", "untied/lm_head:mlir", "untied:tensors"]);
    assert_eq!(ran(&run, "untied", "mlir"), ["lm_head"]);
    project.try_build(&["tied", "--set", "quantize=auto"]).exits(1).says("set `quantize`");
}

#[test]
fn gemma3_builds_with_the_rope_base_of_its_local_layers() {
    let keys = json!({"quantize": "w4bf16"});
    let project = project(&["gemma3"], &table("m", "gemma3", &keys));
    project.build(&[]).says("rope_local_base_freq");
    // Both layers are local, and upstream knows only the one base.
    edit_config(&project, "gemma3", |config| config["text_config"]["rope_theta"] = json!(1e4));
    project.write("patch/sitecustomize.py", FOUR_PADS);
    let reference =
        Reference::made_by(&project.path("gemma3"), &flags(&keys), FOUR_PADS, |mut convert, _| {
            upstream::succeed(convert.env("PYTHONPATH", project.path("patch")));
        });
    upstream::assert_same_model(&bmodel(&project, "m"), &reference.file("bmodel"));

    edit_config(&project, "gemma3", |config| config["text_config"]["sliding_window"] = json!(64));
    project.try_build(&[]).exits(1).says("seq_length of at most 64");
}

#[test]
fn qwens_towers_follow_transformers_or_are_refused() {
    let keys = json!({"quantize": "bf16", "frontend": "upstream", "only_mlir": true});
    let names = ["qwen2_5_vl", "qwen3_vl"];
    let project = project(&names, &names.map(|name| table(name, name, &keys)).concat());
    edit_config(&project, "qwen2_5_vl", |config| {
        config["text_config"]["rms_norm_eps"] = json!(0.01);
        config["vision_config"].as_object_mut().unwrap().remove("in_chans");
    });
    edit_config(&project, "qwen3_vl", |config| {
        config["vision_config"]["deepstack_visual_indexes"] = json!([1, 0]);
    });
    let run = project.try_build(&["--keep-going", "--set", "max_pixels=[224,224]"]);
    run.exits(1).says("have their own epsilon").says("would sort deepstack_visual_indexes");
    let has_it = |piece| {
        project
            .read(format!("out/qwen2_5_vl/mlir/{piece}/{piece}.mlir"))
            .contains("eps = 1.000000e-02")
    };
    assert!(has_it("block_0") && !has_it("vit"));
}

#[test]
fn an_audio_model_builds_though_upstream_cannot_make_its_converter() {
    let project = project(&["qwen3_asr"], &table("m", "qwen3_asr", &json!({"quantize": "w4bf16"})));
    project.build(&["m/audio", "m:tensors"]);
    let piece =
        project.run(&["inspect", "--json", "out/m/pieces/audio/bmodel/audio.bmodel"]).ok().json();
    assert_eq!(piece["nets"][0]["stages"][0]["outputs"][0]["shape"], json!([1, 13, 256]));
}

#[test]
fn a_tensor_that_no_generator_reads_stops_the_build() {
    let keys = json!({"quantize": "w4bf16", "frontend": "upstream"});
    let project = project(&[], &table("m", "model", &keys));
    let mut checkpoint = Model::tiny("llama").checkpoint();
    checkpoint.add("model.layers.1.gate.weight", "BF16", &[256], Fill::Bytes(vec![0; 512]));
    checkpoint.write(project.path("model"));
    let run = project
        .try_build(&[])
        .exits(1)
        .says("no piece reads the tensor model.layers.1.gate.weight");
    assert!(!bmodel(&project, "m").exists() && !run.ran().contains(&"m:combine"));
    project.build(&["m:tensors", "--set", "allow_unread=['*.gate.weight']"]);
}

#[test]
fn gptq_that_upstream_would_unpack_wrongly_is_refused() {
    let project = project(&[], &table("m", "model", &json!({"frontend": "upstream"})));
    let model =
        Model { format: Format::Gptq { bits: 4 }, dtype: "float16", ..Model::tiny("qwen2") };
    let mut checkpoint = model.checkpoint();
    let name = "model.layers.1.self_attn.q_proj.g_idx";
    let reversed = (0..256_i32).rev().flat_map(|input| (input / model.group as i32).to_le_bytes());
    checkpoint.add(name, "I32", &[256], Fill::Bytes(reversed.collect()));
    checkpoint.write(project.path("model"));
    project.build(&["m/block_0:mlir"]);
    project.try_build(&["m/block_1:mlir"]).exits(1).says(name).says("act-order");
    project.try_build(&["--set", "quantize=w8f16"]).exits(2).says("already quantised");

    let zeros = "model.layers.0.mlp.up_proj.qzeros";
    checkpoint.tensors.get_mut(zeros).unwrap().fill = Fill::Bits(0xff);
    checkpoint.write(project.path("model"));
    project.try_build(&["m/block_0:mlir"]).exits(1).says(zeros).says("zero point of 0");

    edit_config(&project, "model", |config| {
        config["quantization_config"]["checkpoint_format"] = json!("gptq_v2")
    });
    project.try_build(&[]).exits(1).says("gptq_v2");
}

#[test]
fn a_pickle_runs_code_only_if_it_is_trusted() {
    const ADD_CALL: &str = "
import os, sys, torch
class MakesFolder:
    def __reduce__(self): return os.mkdir, (sys.argv[2],)
torch.save({**torch.load(sys.argv[1]), 'extra': MakesFolder()}, sys.argv[1])";
    let project = project(&["pickled"], &table("m", "pickled", &json!({"quantize": "bf16"})));
    let (weights, mark) = (project.path("pickled/pytorch_model.bin"), project.path("mark"));
    upstream::succeed(upstream::command("python").args(["-c", ADD_CALL]).arg(weights).arg(&mark));
    project.try_build(&["m/lm_head:mlir"]).exits(1).says("trust_remote_code = true");
    assert!(!mark.exists());
    project.build(&["m/lm_head:mlir", "--set", "trust_remote_code=true"]);
    assert!(mark.exists());
}

#[test]
fn a_float32_checkpoint_with_a_trainers_prefixes_is_the_same_model() {
    let keys = json!({"quantize": "w4bf16"});
    let project =
        project(&[], &(table("plain", "plain", &keys) + &table("m", "trained", &keys) + BRIDGED));
    let plain = Model { layers: 1, ..Model::tiny("llama") }.checkpoint();
    plain.write(project.path("plain"));
    let mut trained = plain.clone();
    trained.tensors.clear();
    trained.config["dtype"] = json!("float32");
    for (name, tensor) in &plain.tensors {
        let wide = plain.bytes(name).chunks(2).flat_map(|half| [0, 0, half[0], half[1]]).collect();
        trained.add(&format!("module._orig_mod.{name}"), "F32", &tensor.shape, Fill::Bytes(wide));
    }
    trained.write(project.path("trained"));
    project.build(&[]);
    upstream::assert_same_model(&bmodel(&project, "m"), &bmodel(&project, "plain"));
}

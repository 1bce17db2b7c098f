//! The Rust front end gives the same model as `llm_convert.py`.
//!
//! Upstream is slow, so each case mixes a family, a storage format, a chip and several keys.

use std::fs;
use std::process::Command;

use mlkiln_testkit::Project;
use mlkiln_testkit::checkpoint::{Checkpoint, Fill, Format, Model, edit_tensor};
use mlkiln_testkit::upstream::{self, Reference};
use serde_json::{Value, json};

/// `llm_convert.py`'s flags for the keys of a target.
fn flags(keys: &Value) -> Vec<String> {
    let flag = |(key, value): (&String, &Value)| match value {
        Value::Bool(_) => format!("--{key}"),
        Value::String(text) => format!("--{key}={text}"),
        other => format!("--{key}={other}"),
    };
    keys.as_object().unwrap().iter().map(flag).collect()
}

fn build_toml(keys: &Value) -> String {
    let lines = keys.as_object().unwrap().iter().map(|(key, value)| format!("{key} = {value}\n"));
    format!("[llm.m]\nmodel = \"model\"\nruntime = \"own\"\n{}", lines.collect::<String>())
}

fn project(checkpoint: &Checkpoint, keys: &Value) -> Project {
    let project = Project::new(&build_toml(keys));
    checkpoint.write(project.path("model"));
    project
}

fn assert_built_as(project: &Project, reference: &Reference) {
    upstream::assert_same_model(&project.path("out/m/m.bmodel"), &reference.file("bmodel"));
    upstream::assert_same_files(&project.path("out/m/config"), &reference.dir.join("config"));
}

pub fn same_as_upstream(checkpoint: Checkpoint, keys: Value) {
    let project = project(&checkpoint, &keys).with_env("MLKILN_PYTHON", "/nowhere");
    project.build(&[]);
    assert_built_as(&project, &Reference::of(&project.path("model"), &flags(&keys)));
}

/// The checkpoint with its config.json as transformers 4 writes it.
fn transformers_4(model: Model, rope_theta: Value, rope_scaling: Value) -> Checkpoint {
    let mut checkpoint = model.checkpoint();
    let config = checkpoint.config.as_object_mut().unwrap();
    config.retain(|key, _| !["dtype", "head_dim", "rope_parameters"].contains(&key.as_str()));
    config.insert("torch_dtype".into(), model.dtype.into());
    config.insert("rope_theta".into(), rope_theta);
    config.insert("rope_scaling".into(), rope_scaling);
    checkpoint
}

fn with_rope(model: Model, rope_parameters: Value) -> Checkpoint {
    let mut checkpoint = model.checkpoint();
    checkpoint.config["rope_parameters"] = rope_parameters;
    checkpoint
}

fn f16(family: &'static str) -> Model {
    Model { dtype: "float16", ..Model::tiny(family) }
}

/// Four bits on the eight cores of bm1690 crash the compiler at smaller sizes.
fn wide(model: Model) -> Model {
    Model { hidden: 512, ffn: 1024, heads: 8, kv_heads: 8, ..model }
}

#[test]
fn llama_with_the_defaults() {
    same_as_upstream(
        Model::tiny("llama").checkpoint(),
        json!({"seq_length": 128, "quantize": "w4bf16"}),
    );
}

#[test]
fn qwen2_with_yarn_in_8_bits_on_one_core_of_bm1688() {
    let yarn = json!({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768});
    same_as_upstream(
        transformers_4(f16("qwen2"), json!(1e6), yarn),
        json!({"seq_length": 256, "max_input_length": 64, "quantize": "w8f16", "q_group_size": 128,
               "symmetric": true, "chip": "bm1688", "num_core": 1}),
    );
}

#[test]
fn qwen3_with_wide_heads_and_llama3_rope_in_16_bits_on_cv186x() {
    let rope = json!({"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0,
                      "high_freq_factor": 4.0, "original_max_position_embeddings": 256});
    same_as_upstream(
        with_rope(Model { head_dim: 128, ..Model::tiny("qwen3") }, rope),
        json!({"seq_length": 256, "quantize": "bf16", "chip": "cv186x"}),
    );
}

#[test]
fn tied_qwen3_with_longrope_in_small_symmetric_groups_on_bm1684x2() {
    let factors = |step: f64| (0..32).map(|i| 1.0 + f64::from(i) * step).collect::<Vec<_>>();
    let rope = json!({"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 128, "factor": 2.0,
                      "short_factor": factors(0.01), "long_factor": factors(0.3)});
    same_as_upstream(
        with_rope(Model { tied: true, ..Model::tiny("qwen3") }, rope),
        json!({"seq_length": 128, "quantize": "w4bf16", "q_group_size": 32, "symmetric": true, "chip": "bm1684x2"}),
    );
}

#[test]
fn tied_llama_with_gelu_a_bias_sampling_and_the_embedding_on_disk() {
    let model = Model { tied: true, ..f16("llama") };
    let mut checkpoint =
        transformers_4(model, json!(100_000), json!({"type": "linear", "factor": 2.0}));
    checkpoint.config["hidden_act"] = json!("gelu_pytorch_tanh");
    checkpoint.config["mlp_bias"] = json!(true);
    for layer in 0..2 {
        for (matrix, outputs) in [("gate", 512), ("up", 512), ("down", 256)] {
            let name = format!("model.layers.{layer}.mlp.{matrix}_proj.bias");
            checkpoint.add(&name, "F32", &[outputs], Fill::Around(0.0, 0.05));
        }
    }
    checkpoint.add("model.embed_tokens.weight", "F32", &[512, 256], Fill::Around(0.0, 0.05));
    same_as_upstream(
        checkpoint,
        json!({"seq_length": 128, "quantize": "w4f16", "chip": "bm1688", "do_sample": true, "embedding_disk": true}),
    );
}

#[test]
fn qwen3_with_history_decode_stages_and_lora() {
    let rope =
        json!({"rope_type": "proportional", "rope_theta": 1_000_000, "partial_rotary_factor": 0.5});
    same_as_upstream(
        with_rope(Model::tiny("qwen3"), rope),
        json!({"seq_length": 128, "quantize": "w8bf16", "use_history_kv": true, "lora_max_rank": 16}),
    );
}

#[test]
fn gptq_compiled_dynamically_for_bm1688() {
    same_as_upstream(
        Model { format: Format::Gptq { bits: 4 }, ..f16("qwen2") }.checkpoint(),
        json!({"seq_length": 128, "chip": "bm1688", "dynamic": true}),
    );
}

#[test]
fn gptq_in_8_bits_decides_the_mode_and_the_group_size() {
    same_as_upstream(
        Model { format: Format::Gptq { bits: 8 }, group: 128, ..Model::tiny("llama") }.checkpoint(),
        json!({"seq_length": 128}),
    );
}

#[test]
fn gptq_with_one_group_a_row_in_both_versions_of_its_format() {
    let model = Model { format: Format::Gptq { bits: 4 }, ffn: 256, group: 256, ..f16("llama") };
    let (mut checkpoint, keys) = (model.checkpoint(), json!({"seq_length": 128}));
    checkpoint.config["quantization_config"]["group_size"] = json!(-1);
    let project = project(&checkpoint, &keys);
    let reference = Reference::of(&project.path("model"), &flags(&keys));
    project.build(&[]);
    assert_built_as(&project, &reference);

    // The second version stores the same zero points without taking one off.
    checkpoint.config["quantization_config"]["checkpoint_format"] = json!("gptq_v2");
    let zeros: Vec<_> =
        checkpoint.tensors.keys().filter(|name| name.ends_with("qzeros")).cloned().collect();
    for name in zeros {
        let raised = checkpoint.bytes(&name).iter().map(|pair| pair + 0x11).collect();
        checkpoint.tensors.get_mut(&name).unwrap().fill = Fill::Bytes(raised);
    }
    checkpoint.write(project.path("model"));
    project.build(&[]);
    upstream::assert_same_model(&project.path("out/m/m.bmodel"), &reference.file("bmodel"));
}

#[test]
fn awq_in_a_bfloat16_checkpoint_with_a_decode_stage() {
    same_as_upstream(
        Model { format: Format::Awq, ..Model::tiny("qwen2") }.checkpoint(),
        json!({"seq_length": 128, "chunk_length": 64}),
    );
}

#[test]
fn autoround_with_a_matrix_left_in_floats_on_bm1684x2() {
    let mut checkpoint =
        Model { format: Format::AutoRound, tied: true, ..Model::tiny("qwen3") }.checkpoint();
    checkpoint.tensors.retain(|name, _| !name.starts_with("model.layers.1.self_attn.v_proj."));
    checkpoint.add(
        "model.layers.1.self_attn.v_proj.weight",
        "BF16",
        &[128, 256],
        Fill::Around(0.0, 0.05),
    );
    same_as_upstream(checkpoint, json!({"seq_length": 128, "chip": "bm1684x2"}));
}

#[test]
fn compressed_tensors_with_zero_points_on_cv186x() {
    same_as_upstream(
        Model { format: Format::Compressed { bits: 4, symmetric: false }, ..Model::tiny("qwen3") }
            .checkpoint(),
        json!({"seq_length": 128, "chip": "cv186x"}),
    );
}

#[test]
fn symmetric_compressed_tensors_in_8_bits() {
    same_as_upstream(
        Model { format: Format::Compressed { bits: 8, symmetric: true }, ..f16("llama") }
            .checkpoint(),
        json!({"seq_length": 128}),
    );
}

#[test]
fn bm1690_fuses_the_mlp() {
    same_as_upstream(
        wide(Model::tiny("qwen3")).checkpoint(),
        json!({"seq_length": 128, "quantize": "w4bf16", "chip": "bm1690"}),
    );
}

#[test]
fn bm1690_fuses_a_prequantised_mlp() {
    same_as_upstream(
        wide(Model { format: Format::Awq, ..f16("llama") }).checkpoint(),
        json!({"seq_length": 128, "chip": "bm1690"}),
    );
}

/// Upstream forgets to put the final norm among lm_head's weights. It is added, and the run resumed.
#[test]
fn two_devices_give_what_upstream_gives_once_it_has_the_norm() {
    const ADD_NORM: &str = "
import glob, sys, numpy, safetensors.torch
[path] = glob.glob(sys.argv[1] + '/*/lm_head_top_weights.npz')
norm = safetensors.torch.load_file(sys.argv[2])['model.norm.weight'].float().numpy()
numpy.savez(path, **dict(numpy.load(path)), **{'model.norm.weight': norm})";
    let keys = json!({"seq_length": 128, "quantize": "w4bf16", "num_device": 2});
    let project = project(&Model { tied: true, ..Model::tiny("qwen3") }.checkpoint(), &keys);
    project.build(&[]);
    let reference =
        Reference::made_by(&project.path("model"), &flags(&keys), ADD_NORM, |mut convert, out| {
            assert!(!convert.output().unwrap().status.success());
            // A compile that the failure cut off leaves half a bmodel, which would be taken as done.
            upstream::succeed(Command::new("find").arg(out).args(["-name", "*.bmodel", "-delete"]));
            let weights = project.path("model/model.safetensors");
            upstream::succeed(
                upstream::command("python").args(["-c", ADD_NORM]).arg(out).arg(weights),
            );
            upstream::succeed(convert.arg("--again"));
        });
    assert_built_as(&project, &reference);
}

#[test]
fn a_pipeline_is_a_tar_of_the_same_bmodels() {
    let keys = json!({"seq_length": 128, "quantize": "w4bf16", "num_device": 4, "distribute_strategy": "pp",
                      "do_sample": true, "chunk_length": 64});
    let project =
        project(&Model { layers: 3, tied: true, ..Model::tiny("llama") }.checkpoint(), &keys);
    project.build(&[]);
    let theirs = Reference::of(&project.path("model"), &flags(&keys)).file("tar");
    let unpack = |tar, name| {
        let dir = project.outside(name);
        fs::create_dir(&dir).unwrap();
        let listing =
            upstream::succeed(Command::new("tar").arg("-xvf").arg(tar).arg("-C").arg(&dir));
        listing.lines().map(|line| dir.join(line)).collect::<Vec<_>>()
    };
    let (ours, theirs) = (unpack(project.path("out/m/m_pp.tar"), "ours"), unpack(theirs, "theirs"));
    assert_eq!((ours.len(), theirs.len()), (4, 4));
    for (ours, theirs) in ours.iter().zip(&theirs) {
        assert!(ours.parent().unwrap().ends_with("m_pp"));
        assert_eq!(ours.file_name(), theirs.file_name());
        upstream::assert_same_model(ours, theirs);
    }
}

/// With the same output folder, upstream ignores each of these and exits 0.
#[test]
fn each_change_that_leaves_upstream_stale_gives_what_a_fresh_run_gives() {
    let mut keys = json!({"seq_length": 128, "quantize": "w4bf16"});
    let project = project(&Model::tiny("llama").checkpoint(), &keys);
    project.build(&[]);
    let check = |keys: &Value| {
        project.write("Build.toml", build_toml(keys));
        project.build(&[]);
        assert_built_as(&project, &Reference::of(&project.path("model"), &flags(keys)));
    };
    edit_tensor(project.path("model/model.safetensors"), "model.layers.1.input_layernorm.weight");
    check(&keys);
    let changes = [
        ("q_group_size", json!(128)),
        ("symmetric", json!(true)),
        ("max_input_length", json!(64)),
        ("do_sample", json!(true)),
    ];
    for (key, value) in changes {
        keys[key] = value;
        check(&keys);
    }
}

#[test]
fn every_kind_of_module_passes_shape_inference_with_its_shapes_unchanged() {
    let project = Project::new(
        "[llm.m]\nmodel = 'float'\nseq_length = 128\nquantize = 'w4bf16'\nonly_mlir = true\n\
         [llm.m.variant.all]\nuse_history_kv = true\nlora_max_rank = 8\n\
         [llm.m.variant.fused]\nchip = 'bm1690'\n\
         [llm.m.variant.packed]\nmodel = 'gptq'\nnum_device = 2\n",
    );
    Model::tiny("qwen3").write(project.path("float"));
    Model { format: Format::Gptq { bits: 4 }, ..Model::tiny("qwen2") }.write(project.path("gptq"));
    project.build(&[]);
    let shapes = |text: &str| -> Vec<String> {
        let results =
            text.lines().filter(|line| line.contains("= \"top.") && !line.contains("top.None"));
        let types = results.filter_map(|line| line.rsplit_once(" -> ")?.1.split(" loc(").next());
        let mut shapes: Vec<_> = types.map(str::to_owned).collect();
        shapes.sort();
        shapes
    };
    let mut checked = 0;
    for target in ["m", "m.all", "m.fused", "m.packed"] {
        for piece in fs::read_dir(project.path(format!("out/{target}/mlir"))).unwrap() {
            let (piece, name) =
                piece.map(|piece| (piece.path(), piece.file_name().display().to_string())).unwrap();
            assert!(
                fs::read_to_string(piece.join(format!("{name}_tpu.mlir")))
                    .unwrap()
                    .contains("\"tpu.")
            );
            let mut infer = Command::new(upstream::package().join("bin/tpuc-opt"));
            let libraries =
                ["lib", "lib/third_party"].map(|folder| upstream::package().join(folder));
            infer
                .env("LD_LIBRARY_PATH", std::env::join_paths(libraries).unwrap())
                .env("PWD", &piece);
            upstream::succeed(infer.current_dir(&piece).args([
                "--shape-infer",
                &format!("{name}.mlir"),
                "-o",
                "inferred.mlir",
            ]));
            let [written, inferred] = [&*name, "inferred"]
                .map(|file| fs::read_to_string(piece.join(format!("{file}.mlir"))).unwrap());
            assert_eq!(shapes(&inferred), shapes(&written), "{target}/{name}");
            checked += 1;
        }
    }
    assert_eq!(checked, 5 + 11 + 5 + 5);
}

#[test]
fn smollm2_from_the_hub_and_then_without_it() {
    const REPOSITORY: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
    let text =
        format!("[llm.m]\nmodel = 'hf:{REPOSITORY}'\nseq_length = 256\nquantize = 'w4bf16'\n");
    let project = Project::new(&text);
    project.build(&[]);

    let lock = project.read("Build.lock");
    let hub = upstream::succeed(
        upstream::command("python")
            .args(["-c", "import huggingface_hub.constants as c; print(c.HF_HUB_CACHE, end='')"]),
    );
    let snapshots =
        fs::read_dir(format!("{hub}/models--{}/snapshots", REPOSITORY.replace('/', "--"))).unwrap();
    let snapshot = snapshots
        .map(Result::unwrap)
        .find(|entry| lock.contains(entry.file_name().to_str().unwrap()));
    let reference = Reference::of(&snapshot.unwrap().path(), &["-s", "256", "-q", "w4bf16"]);
    upstream::assert_same_model(&project.path("out/m/m.bmodel"), &reference.file("bmodel"));
    // Upstream's config/ also gets the trainer's files, if they have been downloaded.
    for name in ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
    {
        let ours = project.path("out/m/config").join(name);
        upstream::assert_same_files(&ours, &reference.dir.join("config").join(name));
    }
    assert!(!project.path("out/m/config/trainer_state.json").exists());

    // With the lock file and a warm cache, no file of the model is needed.
    let empty = project.outside("empty hub");
    let offline = project
        .sibling("offline", &text)
        .with_env("HF_HUB_CACHE", &empty)
        .with_env("HF_HUB_OFFLINE", "1");
    offline.write("Build.lock", lock);
    offline.build(&[]).ran_only(&[]);
    upstream::assert_same_files(&offline.path("out/m/config"), &project.path("out/m/config"));
    assert!(!empty.exists());
}

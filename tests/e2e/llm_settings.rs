//! A checkpoint, as trainers and quantisers write it, gives the model that it means or is refused
//! with the true cause.

use std::fs;

use mlkiln_testkit::checkpoint::{Checkpoint, Fill, Format, Model};
use mlkiln_testkit::upstream::assert_same_model;
use mlkiln_testkit::{Project, Run};
use serde_json::{Value, json};

const MODE: &str = "quantize = 'w4bf16'";
const BMODEL: &str = "out/m/m.bmodel";

fn project(checkpoint: &Checkpoint, keys: &str) -> Project {
    let project = Project::new(&format!("[llm.m]\nmodel = 'model'\nseq_length = 64\n{keys}\n"));
    checkpoint.write(project.path("model"));
    project
}

fn one_layer(format: Format) -> Checkpoint {
    Model { layers: 1, format, ..Model::tiny("llama") }.checkpoint()
}

fn llama() -> Checkpoint {
    one_layer(Format::Float)
}

/// The checkpoint with these keys of config.json.
fn with(mut checkpoint: Checkpoint, keys: Value) -> Checkpoint {
    checkpoint.config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    checkpoint
}

/// A quantised checkpoint with these keys of `quantization_config`.
fn quantised(format: Format, keys: Value) -> Checkpoint {
    let mut checkpoint = one_layer(format);
    let stated = checkpoint.config["quantization_config"].as_object_mut().unwrap();
    stated.extend(keys.as_object().unwrap().clone());
    checkpoint
}

/// A GPTQ checkpoint in which each word of zero points is `word`.
fn gptq(word: u32, keys: Value) -> Checkpoint {
    let mut checkpoint = quantised(Format::Gptq { bits: 4 }, keys);
    for (_, zeros) in checkpoint.tensors.iter_mut().filter(|entry| entry.0.ends_with("qzeros")) {
        zeros.fill = Fill::Bytes(word.to_le_bytes().repeat(zeros.shape.iter().product()));
    }
    checkpoint
}

/// The same values under other names.
fn renamed(checkpoint: &Checkpoint, rename: impl Fn(&str) -> String) -> Checkpoint {
    let mut renamed = checkpoint.clone();
    renamed.tensors.clear();
    for (name, tensor) in &checkpoint.tensors {
        let values = Fill::Bytes(checkpoint.bytes(name));
        renamed.add(&rename(name), tensor.dtype, &tensor.shape, values);
    }
    renamed
}

/// Asserts that each of `twins` gives the bmodel of `plain`.
#[track_caller]
fn assert_twins(project: &Project, plain: &Checkpoint, twins: &[Checkpoint]) {
    let first = project.outside("first.bmodel");
    plain.write(project.path("model"));
    project.build(&[]);
    fs::write(&first, fs::read(project.path(BMODEL)).unwrap()).unwrap();
    for twin in twins {
        twin.write(project.path("model"));
        project.build(&[]);
        assert_same_model(&project.path(BMODEL), &first);
    }
}

fn plan(checkpoint: &Checkpoint, keys: &str) -> Run {
    project(checkpoint, keys).run(&["plan"])
}

#[test]
fn what_transformers_reads_alike_gives_one_bmodel() {
    let project = project(&llama(), MODE);
    let twins = [
        with(llama(), json!({"hidden_act": "swish"})),
        with(llama(), json!({"hidden_size": 256.0, "max_position_embeddings": 8192.0})),
        with(llama(), json!({"dtype": "float32", "rms_norm_eps": null})),
        with(llama(), json!({"model_type": "mistral"})),
        renamed(&llama(), |name| format!("_orig_mod.{name}")),
        renamed(&llama(), |name| format!("module.base_model.model.{name}")),
        renamed(&llama(), |name| name.replace(".0.", ".0._checkpoint_wrapped_module.")),
        renamed(&llama(), |name| name.replace("model.", "")),
    ];
    assert_twins(&project, &llama(), &twins);
    project.edit("model/config.json", "\"dtype\"", "\"limit\": [NaN, Infinity], \"dtype\"");
    project.write("model/optimizer.safetensors", "not read");
    project.build(&[]).ran_only(&["m:config"]);

    let tied = Model { layers: 1, tied: true, ..Model::tiny("llama") }.checkpoint();
    let as_lm_head = renamed(&tied, |name| name.replace("model.embed_tokens", "lm_head"));
    assert_twins(&project, &tied, &[as_lm_head]);
}

#[test]
fn rope_defaults_follow_the_models_context_and_not_seq_length() {
    let project = project(&llama(), MODE);
    let rope = |mut keys: Value, kind: &str| {
        keys["rope_type"] = json!(kind);
        keys["short_factor"] = json!(vec![1.5; 32]);
        with(llama(), json!({"rope_parameters": keys}))
    };
    let stated = json!({"factor": 4.0, "original_max_position_embeddings": 1024});
    assert_twins(&project, &rope(stated, "yarn"), &[rope(json!({"factor": 4.0}), "yarn")]);
    for kind in ["yarn", "longrope"] {
        let stated = json!({"factor": 4.0, "original_max_position_embeddings": 256});
        let derived = json!({"original_max_position_embeddings": 256});
        assert_twins(&project, &rope(stated, kind), &[rope(derived, kind)]);
    }
}

#[test]
fn each_way_to_store_gptqs_zero_points_gives_one_bmodel() {
    let zeros = 0x7685_9760;
    let plain = gptq(zeros, json!({"checkpoint_format": "gptq_v2"}));
    let twins = [
        gptq(zeros, json!({"format": "gptq_v2", "dynamic": {"-:.*gate": {}}, "lm_head": false})),
        gptq(zeros - 0x1111_1111, json!({"meta": {"quantizer": ["gptqmodel:7.6.0"]}})),
        gptq(0x6574_865f, json!({"meta": {"quantizer": ["gptqmodel:7.7.0"]}})),
    ];
    let project = project(&plain, "");
    assert_twins(&project, &plain, &twins);

    let mut bare = plain.clone();
    let mut own = bare.config.as_object_mut().unwrap().remove("quantization_config").unwrap();
    own.as_object_mut().unwrap().remove("quant_method");
    project.write("model/quantize_config.json", own.to_string());
    assert_twins(&project, &plain, &[bare]);
    gptq(zeros, json!({"checkpoint_format": "gptq"})).write(project.path("model"));
    project.run(&["plan"]).exits(1).says("quantize_config.json").says("`checkpoint_format` is");
}

#[test]
fn symmetric_zero_points_must_fit_the_stated_version() {
    for (word, right, wrong) in [(0x7777_7777, "gptq", "gptq_v2"), (0x8888_8888, "gptq_v2", "gptq")]
    {
        let stating = |format| plan(&gptq(word, json!({"sym": true, "format": format})), "");
        stating(right).ok();
        stating(wrong).exits(1).says(&format!("`checkpoint_format` to \"{right}\""));
    }
}

#[test]
fn a_quantisers_setting_that_is_not_carried_out_is_refused_by_name() {
    let gptq = Format::Gptq { bits: 4 };
    let compressed = Format::Compressed { bits: 4, symmetric: true };
    for (format, keys, cause) in [
        (gptq, json!({"rotation": "hadamard"}), "`rotation`"),
        (gptq, json!({"dynamic": {"+:.*down_proj": {"group_size": 128}}}), "`dynamic`"),
        (gptq, json!({"lm_head": true}), "lm_head is quantised"),
        (gptq, json!({"pack_dtype": "int16"}), "`pack_dtype`"),
        (gptq, json!({"format": "gptq_v2", "checkpoint_format": "gptq"}), "`format`"),
        (gptq, json!({"twist": 3}), "`twist` is not known"),
        (Format::Awq, json!({"group_size": null}), "groups of 128; check `group_size`"),
        (Format::Awq, json!({"format": "gemv"}), "\"gemv\""),
        (Format::AutoRound, json!({"extra_config": {"x": {"bits": 8}}}), "`extra_config`"),
        (compressed, json!({"transform_config": {"config_groups": {}}}), "`transform_config`"),
    ] {
        plan(&quantised(format, keys), "").exits(1).says(cause);
    }
    let packed_head = renamed(&one_layer(gptq), |name| name.replace("head.weight", "head.qweight"));
    plan(&packed_head, "").exits(1).says("lm_head is quantised");
}

#[test]
fn a_models_setting_that_is_not_carried_out_is_refused_by_name() {
    let mlx = json!({"group_size": 64, "bits": 4});
    for (keys, cause) in [
        (json!({"quantization": mlx, "quantization_config": mlx}), "MLX"),
        (json!({"is_causal": false}), "`is_causal`"),
        (json!({"rope_parameters": {"rope_type": "dynamic", "alpha": 1000}}), "`alpha`"),
        (json!({"model_type": "mistral", "sliding_window": 32}), "at most 32"),
        (json!({"tie_word_embeddings": true}), "`tie_word_embeddings`"),
    ] {
        plan(&with(llama(), keys), MODE).exits(1).says(cause);
    }
}

#[test]
fn a_setting_that_the_checkpoint_would_override_is_refused() {
    let awq = one_layer(Format::Awq);
    for (keys, fix) in [
        ("quantize = 'w4bf16'", "make it \"w4f16\""),
        ("q_group_size = 128", "remove `q_group_size`"),
        ("symmetric = true", "remove `symmetric`"),
    ] {
        plan(&awq, keys).exits(2).says("Build.toml:4").says("already quantised").says(fix);
    }
    let project = project(&awq, "quantize = 'w4f16'\nq_group_size = 64");
    project.run(&["plan"]).ok();
    project.run(&["convert", "-m", "model", "-s", "64", "-q", "w8f16"]).exits(2).says("(-q)");
}

#[test]
fn an_adapter_is_never_left_out_unasked() {
    let project = project(&llama(), MODE);
    project.write("model/adapter_config.json", r#"{"base_model_name_or_path": "org/base"}"#);
    project.write("model/adapter_model.safetensors", "not read");
    project.run(&["plan"]).exits(2).says("adapter_config.json").says("`adapter = false`");
    project.run(&["plan", "--set", "adapter=true"]).exits(2).says("name the adapter");
    project.run(&["plan", "--set", "adapter=false"]).ok();
    let flagged = project.run(&["init", "--print", "model", "--no-adapter"]);
    flagged.ok().says("adapter = false");

    for file in ["model/model.safetensors", "model/config.json"] {
        fs::remove_file(project.path(file)).unwrap();
        let lines = "model = \"hf:org/base\"\nadapter = \"model\"";
        project.run(&["plan"]).exits(1).says("only an adapter").says(lines);
        project.run(&["inspect", "model"]).exits(1).says("only an adapter");
    }
    let mut unmerged = llama();
    unmerged.add("model.layers.0.mlp.up_proj.lora_A.weight", "BF16", &[8, 256], Fill::Bits(0));
    plan(&unmerged, MODE).exits(1).says("not merged");
}

#[test]
fn config_holds_what_the_runtime_needs_and_nothing_else() {
    let project = project(&llama(), &format!("{MODE}\nonly_mlir = true"));
    project.run(&["plan"]).ok().says("has no tokenizer").says("has no chat template");
    project.write("model/tokenizer.json", "version https://git-lfs.github.com/spec/v1\n");
    project.run(&["plan"]).exits(1).says("tokenizer.json is a Git LFS pointer");

    let left_out = "generated_predictions.jsonl trainer_state.json wandb/run-1/output.log hf_token.txt
        checkpoint-100/config.json model.safetensors.bak model.onnx.data 64.tflite rust_model.ot train.py";
    for name in left_out.split_whitespace().chain(["tokenizer.json", "pieces.py"]) {
        project.write(format!("model/{name}"), "{}");
    }
    let tokenizer =
        json!({"chat_template": "", "auto_map": {"AutoTokenizer": ["a/b--own.Own", null]}});
    project.write("model/tokenizer_config.json", tokenizer.to_string());
    project.write("model/own.py", "import train\nfrom .pieces import split\n");
    assert!(!project.build(&[]).stderr.contains("warning"));
    let listing = fs::read_dir(project.path("out/m/config")).unwrap();
    let mut names: Vec<_> = listing.map(|entry| entry.unwrap().file_name()).collect();
    names.sort();
    assert_eq!(
        names,
        ["config.json", "own.py", "pieces.py", "tokenizer.json", "tokenizer_config.json"]
    );
}

#[test]
fn gguf_metadata_that_is_not_carried_out_is_refused_by_name() {
    let text = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let short = |number: u32| number.to_le_bytes().to_vec();
    let long = |number: u64| number.to_le_bytes().to_vec();
    for (key, value) in [
        ("rope.scaling.type", [short(8), text("longrope")]),
        ("rope.scaling.attn_factor", [short(6), short(1.5_f32.to_bits())]),
        ("rope.scaling.alpha", [short(6), short(1.5_f32.to_bits())]),
        ("rope.dimension_count", [short(4), short(32)]),
        ("attention.causal", [short(7), vec![0]]),
    ] {
        let mut bytes = [
            [b"GGUF".to_vec(), short(3), long(1), long(3)].concat(),
            [text("general.architecture"), short(8), text("llama")].concat(),
            [text("llama.attention.key_length"), short(4), short(64)].concat(),
            [text(&format!("llama.{key}")), value.concat()].concat(),
            [text("output_norm.weight"), short(1), long(8), short(0), long(0)].concat(),
        ]
        .concat();
        bytes.resize(bytes.len().next_multiple_of(32) + 32, 0);
        let project = Project::new(&format!("[llm.m]\nmodel = 'm.gguf'\nseq_length = 64\n{MODE}"));
        let project = project.with_env("MLKILN_PYTHON", "/nonexistent");
        project.write("m.gguf", bytes);
        project.run(&["plan"]).exits(1).says("m.gguf").says(&format!("`{key}`"));
    }
}

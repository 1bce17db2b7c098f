//! Checkpoints and settings that cannot give a right model are refused before anything runs.

use std::fs;

use mlkiln_testkit::checkpoint::{Checkpoint, Fill, Format, Model};
use mlkiln_testkit::{Project, Run};
use serde_json::json;

const WEIGHTS: &str = "model/model.safetensors";

fn project(checkpoint: &Checkpoint, keys: &str) -> Project {
    let project = Project::new(&format!("[llm.m]\nmodel = 'model'\nseq_length = 64\n{keys}\n"));
    checkpoint.write(project.path("model"));
    project
}

fn llama() -> Checkpoint {
    Model::tiny("llama").checkpoint()
}

fn gptq() -> Checkpoint {
    Model { format: Format::Gptq { bits: 4 }, ..Model::tiny("llama") }.checkpoint()
}

fn with_mode(checkpoint: &Checkpoint) -> Project {
    project(checkpoint, "quantize = 'w4bf16'")
}

#[track_caller]
fn refused(project: &Project, status: i32) -> Run {
    let run = project.try_build(&[]).exits(status).ran_only(&[]);
    assert!(!project.path("out/m").exists());
    run
}

#[track_caller]
fn accepted(project: &Project) {
    project.write("Build.toml", project.read("Build.toml") + "only_mlir = true\n");
    project.build(&[]);
}

#[test]
fn a_cut_short_file() {
    let project = with_mode(&llama());
    let file = fs::File::options().write(true).open(project.path(WEIGHTS)).unwrap();
    for size in [file.metadata().unwrap().len() - 1, 100, 0] {
        file.set_len(size).unwrap();
        refused(&project, 1).says(WEIGHTS).says("cut short");
    }
}

/// Each file is sparse, and so large that reading it would not end within a test's time.
#[test]
fn a_terabyte_of_junk_named_as_a_model() {
    let gguf = |tensors: u64| [&b"GGUF\x03\0\0\0"[..], &tensors.to_le_bytes()].concat();
    for (file, start, cause) in [
        (WEIGHTS, Vec::new(), "not a safetensors file"),
        (WEIGHTS, vec![0xab; 8], "not a safetensors file"),
        ("model/config.json", b"{".to_vec(), "larger than 100 MB"),
        ("model/model.safetensors.index.json", Vec::new(), "larger than 100 MB"),
        ("model/pytorch_model.bin", Vec::new(), "not a file of PyTorch weights"),
        ("model.gguf", Vec::new(), "not a GGUF file"),
        ("model.gguf", gguf(0), "holds no tensors"),
        ("model.gguf", gguf(1 << 40), "claims 1099511627776 tensors"),
    ] {
        let project = with_mode(&llama());
        if file.ends_with(".gguf") {
            project.edit("Build.toml", "'model'", "'model.gguf'");
        } else if file.ends_with(".bin") {
            fs::remove_file(project.path(WEIGHTS)).unwrap();
        }
        project.write(file, start);
        fs::File::options().write(true).open(project.path(file)).unwrap().set_len(1 << 40).unwrap();
        refused(&project, 1).says(file).says(cause);
    }
}

#[test]
fn a_git_lfs_pointer() {
    let project = with_mode(&llama());
    project.write(
        WEIGHTS,
        "version https://git-lfs.github.com/spec/v1\noid sha256:5af5\nsize 269060552\n",
    );
    refused(&project, 1).says(WEIGHTS).says("Git LFS pointer").says("git lfs pull");
}

#[test]
fn a_missing_shard() {
    let (project, shard) = (with_mode(&llama()), "model-00002-of-00003.safetensors");
    llama().write_sharded(project.path("model"), 3);
    fs::remove_file(project.path("model").join(shard)).unwrap();
    refused(&project, 1).says(shard).says("is missing");
    fs::remove_file(project.path("model/model.safetensors.index.json")).unwrap();
    refused(&project, 1).says(shard).says("is missing");
    std::os::unix::fs::symlink("../blobs/gone", project.path("model").join(shard)).unwrap();
    refused(&project, 1).says(shard).says("No such file");
}

#[test]
fn a_single_file_beside_the_shards_is_the_model_as_in_transformers() {
    let project = with_mode(&Model { seed: 2, ..Model::tiny("llama") }.checkpoint());
    let single = fs::read(project.path(WEIGHTS)).unwrap();
    project.build(&["m/block_0:mlir"]);
    llama().write_sharded(project.path("model"), 2);
    project.write(WEIGHTS, single);
    project.build(&["m/block_0:mlir"]).ran_only(&[]).says("the shards are not read");
}

#[test]
fn a_bias_that_config_json_does_not_call_for() {
    let mode = "quantize = 'bf16'";
    for (family, key, matrix, is_used) in [
        ("llama", "mlp_bias", "self_attn.o_proj", false),
        ("llama", "mlp_bias", "mlp.down_proj", true),
        ("qwen2", "attention_bias", "self_attn.o_proj", false),
        ("qwen3", "mlp_bias", "mlp.down_proj", false),
    ] {
        let mut checkpoint = Model { layers: 1, ..Model::tiny(family) }.checkpoint();
        checkpoint.config[key] = json!(true);
        let name = format!("model.layers.0.{matrix}.bias");
        for matrix in ["gate", "up"].iter().filter(|_| family == "llama") {
            checkpoint.add(
                &format!("model.layers.0.mlp.{matrix}_proj.bias"),
                "BF16",
                &[512],
                Fill::Bits(0),
            );
        }
        checkpoint.add("model.layers.0.mlp.down_proj.bias", "BF16", &[256], Fill::Bits(0));
        project(&checkpoint, mode).run(&["plan"]).ok();
        checkpoint.add(&name, "BF16", &[256], Fill::Around(0.0, 0.1));
        let project = project(&checkpoint, &format!("{mode}\nallow_unread = []"));
        if !is_used {
            refused(&project, 1).says(&name).says("calls for no such bias");
            project.run(&["plan", "--set", "frontend=upstream"]).exits(1).says(&name);
            project.edit("Build.toml", "[]", "['*_proj.bias']");
        }
        project.build(&["m/block_0:mlir"]);
        let module = project.read("out/m/pieces/block_0/mlir/block_0.mlir");
        assert_eq!(module.contains(&name), is_used, "{family} {name}");
    }
}

#[test]
fn longrope_past_the_length_at_which_its_factors_change() {
    let mut checkpoint = llama();
    checkpoint.config["rope_parameters"] = json!({"rope_type": "longrope", "short_factor": vec![1; 32],
        "long_factor": vec![2; 32], "original_max_position_embeddings": 63});
    refused(&with_mode(&checkpoint), 1).says("seq_length of at most 63").says("copy `long_factor`");
    checkpoint.config["rope_parameters"]["short_factor"] = json!(vec![2.0; 32]);
    with_mode(&checkpoint).run(&["plan"]).ok();
}

#[test]
fn a_missing_tensor() {
    for (family, name) in [
        ("llama", "model.layers.1.mlp.up_proj.weight"),
        ("llama", "model.norm.weight"),
        ("llama", "lm_head.weight"),
        ("qwen2", "model.layers.0.self_attn.k_proj.bias"),
        ("qwen3", "model.layers.0.self_attn.q_norm.weight"),
    ] {
        let mut checkpoint = Model::tiny(family).checkpoint();
        checkpoint.tensors.remove(name).unwrap();
        refused(&with_mode(&checkpoint), 1).says(&format!("{WEIGHTS} has no tensor {name}"));
    }
}

#[test]
fn a_wrong_shape_or_type() {
    let (mut checkpoint, name) = (llama(), "model.layers.1.mlp.up_proj.weight");
    checkpoint.add(name, "BF16", &[256, 512], Fill::Bits(0));
    refused(&with_mode(&checkpoint), 1)
        .says(WEIGHTS)
        .says(name)
        .says("[256, 512]")
        .says("[512, 256]");
    checkpoint.add(name, "I32", &[512, 256], Fill::Bits(0));
    refused(&with_mode(&checkpoint), 1).says(WEIGHTS).says(name).says("type I32");
}

#[test]
fn a_damaged_or_missing_config() {
    let project = with_mode(&llama());
    project.edit("model/config.json", "\"vocab_size\"", "\"vocab\"");
    refused(&project, 1).says("model/config.json").says("`vocab_size` is missing");
    project.write("model/config.json", "{\"model_type\": ");
    refused(&project, 1).says("model/config.json").says("line 1");
    fs::remove_file(project.path("model/config.json")).unwrap();
    refused(&project, 1).says("model has no config.json");
}

#[test]
fn a_mode_that_does_not_fit_the_dtype() {
    let f16 = Model { dtype: "float16", ..Model::tiny("llama") }.checkpoint();
    let mut f64 = llama();
    f64.config["dtype"] = json!("float64");
    for (checkpoint, mode, cause) in [
        (llama(), "w4f16", "dtype bfloat16"),
        (llama(), "f32", "dtype bfloat16"),
        (llama(), "auto", "not quantised"),
        // Upstream lets this one through, and mixes the two types in one model.
        (f16, "w4bf16", "dtype float16"),
        (f64, "bf16", "\"float64\""),
    ] {
        let project = project(&checkpoint, &format!("quantize = '{mode}'"));
        refused(&project, 2).says("Build.toml:4").says("model/config.json").says(cause);
    }
}

#[test]
fn a_tensor_that_no_piece_reads() {
    let mut checkpoint = llama();
    checkpoint.add("model.layers.0.self_attn.rotary_emb.inv_freq", "F32", &[32], Fill::Bits(0));
    accepted(&with_mode(&checkpoint));

    checkpoint.add("model.layers.0.input_layernorm.bias", "BF16", &[256], Fill::Bits(0));
    refused(&with_mode(&checkpoint), 1)
        .says("model.layers.0.input_layernorm.bias")
        .says("allow_unread");
    accepted(&project(&checkpoint, "quantize = 'bf16'\nallow_unread = ['*norm.bias']"));

    let mut shallow = llama();
    shallow.config["num_hidden_layers"] = json!(1);
    refused(&with_mode(&shallow), 1).says("model.layers.1.mlp.up_proj.weight");
}

#[test]
fn a_tied_model_whose_lm_head_is_no_copy() {
    let mut checkpoint = llama();
    checkpoint.config["tie_word_embeddings"] = json!(true);
    refused(&with_mode(&checkpoint), 1).says("no piece reads the tensor lm_head.weight");
    let copy = Fill::Bytes(checkpoint.bytes("model.embed_tokens.weight"));
    checkpoint.add("lm_head.weight", "BF16", &[512, 256], copy);
    accepted(&with_mode(&checkpoint));
}

#[test]
fn act_order_gptq_that_cannot_be_corrected() {
    let (mut checkpoint, name) = (gptq(), "model.layers.0.mlp.up_proj.g_idx");
    let order = |groups: i32| {
        Fill::Bytes((0..256).flat_map(|input| (input % groups).to_le_bytes()).collect())
    };
    checkpoint.add(name, "I32", &[256], order(4));
    refused(&project(&checkpoint, "chip = 'bm1690'"), 1).says(name).says("act-order");
    checkpoint.add(name, "I32", &[256], order(3));
    project(&checkpoint, "only_mlir = true")
        .try_build(&[])
        .exits(1)
        .says(name)
        .says("equal groups of 64");
}

#[test]
fn a_quantisation_that_the_compiler_cannot_take() {
    for (key, value, cause) in [
        ("bits", json!(3), "3-bit"),
        ("group_size", json!(128), "calls for"),
        ("checkpoint_format", json!("marlin"), "\"marlin\""),
        ("quant_method", json!("bitsandbytes"), "\"bitsandbytes\""),
    ] {
        let mut checkpoint = gptq();
        checkpoint.config["quantization_config"][key] = value;
        refused(&project(&checkpoint, ""), 1).says("config.json").says(cause);
    }
}

#[test]
fn settings_beyond_upstreams_limits() {
    for (keys, cause) in [
        ("chunk_length = 33", "at most half"),
        ("max_input_length = 8\nuse_history_kv = true", "cannot be set with"),
        ("num_core = 2", "does not have 2 cores"),
        ("num_device = 2\ndistribute_strategy = 'pp'", "at least 3 devices"),
        ("num_device = 2\nchunk_length = 16", "decode stages"),
        ("batch = 2", "shape inference"),
        ("dynamic_vit = true", "always dynamic"),
        ("input_length_list = true", "dynamic = true"),
        ("max_pixels = '672'", "max_pixels"),
        ("chip = 'bm1684'", "did you mean"),
    ] {
        refused(&project(&gptq(), keys), 2).says("Build.toml:4").says(cause);
    }
    accepted(&project(
        &gptq(),
        "max_pixels = '672,896'\nprocessor = 'bm1688'\nnum_core = 2\nrvti = true",
    ));
}

#[test]
fn a_model_that_is_not_there() {
    let project = with_mode(&llama());
    project.edit("Build.toml", "'model'", "'modle'");
    refused(&project, 2).says("Build.toml:2").says("did you mean `model`");
    project.edit("Build.toml", "modle", "Qwen/Qwen3-4B");
    refused(&project, 2).says("hf:Qwen/Qwen3-4B");
    project.edit("Build.toml", "Qwen/Qwen3-4B", WEIGHTS);
    refused(&project, 2).says("name the folder");
}

#[test]
fn rope_settings_in_two_styles_must_agree() {
    let mut checkpoint = llama();
    checkpoint.config["rope_scaling"] = json!({"type": "linear", "factor": 2});
    refused(&with_mode(&checkpoint), 1).says("disagree on `rope_type`");
    checkpoint.config["rope_parameters"] = json!({"rope_type": "linear", "factor": 4.0});
    refused(&with_mode(&checkpoint), 1).says("disagree on `factor`");
    checkpoint.config["rope_parameters"]["factor"] = json!(2.0);
    accepted(&with_mode(&checkpoint));
}

#[test]
fn four_bit_keys_must_divide_among_the_devices() {
    refused(&project(&llama(), "quantize = 'w4bf16'\nnum_device = 3"), 2).says("over 3 devices");
}

#[test]
fn settings_that_would_not_have_their_effect() {
    for (keys, cause, fix) in [
        ("q_group_size = 48", "stay unquantised", "q_group_size = 128"),
        ("max_input_length = 99", "above `seq_length`", "at most 64"),
        ("mmproj = 'x'", "only with a GGUF model", "remove it"),
    ] {
        let project = project(&llama(), &format!("quantize = 'w4bf16'\n{keys}"));
        refused(&project, 2).says("Build.toml:5").says(cause).says(fix);
    }
    project(&llama(), "quantize = 'bf16'\nq_group_size = 48").run(&["plan"]).ok();
}

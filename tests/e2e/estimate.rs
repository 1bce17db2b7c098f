//! `mlkiln estimate` and `max_device_memory`, against built bmodels and Sophgo's runtime.

use std::fs;

use mlkiln_testkit::checkpoint::{Format, Model};
use mlkiln_testkit::{Project, emulator};
use serde_json::{Value, json};

/// A project with nothing of its model but the config.json of Qwen2.5-7B.
fn qwen_7b(keys: &str) -> Project {
    let project = Project::new(&format!("[llm.m]\nmodel = 'qwen'\n{keys}\n"));
    let config = json!({
        "model_type": "qwen2", "torch_dtype": "bfloat16", "hidden_size": 3584, "vocab_size": 152_064,
        "intermediate_size": 18_944, "num_hidden_layers": 28, "num_attention_heads": 28,
        "num_key_value_heads": 4,
    });
    project.write("qwen/config.json", config.to_string());
    project
}

fn figures(project: &Project) -> Value {
    project.run(&["estimate", "--json"]).ok().json()["targets"]["m"].clone()
}

fn number(figures: &Value, name: &str) -> f64 {
    figures[name].as_f64().unwrap_or_else(|| panic!("no {name} in {figures}"))
}

#[test]
fn config_json_is_enough_and_nothing_is_built() {
    let project = qwen_7b("seq_length = 512\nquantize = 'w4bf16'");
    let project = project.with_env("MLKILN_TOOLCHAIN_DIR", "no-toolchains");
    let found = figures(&project);
    // Sophgo measured 10.26 tokens a second, and 0.652 s.
    assert!((number(&found, "tokens_per_second") / 10.26 - 1.0).abs() < 0.2, "{found}");
    assert!((number(&found, "first_token_seconds") / 0.652 - 1.0).abs() < 0.35, "{found}");
    assert_eq!(found["kv_cache_bytes"], 28 * 512 * 2 * 512 * 2);
    assert!(project.run(&["estimate"]).ok().stdout.contains("Speeds are estimates"));
    project.run(&["estimate", "--set", "q_group_size=100"]).exits(2).says("does not divide");
    project.run(&["estimate", "--set", "quantize=w4f16"]).exits(2).says("does not fit the dtype");
    assert!(!project.path("out").exists() && !project.path("no-toolchains").exists());
}

#[test]
fn a_chip_with_no_published_figure_gets_no_speed() {
    let found = figures(&qwen_7b("seq_length = 512\nquantize = 'w4bf16'\nchip = 'bm1690'"));
    assert!(found["tokens_per_second"].is_null() && found["first_token_seconds"].is_null());
    assert!(number(&found, "device_bytes") > 5e9 && found["notes"].to_string().contains("bm1690"));
}

#[test]
fn a_quantised_head_is_smaller_and_faster() {
    let keys = "seq_length = 512\nquantize = 'w4bf16'";
    let plain = figures(&qwen_7b(keys));
    let head = figures(&qwen_7b(&format!("{keys}\nquantize_pieces = {{ lm_head = 'w8bf16' }}")));
    let saved = number(&plain, "bmodel_bytes") - number(&head, "bmodel_bytes");
    assert!((saved / (152_064.0 * 3584.0) - 61.0 / 64.0).abs() < 0.001, "{saved}");
    assert!(number(&head, "tokens_per_second") > 1.1 * number(&plain, "tokens_per_second"));
}

#[test]
fn sizes_and_memory_are_near_what_is_built_and_allocated() {
    let project = Project::new(
        "[llm.m]\nmodel = 'tied'\nseq_length = 128\nquantize = 'w4bf16'\nruntime = 'own'\n\
         [llm.m.variant.mixed]\nquantize_pieces = { lm_head = 'w8bf16', block_1 = 'bf16' }\n\
         [llm.m.variant.history]\nchip = 'bm1688'\nuse_history_kv = true\nembedding_disk = true\n\
         [llm.m.variant.packed]\nmodel = 'gptq'\nquantize = 'auto'\nmax_input_length = 64\n",
    );
    Model { tied: true, layers: 4, ..Model::tiny("qwen3") }.write(project.path("tied"));
    Model { format: Format::Gptq { bits: 4 }, ..Model::tiny("qwen2") }.write(project.path("gptq"));
    emulator::assert_estimates_are_near(&project, 4);

    // A build reports the same figures, and finds nothing left to compile.
    project.build(&["m.mixed"]).ran_only(&[]);
    let manifest = project.read("out/m.mixed/mlkiln-manifest.json");
    let estimated = project.run(&["estimate", "m.mixed", "--json"]).ok().json();
    let device_bytes = &estimated["targets"]["m.mixed"]["device_bytes"];
    assert!(manifest.contains(&format!("\"device_bytes\": {device_bytes}")), "{manifest}");
}

#[test]
fn a_limit_refuses_before_any_compile_and_its_advice_fits() {
    let keys = "[llm.m]\nmodel = 'model'\nmax_device_memory = '2.5MB'\n";
    let project = Project::new(&format!("{keys}seq_length = 128\nquantize = 'bf16'"));
    Model::tiny("llama").write(project.path("model"));
    let refusal = project.try_build(&[]).exits(2).says("above `max_device_memory` = 2.5 MB");
    assert!(refusal.ran().is_empty() && !project.path("out/m").exists());
    refusal.says("it would fit with quantize = \"w4bf16\"");

    project.edit(
        "Build.toml",
        "seq_length = 128\nquantize = 'bf16'",
        "seq_length = 4096\nquantize = 'w4bf16'",
    );
    project.try_build(&[]).exits(2).says("it would fit with seq_length = 160");
    project.edit("Build.toml", "4096", "160");
    assert!(project.build(&[]).ran().contains(&"m:combine-memory"));

    // Another limit checks the bmodel again, and builds nothing.
    project.edit("Build.toml", "2.5MB", "3MB");
    project.build(&[]).ran_only(&["m:combine-memory"]);
    project.edit("Build.toml", "'3MB'", "6");
    project.try_build(&[]).exits(2).says("only 6 bytes");
    project.edit("Build.toml", "= 6", "= '0.5MB'");
    project.try_build(&[]).exits(2).says("no `seq_length` or `quantize` fits");
}

#[test]
fn a_variant_above_the_limit_is_named_and_keep_going_builds_the_others() {
    let project = Project::new(
        "[llm.m]\nmodel = 'model'\nmax_device_memory = '2.5MB'\nseq_length = 128\n\
         matrix.quantize = ['bf16', 'w4bf16']",
    );
    Model::tiny("llama").write(project.path("model"));
    let run = project.try_build(&["m/block_0:mlir", "-k"]).exits(2).says("`max_device_memory`");
    run.says("cannot build `m.quantize-bf16`").ran_only(&["m.quantize-w4bf16/block_0:mlir"]);
}

#[test]
fn a_built_bmodel_is_held_to_the_limit_to_the_byte() {
    // The checkpoint leaves its matrices in floats, which its config.json does not tell.
    let project = Project::new("[llm.m]\nmodel = 'model'\nseq_length = 128\n");
    let mut checkpoint = Model::tiny("llama").checkpoint();
    checkpoint.config["quantization_config"] =
        json!({"quant_method": "gptq", "bits": 4, "group_size": 64});
    checkpoint.write(project.path("model"));
    let measured = project.run(&["estimate", "--emulator", "--json"]).ok().json();
    let allocated = measured["targets"]["m"]["device_bytes"].as_u64().unwrap();
    let with_limit = |limit: u64| {
        let keys =
            format!("[llm.m]\nmodel = 'model'\nseq_length = 128\nmax_device_memory = {limit}");
        project.write("Build.toml", keys);
        project.try_build(&[])
    };
    with_limit(allocated - 1000).exits(1).says("above `max_device_memory`");
    assert!(!project.path("out/m/m.bmodel").exists());
    with_limit(allocated + 1000).ok();
}

#[test]
fn the_command_tells_what_would_fit_a_limit() {
    let keys = "seq_length = 8192\nmax_input_length = 4096\nquantize = 'bf16'";
    let notes =
        figures(&qwen_7b(&format!("{keys}\nmax_device_memory = '6GB'")))["notes"].to_string();
    let advice = "quantize = \\\"w4bf16\\\" and seq_length = ";
    assert!(notes.contains(advice) && notes.contains("and max_input_length = "), "{notes}");
}

#[test]
fn what_cannot_be_estimated_is_named_and_leaves_the_other_targets() {
    let project = qwen_7b("seq_length = 512");
    project.run(&["estimate"]).exits(2).says("`quantize` must be set");
    project.write("vision/config.json", r#"{"model_type": "qwen2_vl"}"#);
    let more = "quantize = 'bf16'\n[llm.v]\nmodel = 'vision'\nseq_length = 512\n";
    project.write("Build.toml", project.read("Build.toml") + more);
    let run = project.run(&["estimate", "--json"]).exits(1).says("model_type \"qwen2_vl\"");
    assert!(run.json()["targets"]["m"].is_object());
    fs::remove_file(project.path("vision/config.json")).unwrap();
    assert_ne!(project.run(&["estimate", "v"]).says("vision has no config.json").status, 0);
}

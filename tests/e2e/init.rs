//! `mlkiln init` and `mlkiln inspect`, and all else that is known of a model without Python.

use std::fs;

use mlkiln_testkit::Project;
use mlkiln_testkit::checkpoint::{Format, Model};
use serde_json::{Value, json};

/// A folder with no Build.toml, in which any use of Python fails.
fn folder() -> Project {
    let project = Project::new("").with_env("MLKILN_PYTHON", "/nonexistent");
    fs::remove_file(project.path("Build.toml")).unwrap();
    project
}

fn settings(project: &Project) -> Value {
    project.run(&["list", "--json"]).ok().json()["targets"][0]["settings"].clone()
}

/// A GGUF file with one tensor of 32 values in Q8_0.
fn gguf(architecture: &str) -> Vec<u8> {
    let text = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let (short, long) = (|n: u32| n.to_le_bytes().to_vec(), |n: u64| n.to_le_bytes().to_vec());
    let mut bytes = [
        [b"GGUF".to_vec(), short(3), long(1), long(2)].concat(),
        [text("general.architecture"), short(8), text(architecture)].concat(),
        [text(&format!("{architecture}.block_count")), short(4), short(1)].concat(),
        [text("blk.0.attn_q.weight"), short(1), long(32), short(8), long(0)].concat(),
    ]
    .concat();
    bytes.resize(bytes.len().next_multiple_of(32) + 34, 0);
    bytes
}

#[test]
fn init_writes_a_file_that_plans_and_never_overwrites_one() {
    let project = folder();
    Model { dtype: "float16", ..Model::tiny("qwen3") }.write(project.path("Qwen3 \"0.6B\""));
    project.run(&["init", "Qwen3 \"0.6B\""]).ok();
    assert_eq!(settings(&project)["quantize"], "w4f16");
    project.run(&["list", "--nodes"]).ok().says("qwen3--0-6b/block_1:bmodel");

    // Every example in a comment is valid too.
    let written = project.read("Build.toml");
    let is_example = |line: &&str| line.starts_with('[') || line.contains(" = ");
    let lines =
        written.lines().map(|line| line.strip_prefix("# ").filter(is_example).unwrap_or(line));
    let edited = lines.collect::<Vec<_>>().join("\n");
    project.write("Build.toml", &edited);
    project.write("samples.txt", "A text to calibrate on.");
    project.run(&["list", "--nodes"]).ok().says("qwen3--0-6b/lm_head:calibrate");
    project.run(&["list", "--nodes"]).ok().says(".edge/block_kv_1:bmodel");

    project.run(&["init", "Qwen3 \"0.6B\""]).exits(2).says("exists already");
    assert_eq!(project.read("Build.toml"), edited);
}

#[test]
fn init_stays_within_a_sliding_window_and_leaves_experts_in_16_bits() {
    let initialised = |config: Value| {
        let project = folder();
        let mut checkpoint = Model::tiny("qwen3").checkpoint();
        config
            .as_object()
            .unwrap()
            .iter()
            .for_each(|(key, it)| checkpoint.config[key] = it.clone());
        checkpoint.write(project.path("model"));
        project.run(&["init", "model"]).ok();
        project.read("Build.toml")
    };
    let windowed = initialised(json!({"model_type": "gemma3_text", "sliding_window": 48}));
    assert!(windowed.contains("\nseq_length = 48\n"), "{windowed}");
    let unused = json!({"sliding_window": 48, "use_sliding_window": false});
    assert!(!initialised(unused).contains("\nseq_length = 48\n"));
    let masked = json!({"model_type": "gemma4", "sliding_window": 48});
    assert!(!initialised(masked).contains("\nseq_length = 48\n"));
    let experts = initialised(json!({"model_type": "qwen3_moe", "num_experts": 4}));
    assert!(experts.contains("\nquantize = \"bf16\"\n"), "{experts}");
}

#[test]
fn init_takes_a_command_line_however_it_is_pasted() {
    let project = folder();
    Model { format: Format::Awq, ..Model::tiny("qwen2") }.write(project.path("awq"));
    let line =
        "llm_convert.py -m awq -s 512 --processor bm1688 --dynamic --max_pixels 672,896 -o out";
    let words: Vec<_> = line.split(' ').collect();
    let printed = [&words[..], &words[1..], &[line]]
        .map(|words| project.run(&[&["init", "--print"], words].concat()).ok().stdout);
    assert!(printed.iter().all(|text| *text == printed[0]));

    project.write("Build.toml", &printed[0]);
    let settings = settings(&project);
    let values = ["model", "seq_length", "quantize", "chip", "dynamic", "max_pixels"]
        .map(|key| settings[key].clone());
    assert_eq!(json!(values), json!(["awq", 512, "auto", "bm1688", true, [672, 896]]));
    project.run(&["init", "--print"]).exits(2).says("no model");
    project
        .run(&["init", "--print", "awq", "-s", "64", "--chunk_length", "64"])
        .exits(2)
        .says("at most half");
}

#[test]
fn inspect_tells_family_quantisation_and_pieces() {
    let project = folder();
    Model { format: Format::Awq, ..Model::tiny("qwen2") }.write(project.path("awq"));
    project
        .run(&["inspect", "awq"])
        .ok()
        .says("native")
        .says("awq, 4 bits")
        .says("block_0 to block_1");

    project.write(
        "vl/config.json",
        json!({"model_type": "qwen3_5", "text_config": {"num_hidden_layers": 1}}).to_string(),
    );
    let found = project.run(&["inspect", "--json", "vl"]).exits(1).says("no .safetensors").json();
    assert_eq!(found["frontend"], "upstream");
    assert_eq!(
        found["pieces"],
        json!(["vit", "embedding", "embedding_cache", "lm_head", "block_0", "block_cache_0"])
    );

    project.write("m.gguf", gguf("qwen3"));
    project.run(&["inspect", "m.gguf"]).exits(1).says("Q8_0, 8 bits").says("w8f16");
    project.write("m.bmodel", "not one");
    project.run(&["inspect", "m.bmodel"]).exits(1).says("m.bmodel");
}

#[test]
fn what_no_converter_takes_is_refused_before_python_is_needed() {
    let project = folder();
    let build = |keys: &str| {
        project.write("Build.toml", format!("[llm.m]\nseq_length = 128\n{keys}\n"));
        project.try_build(&[]).exits(2)
    };
    project.write("bert/config.json", r#"{"model_type": "bert"}"#);
    build("model = 'bert'").says("\"bert\"").says("qwen3_vl");
    project.write("vl/config.json", r#"{"model_type": "qwen2_vl"}"#);
    build("model = 'vl'\nmax_pixels = [100, 100]").says("max_pixels = [112, 112]");
    build("model = 'vl'\nmax_pixels = [112, 112]\nfrontend = 'native'").says("remove `frontend`");
    project.write("phi/config.json", r#"{"model_type": "phi3", "sliding_window": 64}"#);
    project.write("Build.toml", "[llm.m]\nseq_length = 128\nmodel = 'phi'");
    project.try_build(&[]).exits(1).says("seq_length of at most 64");

    project.write("vl.gguf", gguf("qwen3vl"));
    build("model = 'vl.gguf'").says("no mmproj*.gguf");
    project.write("mmproj-a.gguf", gguf("clip"));
    build("model = 'vl.gguf'").says("MLKILN_PYTHON");
    project.write("MMPROJ-b.gguf", gguf("clip"));
    build("model = 'vl.gguf'").says("MMPROJ-b.gguf, mmproj-a.gguf");
    build("model = 'vl.gguf'\nmmproj = 'mmproj-a.gguf'").says("MLKILN_PYTHON");
}

#[test]
fn a_damaged_gguf_file_is_an_error_and_never_a_crash() {
    let (project, whole) = (folder(), gguf("qwen3"));
    let mut rng = fastrand::Rng::with_seed(7);
    for _ in 0..60 {
        let mut bytes = whole.clone();
        bytes[rng.usize(..whole.len())] = rng.choice([0, 1, 9, 0x7F, 0xFF]).unwrap();
        bytes.truncate(rng.usize(..whole.len() * 4));
        project.write("m.gguf", &bytes);
        let run = project.run(&["inspect", "m.gguf"]);
        assert!(
            run.status == 0 || (run.status == 1 && run.stderr.contains("m.gguf")),
            "{bytes:?}: {}",
            run.stderr
        );
    }
}

#[test]
fn every_command_accepts_and_refuses_what_the_build_does() {
    let project = folder();
    let awq = Model { format: Format::Awq, ..Model::tiny("llama") }.checkpoint();
    let mut cut = Model::tiny("llama").checkpoint();
    cut.tensors.remove("model.norm.weight");
    let mut bridged = awq.clone();
    bridged.config["model_type"] = json!("minicpm");
    for (checkpoint, mode, status, words) in [
        (&awq, "w4f16", 0, ""),
        (&awq, "w8f16", 2, "already quantised"),
        (&bridged, "w4bf16", 2, "already quantised"),
        (&cut, "bf16", 1, "no tensor model.norm.weight"),
    ] {
        checkpoint.write(project.path("model"));
        project.write(
            "Build.toml",
            format!("[llm.m]\nmodel = 'model'\nseq_length = 64\nquantize = '{mode}'"),
        );
        let flags = ["-m", "model", "-s", "64", "-q", mode];
        for command in
            [&["plan"][..], &["inspect", "m"], &["init", "--print"], &["convert", "--dry_run"]]
        {
            let flags = if command.len() == 1 || command[1] == "m" { &[][..] } else { &flags };
            project.run(&[command, flags].concat()).exits(status).says(words);
        }
    }
    project.run(&["inspect", "model"]).exits(1).says("no tensor model.norm.weight");
}

//! Files from llama.cpp's own converter and quantiser give the weights that it dequantises and the
//! tokens that it gives. tests/slow/gguf.rs does the same for SmolLM2.

use std::fs;
use std::process::Command;

use mlkiln_gguf::Header;
use mlkiln_testkit::checkpoint::Model;
use mlkiln_testkit::gguf::Gguf;
use mlkiln_testkit::upstream::{self, Reference, assert_same_model};
use mlkiln_testkit::{Project, llama_cpp, repository};
use serde_json::{Value, json};

/// The values of each tensor of a file, as bits, and the type that they are stored in.
fn decoded(project: &Project, file: &str) -> Vec<(String, String, Vec<u32>)> {
    let bytes = fs::read(project.path(file)).unwrap();
    let part =
        |range: std::ops::Range<u64>| bytes[range.start as usize..range.end as usize].to_vec();
    let header = Header::parse(|range| Ok(part(range)), bytes.len() as u64).unwrap();
    let decode = |tensor: mlkiln_gguf::Tensor| {
        let mut values = Vec::new();
        tensor.kind().unwrap().decode(&part(tensor.data()), &mut values);
        (tensor.name, tensor.dtype, values.into_iter().map(f32::to_bits).collect())
    };
    header.tensors.into_iter().map(decode).collect()
}

#[test]
fn converted_files_give_llama_cpps_weights_and_tokens() {
    let project = Project::new("").with_env("MLKILN_PYTHON", "/nonexistent");
    let mut checkpoint = Model { layers: 1, vocab: 640, ..Model::tiny("llama") }.checkpoint();
    checkpoint.config["rope_parameters"] = json!({"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0,
        "low_freq_factor": 1.0, "high_freq_factor": 1.1, "original_max_position_embeddings": 8192});
    checkpoint.write(project.path("model"));
    let text = repository().join("docs/llm.md");
    let script = |arguments: &[&str]| {
        let mut python = llama_cpp::python();
        python.args(["-c", include_str!("tokens.py")]).arg(llama_cpp::program("llama-tokenize"));
        upstream::succeed(python.arg(&text).args(arguments).current_dir(&project.root))
    };
    script(&["train"]);
    llama_cpp::convert(&project.path("model"), &project.path("BF16.gguf"));

    let mut types = std::collections::BTreeSet::new();
    for format in
        ["F16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K_M", "Q5_K_M", "Q4_K_M"]
    {
        llama_cpp::quantize(&project.path("BF16.gguf"), &project.path("small.gguf"), format);
        llama_cpp::quantize(&project.path("small.gguf"), &project.path("F32.gguf"), "F32");
        let [ours, theirs] = ["small.gguf", "F32.gguf"].map(|file| decoded(&project, file));
        assert_eq!(ours.len(), theirs.len());
        for (ours, theirs) in ours.into_iter().zip(theirs) {
            assert!(
                (&ours.0, "F32", &ours.2) == (&theirs.0, &theirs.1, &theirs.2),
                "{format} {}",
                ours.0
            );
            types.insert(ours.1);
        }
    }
    assert_eq!(types.len(), 12, "{types:?}");

    let mut split = Command::new(llama_cpp::program("llama-gguf-split"));
    split.args(["--split-max-tensors", "5", "--no-tensor-first-split", "small.gguf", "part"]);
    upstream::succeed(split.current_dir(&project.root));
    let models = [
        ("source", "model"),
        ("converted", "BF16.gguf"),
        ("split", "part-00001-of-00004.gguf"),
        ("values", "F32.gguf"),
    ];
    let table = |(name, model)| {
        format!("[llm.{name}]\nmodel = '{model}'\nseq_length = 64\nquantize = 'bf16'\n")
    };
    let mut tables = models.map(table).concat();

    // Byte pairs, under each way of cutting words that has patterns of its own.
    let trained: Value = serde_json::from_str(&project.read("pairs.json")).unwrap();
    let ways = ["default", "gpt-2", "smollm", "qwen2", "smaug-bpe", "llama-bpe", "tekken"];
    for pre in ways {
        let mut gguf = Gguf::of(&Model { layers: 1, vocab: 640, ..Model::tiny("llama") });
        for (key, value) in trained.as_object().unwrap() {
            gguf = gguf.with(&format!("tokenizer.ggml.{key}"), value.clone());
        }
        project.write(format!("{pre}.gguf"), gguf.with("tokenizer.ggml.pre", json!(pre)).bytes());
        tables +=
            &format!("[llm.{pre}]\nmodel = '{pre}.gguf'\nseq_length = 64\nquantize = 'bf16'\n");
    }
    project.write("Build.toml", tables);
    project.build(&[]);
    for pair in [["converted", "source"], ["split", "values"]] {
        let [ours, twin] = pair.map(|name| project.path(format!("out/{name}/{name}.bmodel")));
        assert_same_model(&ours, &twin);
    }
    let pairs = ways.map(|pre| format!("{pre}.gguf=out/{pre}/config"));
    let mut arguments = vec!["compare", "BF16.gguf=out/converted/config"];
    arguments.extend(pairs.iter().map(String::as_str));
    assert_eq!(script(&arguments).matches("the same tokens").count(), 8);
}

#[test]
fn moved_blocks_give_upstreams_bmodel() {
    for (name, mode) in [("gguf_tied_q4_0", "w4bf16"), ("gguf_tied_q8_0", "w8bf16")] {
        let file = upstream::tiny(name).join(format!("{name}.gguf"));
        let project = Project::new(&format!(
            "[llm.m]\nmodel = {file:?}\nseq_length = 128\nquantize = '{mode}'"
        ));
        let run = project.clone().with_env("MLKILN_PYTHON", "/nonexistent").build(&[]);
        assert!(!run.stderr.contains("quantised again"));
        let reference = Reference::of(&file, &[&format!("--quantize={mode}"), "--seq_length=128"]);
        assert_same_model(&project.path("out/m/m.bmodel"), &reference.file("bmodel"));
    }
}

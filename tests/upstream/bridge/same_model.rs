//! The bridge gives the same model as `llm_convert.py`. qwen3_vl is compared where it is built
//! anyway, in `rebuilds`.

use std::fs;
use std::process::Command;

use mlkiln_testkit::upstream::{self, Reference};
use mlkiln_testkit::{Project, repository, toolchain_dir};
use serde_json::{Value, json};

use super::{assert_as_upstream, bmodel, flags, project, table};

/// Builds all cases in one project, which pays for Python and for each kernel once.
fn build(cases: &[(&str, Value)]) -> Project {
    let names: Vec<_> = cases.iter().map(|case| case.0).collect();
    let tables: String = cases.iter().map(|(name, keys)| table(name, name, keys)).collect();
    let project = project(&names, &tables);
    let run = project.build(&[]);
    assert_eq!(run.stderr.matches(super::PYTHON).count(), 1);
    assert!(!run.stderr.contains("Correcting"), "{}", run.stderr);
    project
}

fn same_as_upstream(cases: &[(&str, Value)]) {
    let project = build(cases);
    for (name, keys) in cases {
        assert_as_upstream(&project, name, name, keys);
    }
}

/// Compares a model with a dynamic vit with upstream's. without_noise.py says why that needs more.
fn assert_as_upstream_without_noise(project: &Project, (name, keys): &(&str, Value)) {
    let reference = Reference::of(&project.path(name), &flags(keys));
    let compiles = (0..6).map(|number| {
        let (vit, copy) = (format!("{name}/vit:bmodel"), project.outside(&format!("{number}")));
        project.run(&["cache", "evict", &vit]).ok();
        assert!(project.build(&[name]).ran().contains(&&*vit));
        fs::copy(bmodel(project, name), &copy).unwrap();
        copy
    });
    upstream::succeed(
        Command::new("python3")
            .env("PYTHONPATH", repository().join("tools"))
            .args(["-B", "-c", include_str!("without_noise.py")])
            .args([toolchain_dir(), reference.file("bmodel")])
            .args(compiles),
    );
    let config = project.path(format!("out/{name}/config"));
    upstream::assert_same_files(&config, &reference.dir.join("config"));
}

#[test]
fn vision_families() {
    let cases = [
        (
            "qwen2_5_vl",
            json!({"quantize": "w4bf16", "max_pixels": "112,112", "frontend": "upstream"}),
        ),
        (
            "qwen2_vl",
            json!({"quantize": "w8bf16", "max_pixels": "112,112", "chip": "bm1688", "dynamic": true, "embedding_disk": true}),
        ),
    ];
    let project = build(&cases);
    assert_as_upstream(&project, "qwen2_5_vl", "qwen2_5_vl", &cases[0].1);
    assert_as_upstream_without_noise(&project, &cases[1]);
}

#[test]
fn linear_attention_with_a_history() {
    let keys = json!({"quantize": "w4bf16", "max_pixels": "128,128", "use_history_kv": true, "chunk_length": 64});
    let cases = [("qwen3_5", keys)];
    assert_as_upstream_without_noise(&build(&cases), &cases[0]);
}

#[test]
fn experts_and_other_storage_formats() {
    same_as_upstream(&[
        ("qwen2_moe", json!({"quantize": "bf16"})),
        ("fp8", json!({})),
        ("gguf_tied_q4_0", json!({"quantize": "w4bf16", "frontend": "upstream"})),
        ("gguf_tied_q8_0", json!({"quantize": "w8bf16", "frontend": "upstream"})),
    ]);
}

/// The Rust front end is itself compared with upstream, so this needs no conversion by upstream.
#[test]
fn both_front_ends_agree() {
    let cases = [
        ("awq", "awq", json!({"chip": "cv186x", "do_sample": true, "max_input_length": 64})),
        ("split", "qwen3", json!({"quantize": "w4bf16", "num_device": 2})),
        ("lora", "qwen3_tied", json!({"quantize": "w4bf16", "lora_max_rank": 8})),
    ];
    let tables = cases.iter().map(|(target, name, keys)| {
        // Pickled weights are bridged by themselves.
        let other =
            if *name == "qwen3_tied" { "model = \"pickled\"" } else { "frontend = \"upstream\"" };
        format!("{}[llm.{target}.variant.bridged]\n{other}\n", table(target, name, keys))
    });
    let project = project(&["awq", "qwen3", "qwen3_tied", "pickled"], &tables.collect::<String>());
    let run = project.build(&[]);
    for (target, ..) in cases {
        let bridged = format!("{target}.bridged");
        assert_eq!(run.node(&format!("{bridged}/block_0:convert"))["status"], "ran");
        upstream::assert_same_model(&bmodel(&project, &bridged), &bmodel(&project, target));
    }
}

//! Qwen's vision models on every chip: the same as upstream's, and linked as they are compiled.

use std::fs;

use mlkiln_testkit::Project;
use mlkiln_testkit::checkpoint::vision::VisionModel;
use mlkiln_testkit::checkpoint::{Fill, Format, Model};
use mlkiln_testkit::upstream::{self, Reference};

const CHIPS: [&str; 5] = ["bm1684x", "bm1688", "cv186x", "bm1684x2", "bm1690"];

/// Converts `model` with the `flags` of `llm_convert.py`, and with that program itself.
fn assert_as_upstream(model: &VisionModel, flags: &str) {
    let project = Project::new("").with_env("MLKILN_PYTHON", "/nowhere");
    model.checkpoint().write(project.path("model"));
    let pixels = if model.language.family == "qwen3" { "128,256" } else { "112,224" };
    let flags = format!("-s 128 --max_pixels {pixels} {flags}");
    let flags: Vec<_> = flags.split(' ').collect();
    project.run(&[&["convert", "-m", "model", "-o", "ours"], &flags[..]].concat()).ok();
    let ours = Reference { dir: project.path("ours") };
    let theirs = Reference::of(&project.path("model"), &flags);
    upstream::assert_same_model(&ours.file("bmodel"), &theirs.file("bmodel"));
    upstream::assert_same_files(&ours.dir.join("config"), &theirs.dir.join("config"));
}

fn model(family: &str, dtype: &'static str, format: Format, tied: bool) -> VisionModel {
    let tiny = VisionModel::tiny(family);
    VisionModel { language: Model { dtype, format, tied, ..tiny.language }, ..tiny }
}

#[test]
fn qwen2_5_vl_is_as_upstream() {
    let gptq = Format::Gptq { bits: 8 };
    for (dtype, format, tied, flags) in [
        ("bfloat16", Format::Float, true, "-q w4bf16 -c bm1688 --dynamic --embedding_disk"),
        ("float16", Format::Float, false, "-q w8f16 -c cv186x --chunk_length 32"),
        ("bfloat16", gptq, false, "-c bm1684x2"),
        ("bfloat16", Format::Float, true, "-q bf16 --use_history_kv"),
    ] {
        assert_as_upstream(&model("qwen2_5_vl", dtype, format, tied), flags);
    }
}

#[test]
fn qwen3_vl_is_as_upstream() {
    for (dtype, format, tied, flags) in [
        ("bfloat16", Format::Float, true, "-q w4bf16 --max_input_length 64 --lora_max_rank 8"),
        ("bfloat16", Format::Awq, false, "-c bm1688 --do_sample --embedding_disk"),
        ("float16", Format::Float, true, "-q w8f16 -c cv186x --dynamic"),
        ("bfloat16", Format::Float, false, "-q w8bf16 -c bm1684x2"),
        ("bfloat16", Format::Float, false, "-q bf16 -c bm1690"),
    ] {
        assert_as_upstream(&model("qwen3_vl", dtype, format, tied), flags);
    }
}

/// Two layers of a published tower, for a small image and for the default one.
fn assert_linked_as_compiled(published: VisionModel, small: &str) {
    let language = Model::tiny(published.language.family);
    let mut checkpoint =
        VisionModel { language, depth: 2, special_layers: vec![1], ..published }.checkpoint();
    checkpoint.tensors.values_mut().for_each(|tensor| tensor.fill = Fill::Quick);
    let project = Project::new("");
    checkpoint.write(project.path("model"));
    let cases =
        CHIPS.iter().flat_map(|chip| ["", small].map(|size| format!("chip = '{chip}'\n{size}")));
    for keys in cases.chain(["dynamic = true".to_owned()]) {
        let table = "[llm.m]\nmodel = 'model'\nseq_length = 64\nquantize = 'bf16'\nruntime = 'own'";
        project.write("Build.toml", format!("{table}\n{keys}\n"));
        let bytes = |flags: &[&str], method| {
            let run = project.build(&[&["m/vit:bmodel"], flags].concat());
            assert_eq!(run.node("m/vit:bmodel")["method"], method, "{keys}\n{}", run.stderr);
            assert!(!run.stderr.contains("weights of full size"), "{keys}\n{}", run.stderr);
            fs::read(project.path("out/m/pieces/vit/bmodel/vit.bmodel")).unwrap()
        };
        assert!(bytes(&[], "linked") == bytes(&["--no-link"], "compiled"), "{keys}");
    }
}

#[test]
fn the_tower_of_qwen2_5_vl_is_linked_as_compiled() {
    assert_linked_as_compiled(VisionModel::qwen2_5_vl_3b(), "max_pixels = [224, 224]");
}

#[test]
fn the_tower_of_qwen3_vl_is_linked_as_compiled() {
    assert_linked_as_compiled(VisionModel::qwen3_vl_2b(), "max_pixels = [256, 256]");
}

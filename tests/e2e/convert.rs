//! `mlkiln convert` writes `llm_convert.py`'s output folder, and never a stale one.

use std::fs;

use mlkiln_testkit::Project;
use mlkiln_testkit::checkpoint::{Model, edit_tensor};
use serde_json::{Value, json};

const CONVERT: &[&str] = &["convert", "-m", "Tiny-Llama/", "-s", "128", "-q", "bf16"];
const OUT: &str = "tiny-llama_bm1684x_bf16";
const STEM: &str = "tiny-llama_bf16_seq128_bm1684x_1dev_static";

fn project() -> Project {
    let project = Project::new("");
    fs::remove_file(project.path("Build.toml")).unwrap();
    Model { layers: 1, ..Model::tiny("llama") }.write(project.path("Tiny-Llama"));
    project
}

fn bmodels(project: &Project) -> Vec<String> {
    let names = fs::read_dir(project.path(OUT))
        .unwrap()
        .flatten()
        .map(|entry| entry.file_name().into_string().unwrap());
    let mut names: Vec<_> = names.filter(|name| name.ends_with(".bmodel")).collect();
    names.sort();
    names
}

fn with<'a>(flags: &[&'a str]) -> Vec<&'a str> {
    [CONVERT, flags].concat()
}

#[test]
fn a_changed_model_gets_a_new_bmodel_and_an_unchanged_one_does_not() {
    let project = project();
    project.run(CONVERT).ok();
    let [first] = &bmodels(&project)[..] else { panic!("one bmodel") };
    assert!(first.starts_with(STEM), "{first}");
    assert!(project.read(format!("{OUT}/model.log")).contains("[block_cache_0]"));
    assert_eq!(
        project.read(format!("{OUT}/config/config.json")),
        project.read("Tiny-Llama/config.json")
    );
    assert!(!project.path("out").exists() && !project.path("Build.lock").exists());

    let old = format!("{OUT}/{STEM}_20200101_000000.bmodel");
    fs::rename(project.path(OUT).join(first), project.path(&old)).unwrap();
    project.run(&with(&["--again", "--debug"])).ok().says("0 ran").says(&old);
    assert_eq!(bmodels(&project).len(), 1);
    assert!(project.read(format!("{OUT}/{STEM}/block_0/block_0.mlir")).contains("module @block_0"));
    let piece = project
        .run(&["inspect", "--json", &format!("{OUT}/{STEM}/lm_head/lm_head.bmodel")])
        .ok()
        .json();
    assert_eq!(piece["nets"][0]["stages"][0]["inputs"][0]["shape"], json!([1, 256]));
    project.run(&["inspect", &old]).ok().says("5 nets").says("block_cache_0 (static");

    edit_tensor(project.path("Tiny-Llama/model.safetensors"), "lm_head.weight");
    project.run(&with(&["--again", "--report", "report.json"])).ok();
    let [kept, new] = &bmodels(&project)[..] else { panic!("two bmodels") };
    assert_ne!(
        fs::read(project.path(OUT).join(kept)).unwrap(),
        fs::read(project.path(OUT).join(new)).unwrap()
    );
    let report: Value = serde_json::from_str(&project.read("report.json")).unwrap();
    assert_eq!(report["targets"]["tiny-llama"]["outputs"][0], format!("./{OUT}/{new}"));

    project.run(&with(&["--only_mlir", "-o", "modules"])).ok();
    assert!(project.path("modules/tmp_mlir_analyse/block_0/block_0.mlir").exists());
}

#[test]
fn mistakes_and_dry_runs_write_nothing() {
    let project = project();
    project.run(&with(&["--dry_run", "-c", "bm1688"])).ok().says("model_type             = llama");
    for (flags, advice) in [
        (&["--dynamic_vit"][..], "deprecated"),
        (&["--input_length_list"], "dynamic"),
        (&["-q", "w4f16"], "\"w4bf16\""),
        (&["-s", "0"], "seq_length"),
        (&["--max_pixels", "640"], "max_pixels"),
        (&["--use_history_kv", "--max_input_length", "8"], "chunk_length"),
        (&["-o", "Tiny-Llama/out"], "choose another folder"),
        (&["-o", "Tiny-Llama/config.json/x"], "is not a folder"),
        (&["-m", "Tiny-Lama"], "Tiny-Lama"),
    ] {
        project.run(&with(flags)).exits(2).says(advice);
    }
    project.run(&CONVERT[..3]).exits(2).says("--seq_length");
    assert_eq!(fs::read_dir(&project.root).unwrap().count(), 1);
}

#[test]
fn errors_name_flags_and_the_successors_of_dropped_ones() {
    let project = project();
    for (flags, advice) in [
        (&["--use_block_with_kv", "--max_input_length", "8"][..], "set `--chunk_length` instead"),
        (&["--num_device", "2", "--distribute_strategy", "pp"], "use --distribute_strategy \"tp\""),
        (&["--max_prefill_kv_length", "4096"], "`--use_history_kv`"),
        (&["--share_prompt"], "`--use_history_kv`"),
        (&["--qwen_asr"], "remove it"),
    ] {
        let run = project.run(&with(flags)).exits(2).says(advice);
        assert!(!run.stderr.contains("-->"), "{}", run.stderr);
    }
    project.write("Tiny-Llama/adapter_config.json", "{}");
    project.run(CONVERT).exits(2).says("`--adapter \"Tiny-Llama/\"`").says("`--no-adapter`");
}

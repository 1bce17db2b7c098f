//! Which of Sophgo's demo programs run a target, and the key `runtime`.

use mlkiln_testkit::checkpoint::Model;
use mlkiln_testkit::{Project, Run};
use serde_json::json;

const TARGET: &str = "[llm.m]\nmodel = 'model'\nseq_length = 128\nquantize = 'w4bf16'\n";

fn project() -> Project {
    let project = Project::new(TARGET);
    Model::tiny("llama").write(project.path("model"));
    project
}

/// Plans the target with these keys, and builds a node that needs no compiler.
fn plan(project: &Project, keys: &str) -> Run {
    project.write("Build.toml", format!("{TARGET}{keys}\n"));
    project.try_build(&["m/block_0:mlir"])
}

#[test]
fn a_build_names_the_programs_that_fit() {
    let project = project();
    let runtimes = |run: Run| run.report["targets"]["m"]["runtimes"].clone();
    let built = project.build(&[]).says("Qwen2_5");
    assert_eq!(runtimes(built), json!(["Qwen3", "MiniCPM4", "Qwen2_5", "Llama3"]));

    // The key shapes no piece.
    project.write("Build.toml", format!("{TARGET}runtime = 'Llama3'"));
    project.build(&[]).ran_only(&[]);
    project.write("Build.toml", format!("{TARGET}max_input_length = 64"));
    assert_eq!(runtimes(project.build(&[])), json!(["Qwen3", "MiniCPM4"]));
    let manifest = project.read("out/m/mlkiln-manifest.json");
    assert!(manifest.contains("MiniCPM4") && !manifest.contains("Llama3"), "{manifest}");
}

#[test]
fn a_named_program_refuses_what_it_cannot_run() {
    let project = project();
    for (program, keys, cause, other) in [
        ("Qwen2_5", "max_input_length = 64", "`max_input_length` below", "can: Qwen3, MiniCPM4"),
        ("qwen2_5", "use_history_kv = true", "`use_history_kv`", "can: Qwen3;"),
        ("Llama3", "dynamic = true", "no mask input", "can: Qwen3;"),
        ("Llama3", "do_sample = true", "`do_sample`", "Qwen2_5"),
        ("Qwen3", "chip = 'bm1690'", "a runtime of its own", "Qwen3/python_demo_v7"),
        ("Qwen3_VL", "", "model_type \"llama\"", "Llama3"),
        ("Llama3/python_demo", "dynamic = true", "no mask input", "can: Qwen3;"),
    ] {
        let keys = format!("runtime = '{program}'\n{keys}");
        plan(&project, &keys).exits(2).says("cannot run").says(cause).says(other);
    }
    plan(&project, "runtime = 'Qwen25'").exits(2).says("Qwen2_5");
    plan(&project, "runtime = 'mine'").exits(2).says("Step3_VL");
    plan(&project, "runtime = 'Qwen3/python_demo'").ok();
    plan(&project, "runtime = 'Qwen3/pyhton_demo'").exits(2).says("mean `Qwen3/python_demo`");
    plan(&project, "runtime = 'Qwen2_5'\nmax_input_length = 128\nchunk_length = 32").ok();
    plan(&project, "runtime = 'Qwen3'\nuse_history_kv = true\ndo_sample = true").ok();
}

#[test]
fn a_target_that_no_program_fits_needs_its_own() {
    let project = project();
    for (keys, cause) in [
        ("embedding_disk = true", "no embedding nets"),
        ("lora_max_rank = 8", "`lora_max_rank`"),
        ("num_device = 2", "`num_device`"),
        ("num_device = 3\ndistribute_strategy = 'pp'", "\"pp\""),
        ("chip = 'bm1690'\ndynamic = true", "bm1690"),
    ] {
        plan(&project, keys).exits(2).says(cause).says("runtime = \"own\"");
        plan(&project, &format!("{keys}\nruntime = 'own'")).ok();
        plan(&project, &format!("{keys}\nonly_mlir = true")).ok();
    }
}

#[test]
fn a_bridged_family_is_refused_before_python_is_needed() {
    let project = project();
    for (family, keys, cause) in [
        ("qwen2_vl", "max_pixels = [28, 28]\nmax_input_length = 64", "`max_input_length`"),
        ("chatglm", "", "set `do_sample`"),
        ("janus", "", "model_type \"janus\""),
        ("lfm2_vl", "", "is wrong for model_type \"lfm2_vl\""),
        ("unlimited-ocr", "", "its vision tower lacks the windows"),
    ] {
        let mut checkpoint = Model::tiny("llama").checkpoint();
        checkpoint.config["model_type"] = family.into();
        checkpoint.write(project.path("model"));
        project.write("Build.toml", format!("{TARGET}{keys}\n"));
        let run = project.try_build(&[]).exits(2).says(cause).says("runtime = \"own\"");
        assert!(run.ran().is_empty());
    }
}

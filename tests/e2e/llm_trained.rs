//! A task that trains feeds an `[llm]` target in one build.

use std::fs;

use mlkiln_testkit::Project;
use mlkiln_testkit::checkpoint::{Fill, Model, edit_tensor};
use mlkiln_testkit::upstream::assert_same_model;
use serde_json::{Value, json};

const BUILD: &str = "
[task.tune]
run = 'cp -r source checkpoint; cp -r trained lora; cp note checkpoint/trainer_state.json'
inputs = ['source', 'trained', 'note']
outputs = ['checkpoint', 'lora']
[llm.m]
model = 'out/tune/checkpoint'
adapter = 'out/tune/lora'
seq_length = 64
quantize = 'w4bf16'
[llm.m.variant.direct]
model = 'source'
adapter = 'trained'
";

fn project() -> Project {
    let project = Project::new(BUILD).with_env("MLKILN_PYTHON", "/nonexistent");
    Model::tiny("llama").write(project.path("source"));
    let mut adapter = Model::tiny("llama").checkpoint();
    adapter.tensors.clear();
    adapter.config =
        json!({"peft_type": "LORA", "target_modules": ["q_proj"], "layers_to_transform": 0});
    for (half, shape) in [("A", [8, 256]), ("B", [256, 8])] {
        let name = format!("base_model.model.model.layers.0.self_attn.q_proj.lora_{half}.weight");
        adapter.add(&name, "F32", &shape, Fill::Around(0.0, 0.05));
    }
    adapter.write(project.path("trained"));
    for (from, to) in
        [("config.json", "adapter_config.json"), ("model.safetensors", "adapter_model.safetensors")]
    {
        fs::rename(project.path("trained").join(from), project.path("trained").join(to)).unwrap();
    }
    project.write("note", "1");
    project
}

#[test]
fn a_model_and_an_adapter_may_be_a_tasks_outputs() {
    let project = project();
    project.run(&["plan", "m"]).ok().says("tune");
    project.run(&["inspect", "m"]).exits(2).says("mlkiln build tune");
    project.build(&["m", "m.direct"]);
    let same = || {
        assert_same_model(
            &project.path("out/m/m.bmodel"),
            &project.path("out/m.direct/m.direct.bmodel"),
        )
    };
    same();
    let manifest: Value =
        serde_json::from_str(&project.read("out/m/mlkiln-manifest.json")).unwrap();
    assert!(manifest.to_string().contains("w4bf16") && manifest.to_string().contains("runtimes"));

    // Nothing is read from the delivered folder.
    project.build(&["tune"]);
    project.run(&["inspect", "m"]).ok().says("block_0 to block_1");
    fs::remove_dir_all(project.path("out/tune")).unwrap();
    project.build(&["m"]).ran_only(&[]);
    project.run(&["list", "--nodes"]).ok().says("m/block_1:bmodel");

    // Training again rebuilds only the pieces whose tensors came out differently.
    project.write("note", "2");
    assert!(project.build(&["m"]).ran().iter().all(|id| id.starts_with("tune")));
    edit_tensor(project.path("source/model.safetensors"), "model.layers.1.mlp.up_proj.weight");
    let run = project.build(&["m"]);
    assert!(
        run.ran().contains(&"m/block_1:bmodel") && !run.ran().iter().any(|id| id.contains("_0:"))
    );

    // A checkpoint that the cache has lost is trained again when a piece needs it.
    let size = fs::metadata(project.path("source/model.safetensors")).unwrap().len();
    let blobs = mlkiln_testkit::files_below(&project.cache);
    let is_checkpoint = |blob: &&std::path::PathBuf| fs::metadata(blob).unwrap().len() == size;
    blobs.iter().filter(is_checkpoint).for_each(|blob| fs::remove_file(blob).unwrap());
    project.build(&["m"]).ran_only(&[]);
    project.edit("Build.toml", "seq_length", "symmetric = true\nseq_length");
    assert!(project.build(&["m"]).ran().iter().any(|id| id.starts_with("tune")));
    project.build(&["m.direct"]);
    same();
}

#[test]
fn a_mistake_in_a_tasks_output_is_named_and_delivers_nothing() {
    let project = project();
    project.try_build(&["m", "--set", "m.model=out/tune/chekpoint"]).exits(2).says("did you mean");
    project.edit("source/config.json", "\"vocab_size\": 512", "\"vocab_size\": 500");
    project
        .try_build(&["m"])
        .exits(1)
        .says("out/tune/checkpoint/model.safetensors")
        .says("[500, 256]");
    assert!(!project.path("out/m").exists());
}

//! plan, explain, graph, log, diff and manifests, on tasks and on a model.

use mlkiln_testkit::Project;
use mlkiln_testkit::checkpoint::{Model, edit_tensor};
use serde_json::{Value, json};

const CHAIN: &str = r#"
[task.a]
run = "echo talking; cp in o"
inputs = ["in"]
outputs = ["o"]
[task.b]
run = "cp out/a/o o"
inputs = ["out/a/o"]
outputs = ["o"]
"#;

fn chain() -> Project {
    let project = Project::new(CHAIN);
    project.write("in", "1");
    project
}

#[test]
fn plan_says_what_would_run_and_runs_nothing() {
    let project = chain();
    project
        .run(&["plan"])
        .ok()
        .says("would run  a: never built")
        .says("may run  b: depends on a")
        .says("a guess");
    assert!(!project.path("out").exists());
    project.build(&[]).ran_only(&["a", "b"]);
    project.run(&["plan"]).ok().says("nothing to run: 2 nodes cached");
    project.write("in", "2");
    let plan = project.run(&["plan", "--json"]).ok().json();
    assert_eq!(plan["nodes"][0]["reasons"], json!(["file in changed"]));
    assert_eq!(
        (&plan["would_run"], &plan["may_run"], &plan["without_history"]),
        (&json!(1), &json!(1), &json!(0))
    );
    assert!(plan["estimated_seconds"].as_f64().unwrap() > 0.0);
}

#[test]
fn explain_names_the_first_cause_before_and_after_the_build() {
    let project = chain();
    project.build(&[]);
    project.write("in", "2");
    project.run(&["explain", "b"]).ok().says("b may run").says("from a: file in changed");
    project.build(&[]);
    project.build(&[]);
    let last = project.run(&["explain", "b", "--json"]).ok().json();
    assert_eq!(
        last["nodes"],
        json!([{"id": "b", "build": "last", "status": "ran", "reasons": ["out/a/o changed"],
                "causes": [{"node": "a", "reason": "file in changed"}]}])
    );
}

#[test]
fn the_log_of_a_cached_node_comes_with_it_to_another_project() {
    let project = chain();
    project.build(&[]);
    let other = project.sibling("other", CHAIN);
    other.write("in", "1");
    other.build(&[]).ran_only(&[]);
    assert_eq!(other.run(&["log", "a"]).ok().stdout, "talking\n");
    assert_eq!(other.run(&["log", "a", "--json"]).ok().json()["nodes"][0]["log"], "talking\n");
    assert_eq!(
        other.read("out/b/mlkiln-manifest.json"),
        project.read("out/b/mlkiln-manifest.json")
    );
}

#[test]
fn quiet_verbose_and_colour_are_honoured() {
    let project = chain();
    assert_eq!(project.build(&["-q"]).stderr, "");
    project.write("in", "2");
    project.build(&["-v"]).says("because file in changed").says("| talking");
    let forced = project.clone().with_env("CLICOLOR_FORCE", "1");
    assert!(forced.build(&[]).stderr.contains('\x1b'));
    assert!(!forced.with_env("NO_COLOR", "1").build(&[]).stderr.contains('\x1b'));
}

#[test]
fn doctor_names_what_is_missing() {
    let project = chain();
    let project = project.clone().with_env("MLKILN_TOOLCHAIN_DIR", project.outside("none"));
    assert_eq!(project.run(&["doctor", "--json"]).ok().json()["ok"], true);
    project.with_env("PATH", "/nonexistent").run(&["doctor"]).exits(1).says("`make`, `cc`, `c++`");
}

#[test]
fn a_model_is_explained_drawn_compared_and_built_in_pieces() {
    const TENSOR: &str = "model.layers.3.mlp.up_proj.weight";
    let project = Project::new("[llm.m]\nmodel = 'model'\nseq_length = 128\nquantize = 'w4bf16'");
    Model { layers: 5, ..Model::tiny("llama") }.write(project.path("model"));

    project.build(&["m/block_1:mlir"]).ran_only(&["m/block_1:mlir"]);
    assert!(project.read("out/m/pieces/block_1/mlir/block_1.mlir").contains("top.MatMul"));
    project.run(&["plan"]).ok().says("m/block_{0,2..4}:mlir: never built");
    project.build(&[]);
    project.build(&["m/block_2"]).ran_only(&[]).says("out/m/pieces/block_2/bmodel/block_2.bmodel");

    let graph = project.run(&["graph", "--json"]).ok().json();
    let edge = json!({"from": "m/block_{0..4}:bmodel", "to": "m:combine"});
    assert!(graph["edges"].as_array().unwrap().contains(&edge), "{graph}");
    project
        .run(&["graph", "--format", "mermaid", "--unfolded"])
        .ok()
        .says("[\"m/block_3:bmodel\"]");

    let manifest: Value =
        serde_json::from_str(&project.read("out/m/mlkiln-manifest.json")).unwrap();
    let bmodel = std::fs::read(project.path("out/m/m.bmodel")).unwrap();
    assert_eq!(
        manifest["outputs"]["m.bmodel"],
        json!({"size": bmodel.len(), "blake3": mlkiln_cache::Digest::of(&bmodel)})
    );
    assert!(manifest["nodes"]["block_3:mlir"]["sources"][format!("tensor {TENSOR}")].is_string());
    assert!(manifest["provenance"]["toolchain"].to_string().contains("1.30.2"));
    project.write("before.json", manifest.to_string());
    project.run(&["diff", "before.json", "m", "--exit-code"]).ok().says("the same");

    edit_tensor(project.path("model/model.safetensors"), TENSOR);
    project.run(&["explain"]).ok().says(&format!("tensor {TENSOR} changed"));
    project.build(&[]);
    project.run(&["explain", "m:combine"]).ok().says(&format!("tensor {TENSOR} changed"));
    let diff = project.run(&["diff", "before.json", "out/m/m.bmodel", "--json"]).ok().json();
    assert_eq!(
        diff["sources"].as_array().unwrap().iter().map(|c| &c["name"]).collect::<Vec<_>>(),
        [&json!(format!("tensor {TENSOR}"))]
    );

    project.edit("Build.toml", "seq_length", "q_group_size = 32\nseq_length");
    project.run(&["explain", "m/block_3:bmodel"]).ok().says("q_group_size 64 -> 32");
    project.build(&[]);
    project.run(&["explain", "m/block_3:bmodel"]).ok().says("q_group_size 64 -> 32");
    project
        .run(&["diff", "before.json", "m", "--exit-code"])
        .exits(1)
        .says("q_group_size 64 -> 32");
}

#[test]
fn diff_reads_the_files_and_not_only_their_manifests() {
    let project = Project::new(
        "[task.t]\nrun = 'mkdir -p d/e/f d/empty; echo 1 > d/e/f/x; echo 2 > d/y'\noutputs = ['d']",
    );
    let other = project.sibling("other", &project.read("Build.toml"));
    project.build(&[]);
    other.build(&[]);
    let diff = |a: &str, b: &str| {
        project.run(&["diff", "--exit-code", &format!("out/t/{a}"), &format!("../other/out/t/{b}")])
    };
    diff("", "").ok().says("the same");
    diff("", "mlkiln-manifest.json").ok().says("the same");
    diff("d/y", "d/y").ok().says("the same");
    diff("d/y", "d/e/f/x").exits(1).says("the outputs differ");

    project.write("out/t/d/y", "3\n");
    diff("d/y", "d/y").exits(1).says("y changed");
    diff("d/e/f/x", "d/e/f/x").ok();
    diff("", "").exits(1).says("d/y changed").says("is not as it was delivered");
    diff("d/y", "mlkiln-manifest.json").exits(1).says("d/y changed");
    std::fs::remove_file(project.path("out/t/d/y")).unwrap();
    diff("", "").exits(1).says("d/y only in the second");
}

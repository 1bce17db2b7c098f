//! Manifests as inputs, what they carry on, and tracing a file back to its build.

use std::fs;

use mlkiln_testkit::checkpoint::Model;
use mlkiln_testkit::{Project, binary};
use serde_json::Value;

const CHAIN: &str = "
[task.a]
run = 'cp in o'
inputs = ['in']
outputs = ['o']
[task.named]
run = 'cp out/a/mlkiln-manifest.json m.json'
inputs = ['out/a/mlkiln-manifest.json']
outputs = ['m.json']
[task.file]
run = 'cat out/a/o out/a/o > p'
inputs = ['out/a/o']
outputs = ['p']";

fn manifest(project: &Project, target: &str) -> Value {
    serde_json::from_str(&project.read(format!("out/{target}/mlkiln-manifest.json"))).unwrap()
}

#[test]
fn a_manifest_is_an_input_and_only_its_readers_follow_it() {
    let project = Project::new(CHAIN);
    project.write("in", "1");
    project.build(&["named"]).ran_only(&["a", "named"]);
    project.build(&[]).ran_only(&["file"]);
    assert_eq!(project.read("out/named/m.json"), project.read("out/a/mlkiln-manifest.json"));
    project.edit("Build.toml", "cp in o", "cat in > o");
    project.build(&[]).ran_only(&["a", "named"]);
    assert_eq!(project.read("out/named/m.json"), project.read("out/a/mlkiln-manifest.json"));
    assert_eq!(manifest(&project, "file")["upstream"]["a"]["settings"]["run"], "cat in > o");
}

#[test]
fn a_models_manifest_and_provenance_reach_the_end_of_a_chain() {
    let project = Project::new(&format!(
        "[llm.m]\nmodel = 'model'\nseq_length = 128\nquantize = 'bf16'
        [task.checked]
        run = 'mlkiln check out/m; cp out/m/mlkiln-manifest.json m.json'
        tools = ['{}']
        inputs = ['out/m']
        outputs = ['m.json']
        [task.last]
        run = 'wc -c < out/checked/m.json > n'
        inputs = ['out/checked/m.json']
        outputs = ['n']",
        binary().display()
    ));
    Model::tiny("llama").write(project.path("model"));
    project.build(&["last"]);
    project.build(&[]).ran_only(&[]);
    assert_eq!(project.read("out/checked/m.json"), project.read("out/m/mlkiln-manifest.json"));
    let carried = &manifest(&project, "last")["upstream"]["m"];
    assert_eq!(carried["provenance"], manifest(&project, "m")["provenance"]);
    assert!(carried["provenance"]["tools"]["tpu_mlir"].is_string());
    assert_eq!(carried["settings"]["quantize"], "bf16");

    // A bmodel is stored in sections, so its digest is not that of any blob.
    project.run(&["which", "out/m/m.bmodel"]).ok().says("[llm] m").says("quantize = bf16");
    project.run(&["which", "out/last/n"]).ok().says("made from [llm] m");
    fs::remove_dir_all(project.cache.join("v1/projects")).unwrap();
    project.run(&["status", "--exit-code"]).ok();
}

#[test]
fn diff_names_the_input_that_changed_and_takes_whole_folders() {
    let project = Project::new(CHAIN);
    project.write("in", "1");
    project.build(&["a", "file"]);
    fs::rename(project.path("out"), project.path("old")).unwrap();
    project.build(&["a", "file"]);
    project.run(&["diff", "old", "out", "--exit-code"]).ok().says("are the same: 2 targets");
    project.write("in", "2");
    project.build(&[]);
    project.run(&["diff", "old/file", "file"]).ok().says("out/a/o changed");
    let whole = project.run(&["diff", "old", "out", "--exit-code"]).exits(1);
    whole.says("==> a\n").says("file in changed").says("named is only in the second");
}

#[test]
fn a_file_is_traced_after_out_has_moved_on() {
    let project = Project::new(CHAIN);
    let shared = format!("--remote-cache=file://{}", project.outside("shared").display());
    project.write("in", "1");
    let commit = project.commit();
    project.build(&["file"]);
    fs::copy(project.path("out/file/p"), project.outside("sent")).unwrap();
    // A build with nothing to do still brings the shared cache up to date.
    project.build(&["file", &shared]).ran_only(&[]);
    project.write("in", "2");
    project.build(&["file"]);

    let found = project.run(&["which", "../sent", "--json"]).ok().json();
    assert_eq!(found["made_by"][0]["target"], "file");
    assert_eq!(found["made_by"][0]["commit"], commit);
    project.run(&["which", "out/file/p"]).ok().says(&format!("{commit}-dirty"));
    fs::remove_dir_all(&project.cache).unwrap();
    project.run(&["which", "out/file/p"]).ok().says("[task] file");
    fs::remove_file(project.path("Build.toml")).unwrap();
    project.run(&["which", "../sent"]).exits(1).says("--remote-cache");
    project.run(&["which", "../sent", &shared]).ok().says("p of [task] file");
    project.run(&["which", "out"]).exits(1).says("is a folder");
}

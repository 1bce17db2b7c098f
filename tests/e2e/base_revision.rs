//! `--base REV`: what differs from a git revision, and which targets that reaches.

use std::fs;
use std::os::unix::fs::symlink;

use mlkiln_testkit::Project;
use mlkiln_testkit::checkpoint::Model;
use serde_json::{Value, json};

const BUILD: &str = "
[task.a]
run = 'cat data/* weights > o'
inputs = ['data', 'weights']
outputs = ['o']
env = { MODE = 'fast' }
[task.b]
run = 'cp out/a/o p'
inputs = ['out/a/o']
outputs = ['p']
[task.c]
run = 'cat links/latest *.txt ../beyond > q'
inputs = ['links/latest', '*.txt', '../beyond']
outputs = ['q']";

/// A repository whose weights git ignores.
fn repository() -> Project {
    let project = Project::new(BUILD);
    for file in ["data/x", "weights", "v1", "notes.txt", "links/other", "../beyond"] {
        project.write(file, file);
    }
    project.write(".gitignore", "weights\n");
    symlink("../v1", project.path("links/latest")).unwrap();
    project.commit();
    project
}

type Change = fn(&Project);

#[track_caller]
fn reached(project: &Project, expected: &[&str]) -> Value {
    let targets = project.run(&["plan", "--base", "main", "--json"]).ok().json()["targets"].take();
    let names: Vec<_> = targets.as_object().unwrap().keys().collect();
    assert_eq!(names, expected, "{targets:#}");
    targets
}

#[test]
fn each_change_reaches_its_targets_and_no_others_without_a_cache() {
    let changes: [(Change, &[&str]); 9] = [
        (|it| it.write("README", "words"), &[]),
        (|it| it.edit("Build.toml", "[task.c]", "# A comment.\n[task.c]"), &[]),
        (|it| it.write("data/x", "new"), &["a", "b"]),
        (|it| it.write("data/untracked", "new"), &["a", "b"]),
        (|it| fs::remove_file(it.path("data/x")).unwrap(), &["a", "b"]),
        (|it| it.write("v1", "behind a link"), &["c"]),
        (|it| it.write("more.txt", "in a glob"), &["c"]),
        (|it| it.edit("Build.toml", "[task.b]", "[task.renamed]"), &["b", "renamed"]),
        (|it| it.edit("Build.toml", "MODE = 'fast' }", "MODE = 'fast' }\ntimeout = 9"), &["a"]),
    ];
    let project = repository();
    for (change, expected) in changes {
        change(&project);
        let status = project.git(&["status", "--porcelain"]);
        reached(&project, expected);
        assert_eq!(project.git(&["status", "--porcelain"]), status);
        project.git(&["reset", "-q", "--hard"]);
        project.git(&["clean", "-q", "-f"]);
    }
    assert!(!project.path("out").exists());
}

#[test]
fn a_setting_is_shown_with_both_values_and_a_cache_adds_the_outputs() {
    let project = repository();
    project.build(&[]);
    project.edit("Build.toml", "'fast'", "'exact'");
    project.run(&["plan", "--base", "HEAD"]).ok().says("env.MODE: fast -> exact").says("reads a");
    let targets = reached(&project, &["a", "b"]);
    assert_eq!(targets["a"]["base"]["outputs"]["o"]["size"], 13);
    assert_eq!(targets["a"]["head"]["outputs"], Value::Null);
    let page = project.run(&["build", "--base", "main", "--summary"]).ok().stdout;
    assert!(
        page.contains("fast -\\> exact") && page.contains("the outputs are the same"),
        "{page}"
    );
}

#[test]
fn weights_that_are_neither_tracked_nor_ignored_are_on_both_sides() {
    let project = repository();
    fs::remove_file(project.path(".gitignore")).unwrap();
    reached(&project, &[]);
}

#[test]
fn a_project_below_the_top_with_a_checkpoint_names_its_changed_file() {
    let project = Project::new("");
    project.write("ml/Build.toml", "[llm.m]\nmodel = '../w'\nseq_length = 128\nquantize = 'bf16'");
    Model::tiny("llama").write(project.path("w"));
    project.commit();
    let plan = || project.run(&["-C", "ml", "plan", "--base", "HEAD", "--json"]).ok().json();
    assert_eq!(plan()["targets"], json!({}));
    let mut weights = fs::read(project.path("w/model.safetensors")).unwrap();
    *weights.last_mut().unwrap() ^= 1;
    project.write("w/model.safetensors", weights);
    let inputs = plan()["targets"]["m"]["inputs"].take();
    assert!(inputs[0]["name"].as_str().unwrap().ends_with("w/model.safetensors"), "{inputs}");
}

#[test]
fn a_base_that_cannot_be_had_is_refused_before_anything_runs() {
    let project = repository();
    project.try_build(&["--base", "no-such"]).exits(2).says("`no-such`").ran_only(&[]);
    project.run(&["plan", "--base=--help"]).exits(2).says("no revision");
    fs::remove_dir_all(project.path(".git")).unwrap();
    project.run(&["plan", "--base", "main"]).exits(2).says("needs a git repository");
}

#[test]
fn the_page_has_the_figures_and_the_bmodels_hash_of_both_sides_from_a_bundle() {
    let project = Project::new("[llm.m]\nmodel = 'model'\nseq_length = 128\nquantize = 'bf16'");
    Model::tiny("llama").write(project.path("model"));
    project.commit();
    let before = project.build(&[]).report["targets"]["m"].take();
    project.run(&["cache", "export", "../bundle"]).ok();
    let ci = project.git_clone("ci");
    ci.run(&["cache", "import", "../bundle"]).ok();
    ci.edit("Build.toml", "128", "256");
    let review = ci.run(&["plan", "--base", "main", "--json"]).ok().json();
    let Value::Object(target) = &review["targets"]["m"] else { panic!("{review:#}") };
    assert_eq!(target["base"]["outputs"]["m.bmodel"], before["files"]["out/m/m.bmodel"]);
    assert_eq!(target["base"]["estimate"], before["estimate"]);
    let memory = |side: &str| target[side]["estimate"]["device_bytes"].as_u64().unwrap();
    assert!(memory("base") < memory("head"));

    project.write("Build.toml", project.read("Build.toml") + "\ntimeout = 900");
    let page = project.run(&["build", "--base", "main", "--summary"]).ok().stdout;
    assert!(page.contains("| Device memory |") && page.contains("| device\\_bytes | "), "{page}");
}

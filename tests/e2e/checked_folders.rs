//! `mlkiln check` tells whoever receives a delivered folder whether it is whole.

use std::fs;

use mlkiln_testkit::checkpoint::Model;
use mlkiln_testkit::{Damage, Project};
use serde_json::json;

#[test]
fn each_missing_changed_and_extra_file_is_named_without_a_project_or_a_cache() {
    let project = Project::new(
        "[task.t]\nrun = 'mkdir -p d/empty; echo one > a; echo two > d/b'\noutputs = ['a', 'd']",
    );
    project.build(&[]);
    fs::rename(project.path("out/t"), project.path("sent")).unwrap();
    fs::remove_file(project.path("Build.toml")).unwrap();
    fs::remove_dir_all(&project.cache).unwrap();
    project.run(&["check", "sent"]).ok().says("sent is whole: 3 files");

    Damage::Altered.apply(&project.path("sent/a"));
    Damage::Removed.apply(&project.path("sent/d/b"));
    project.write("sent/d/empty/c", "");
    project.run(&["check", "sent"]).exits(1).says("changed  a").says("missing  d/b");
    assert_eq!(
        project.run(&["check", "sent", "--json"]).exits(1).json(),
        json!({"ok": false, "listed": 3, "missing": ["d/b"], "changed": ["a"], "extra": ["d/empty/c"]})
    );
    project.run(&["check", "."]).exits(1).says("has no mlkiln-manifest.json");
    assert!(!project.cache.exists());
}

#[test]
fn a_piece_in_the_folder_is_held_against_its_own_manifest() {
    let project = Project::new("[llm.m]\nmodel = '../model'\nseq_length = 128\nquantize = 'bf16'");
    Model::tiny("llama").write(project.outside("model"));
    project.build(&["m", "m/block_0"]);
    project.run(&["check", "out/m"]).ok();
    Damage::Cut.apply(&project.path("out/m/pieces/block_0/bmodel/block_0.bmodel"));
    project.run(&["check", "out/m"]).exits(1).says("changed  pieces/block_0/bmodel/block_0.bmodel");
}

//! What a `[c]` target delivers, and exactly which of its nodes a change reruns.

use std::fs;

use mlkiln_testkit::{Project, files_below, repository};

use crate::c_models::{example, shell, with_module, write_layer};

const CHECK: &str = "check = { inputs = ['x.npy'], expected = ['y.npy'] }";

fn layer(keys: &str) -> Project {
    let project = with_module("", &format!("profile = 'portable'\n{keys}"));
    write_layer(&project, 1.0);
    project
}

fn delivered(project: &Project) -> Vec<String> {
    let files = files_below(&project.path("out/m"));
    let names = files.iter().map(|path| path.file_name().expect("a file").display().to_string());
    let mut names: Vec<_> = names.filter(|name| !name.ends_with("manifest.json")).collect();
    names.sort();
    names
}

#[test]
fn the_example_builds_a_program_that_calls_the_model() {
    let project = example();
    let nodes =
        ["gray:source", "gray:object", "gray:library", "gray:program", "gray:check", "demo"];
    project.build(&[]).ran_only(&nodes);
    assert_eq!(shell(&project, "out/demo/demo"), "red is 0.299\n");
    project.build(&[]).ran_only(&[]);
}

#[test]
fn the_repositorys_own_c_target_needs_no_toolchain() {
    let project = example();
    for file in ["gray.mlir", "image.npy", "gray.npy"] {
        project.write(format!("examples/c/{file}"), fs::read(project.path(file)).unwrap());
    }
    for file in ["Build.toml", "Build.lock"] {
        project.write(file, fs::read(repository().join(file)).unwrap());
    }
    assert_eq!(project.build(&["--locked", "gray"]).node("gray:check")["status"], "ran");
    assert!(project.read("out/gray/gray.h").contains("int gray_run("));
    assert!(!project.outside("toolchains").exists());
}

#[test]
fn each_kind_of_build_delivers_its_files() {
    let source = ["m.c", "m.h", "m_weights.S", "m_weights.bin"];
    let project = layer("build = 'source'\ncompiler = 'none-is-needed'");
    project.build(&[]).ran_only(&["m:source"]);
    assert_eq!(delivered(&project), source);

    project.edit("Build.toml", "'source'\ncompiler = 'none-is-needed'", "'object'");
    project.build(&[]).ran_only(&["m:object", "m:weights"]);
    let objects = ["m.c", "m.h", "m.o", "m_weights.S", "m_weights.bin", "m_weights.o"];
    assert_eq!(delivered(&project), objects);

    project.edit("Build.toml", "'object'", "'library'");
    project.build(&[]).ran_only(&["m:library"]);
    assert_eq!(delivered(&project), [&["libm.a"][..], &source].concat());

    project.edit("Build.toml", "build = 'library'", "weights = 'inline'");
    project.build(&[]).ran_only(&["m:source"]);
    assert_eq!(delivered(&project), ["m.c", "m.h"]);
}

#[test]
fn new_weights_in_the_blob_recompile_no_c() {
    let project = layer(CHECK);
    project.build(&[]).ran_only(&["m:source", "m:object", "m:weights", "m:program", "m:check"]);
    write_layer(&project, 2.0);
    project.build(&[]).ran_only(&["m:source", "m:weights", "m:program", "m:check"]);
    assert!(project.read("out/m/m.c").len() < 2000);
}

#[test]
fn a_change_reruns_only_what_reads_it() {
    let project = layer(CHECK);
    project.build(&[]);
    project.edit("m.mlir", "func.func", "// A comment.\nfunc.func");
    project.build(&[]).ran_only(&["m:source"]);
    project.edit("Build.toml", "{ inputs", "{ tolerance = 0.0, inputs");
    project.build(&[]).ran_only(&["m:check"]);
    project.edit("Build.toml", "check =", "flags = ['-O1']\ncheck =");
    project.build(&[]).ran_only(&["m:object", "m:weights", "m:program", "m:check"]);
    fs::remove_dir_all(project.path("out")).unwrap();
    project.build(&[]).ran_only(&[]);
    assert!(project.path("out/m/m_weights.bin").exists());
}

#[test]
fn the_compiler_is_keyed_by_content_and_not_by_place() {
    let project = layer("build = 'object'\ncompiler = 'tools/first'");
    project.write_script("tools/first", "exec cc \"$@\"");
    project.build(&[]).ran_only(&["m:source", "m:object", "m:weights"]);
    fs::rename(project.path("tools/first"), project.path("tools/second")).unwrap();
    project.edit("Build.toml", "first", "second");
    project.build(&[]).ran_only(&[]);
    project.write_script("tools/second", "exec cc -DNEWER \"$@\"");
    project.build(&[]).ran_only(&["m:object", "m:weights"]);
}

#[test]
fn a_new_assembler_behind_the_same_driver_recompiles() {
    let project = layer("build = 'object'\ncompiler = 'tools/cc'");
    let tools = project.path("tools");
    project.write_script("tools/cc", &format!("exec cc -B'{}/' \"$@\"", tools.display()));
    project.write_script("tools/as", "exec as \"$@\"");
    project.build(&[]);
    project.write_script("tools/as", "exec as --noexecstack \"$@\"");
    project.build(&[]).ran_only(&["m:object", "m:weights"]);
}

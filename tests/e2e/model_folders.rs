//! A Build.toml for each model, below a root that includes them.

use mlkiln_testkit::checkpoint::Model;
use mlkiln_testkit::{Project, Run, Running};
use serde_json::json;

const ROOT: &str = "
include = ['models/**/Build.toml', 'models/*/more/*.toml']
[defaults.task]
env = { CHIP = 'bm1688' }
[task.base]
run = 'echo base > o'
outputs = ['o']";

const OWN: &str = "
[task.NAME]
run = 'cat in > o; echo $CHIP >> o'
inputs = ['in']
outputs = ['o']";

fn project() -> Project {
    let project = Project::new(ROOT);
    for (name, folder) in [("m", "models/m"), ("n", "models/vision/n")] {
        project.write(format!("{folder}/Build.toml"), OWN.replace("NAME", name));
        project.write(format!("{folder}/in"), format!("{name}\n"));
    }
    project.write("models/m/more/extra.toml", "[task.extra]\nrun = ':'\ndefault = false");
    project
}

fn run_in(project: &Project, folder: &str, arguments: &[&str]) -> Run {
    let mut command = project.command(arguments);
    command.current_dir(project.path(folder));
    Running::start(command, None).finish()
}

#[test]
fn a_build_in_a_models_folder_is_the_roots_and_takes_that_models_targets() {
    let project = project();
    run_in(&project, "models/m/more", &["build"]).ok();
    assert_eq!(project.read("out/m/o"), "m\nbm1688\n");
    assert!(!project.path("models/m/out").exists() && !project.path("out/n").exists());
    project.build(&["-C", "models/m", "base"]).ran_only(&["base"]);
    project.build(&["-C", "models/vision"]).ran_only(&["n"]);
    assert_eq!(project.read("out/n/o"), "n\nbm1688\n");
    run_in(&project, "models/m", &["clean"]).ok();
    assert!(!project.path("out/m").exists() && project.path("out/n").exists());
}

#[test]
fn a_models_folder_lists_and_cleans_only_that_models_leftovers() {
    let project = project();
    project.build(&[]);
    // A target that moves is a leftover of the folder that it was last built from.
    project.write("models/m/more/extra.toml", OWN.replace("NAME", "n"));
    project.write("models/m/in", "n\n");
    project.write("models/vision/n/Build.toml", OWN.replace("NAME", "other"));
    project.build(&[]);
    project.edit("Build.toml", "task.base", "task.renamed");
    for file in ["models/m/more/extra.toml", "models/vision/n/Build.toml"] {
        project.write(file, "");
    }
    let leftovers =
        |folder| run_in(&project, folder, &["status", "--json"]).ok().json()["leftovers"].take();
    assert_eq!(leftovers("models/m"), json!(["n"]));
    run_in(&project, "models/m", &["clean", "--stale"]).ok();
    assert!(project.path("out/m").exists());
    assert_eq!(leftovers("."), json!(["base", "other"]));
    run_in(&project, "models/vision/n", &["clean"]).ok();
    assert_eq!(leftovers("."), json!(["base"]));
}

#[test]
fn a_build_file_that_nothing_includes_is_a_project_of_its_own() {
    let project = project();
    project.write("other/Build.toml", "[task.own]\nrun = 'echo \"[$CHIP]\" > o'\noutputs = ['o']");
    project.build(&["-C", "other"]);
    assert_eq!(project.read("other/out/own/o"), "[]\n");
    project.write("Build.toml", "include = ['other/Build.toml'");
    project.try_build(&["-C", "other"]).exits(2).says("my projèct/Build.toml");
}

#[test]
fn a_path_starts_at_the_nearest_build_file_and_out_is_the_roots() {
    let project = project();
    project.write("shared/a", "a\n");
    project.write("shared/b", "b\n");
    project.write("../beyond", "beyond\n");
    project.write_script("models/m/gen.sh", "echo gen; tool");
    project.write_script("shared/tool", "echo tool");
    project.write(
        "models/m/more/extra.toml",
        "[task.extra]
        run = './gen.sh > o; cat in ../../shared/? ../../../beyond out/base/o ../../out/n/o >> o'
        inputs = ['in', '//shared/a', '../../shared/b', '../../../beyond', 'out/base/o', '//out/n/o']
        tools = ['//shared/tool']
        outputs = ['o']",
    );
    project.build(&["extra"]);
    assert_eq!(project.read("out/extra/o"), "gen\ntool\nm\na\nb\nbeyond\nbase\nn\nbm1688\n");
    project.write("models/m/in", "new\n");
    project.build(&["extra"]).ran_only(&["extra"]);

    project.edit("models/m/Build.toml", "['in']", "['shared/a']");
    project.try_build(&["m"]).exits(2).says("models/m/Build.toml").says("//PATH");
    project.build(&["-C", "models/m", "m", "--set", "m.inputs=['in']"]);
}

#[test]
fn equal_words_in_two_models_name_two_files_for_every_kind() {
    let project = Project::new("include = ['*/Build.toml']\n[defaults.llm]\nchip = 'bm1688'");
    for (name, family) in [("a", "llama"), ("b", "qwen2")] {
        Model::tiny(family).write(project.path(format!("{name}/checkpoint")));
        let table =
            format!("[llm.{name}]\nmodel = 'checkpoint'\nseq_length = 128\nquantize = 'bf16'");
        project.write(format!("{name}/Build.toml"), table);
    }
    let listed = project.run(&["-C", "b", "list", "--json"]).ok().json();
    assert_eq!(listed["targets"][0]["settings"]["model"], "b/checkpoint");
    assert_eq!(listed["targets"][0]["settings"]["chip"], "bm1688");
    let built = project.build(&["a/block_0:mlir", "b/block_0:mlir"]);
    assert_ne!(built.node("a/block_0:mlir")["key"], built.node("b/block_0:mlir")["key"]);
}

#[test]
fn a_wildcard_in_include_leaves_out_hidden_folders_and_out() {
    let project = Project::new("include = ['**/Build.toml']");
    project.write("a/b/Build.toml", "[task.found]\nrun = ':'");
    for folder in [".venv/x", "out/copy"] {
        project.write(format!("{folder}/Build.toml"), "broken");
    }
    project.build(&[]).ran_only(&["found"]);
}

#[test]
fn a_models_compiler_runner_and_check_lie_beside_its_build_file() {
    let project = Project::new("include = ['*/Build.toml']");
    for name in ["gray.mlir", "image.npy", "gray.npy"] {
        let example = mlkiln_testkit::repository().join("examples/c").join(name);
        project.write(format!("m/{name}"), std::fs::read(example).unwrap());
    }
    project.write_script("tools/my-cc", "exec /usr/bin/cc \"$@\"");
    project.write_script("m/run.sh", "grep -q 'of the model' \"$1\" && shift && exec \"$@\"");
    project.write("m/board.cfg", "of the model");
    project.write("board.cfg", "of the root");
    project.write(
        "m/Build.toml",
        "[c.gray]
        model = 'gray.mlir'
        compiler = '//tools/my-cc'
        runner = './run.sh board.cfg'
        check = { inputs = ['image.npy'], expected = ['gray.npy'] }",
    );
    assert!(project.build(&[]).ran().contains(&"gray:check"));
    assert!(project.read("out/gray/mlkiln-manifest.json").contains("\"my-cc\": "));
}

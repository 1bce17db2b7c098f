//! `--sandbox`, on a kernel with Landlock.

use mlkiln_testkit::Project;
use mlkiln_testkit::checkpoint::Model;

const PEEKING: &str = "[task.t]\nrun = 'cat \"$AT/secret\" > o'\noutputs = ['o']\nenv = ['AT']";

fn peeking() -> Project {
    let project = Project::new(PEEKING);
    project.write("secret", "undeclared");
    project.clone().with_env("AT", &project.root)
}

#[test]
fn an_undeclared_input_is_caught() {
    let project = peeking();
    project.build(&[]);
    project.try_build(&["--sandbox"]).exits(1).says("Permission denied").says("--sandbox");
    project.edit(
        "Build.toml",
        "\"$AT/secret\" > o'",
        "secret > \"$TMPDIR/o\"; mv \"$TMPDIR/o\" o'\ninputs = ['secret']",
    );
    project.build(&["--sandbox"]).ran_only(&["t"]);
    project.build(&["--sandbox"]).ran_only(&[]);
}

#[test]
fn a_write_outside_the_tasks_folder_is_caught() {
    let project = peeking();
    project.edit("Build.toml", "cat \"$AT/secret\" > o", "touch o \"$AT/litter\"");
    project.try_build(&["--sandbox"]).exits(1);
    assert!(!project.path("litter").exists());
}

#[test]
fn the_compiler_works_inside_it() {
    let project = Project::new("[llm.m]\nmodel = 'model'\nseq_length = 128\nquantize = 'w4bf16'");
    Model::tiny("llama").write(project.path("model"));
    assert!(project.build(&["--sandbox"]).ran().contains(&"m:combine"));
}

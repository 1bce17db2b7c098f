//! Which edits to mlkiln's own source make nodes run again. Each is compiled for real.

use std::fs;
use std::path::Path;
use std::process::Command;

use mlkiln_testkit::checkpoint::Model;
use mlkiln_testkit::upstream::succeed;
use mlkiln_testkit::{Project, Run, Running, dev_dir, repository};

const BUILD: &str = "
[llm.m]
model = '../model'
seq_length = 128
quantize = 'w4bf16'
[task.t]
run = 'echo > o'
outputs = ['o']";

const PACKER: &str = "steps/tpu/src/pack/quantize.rs";
const CODE: &str = "const _: u8 = 1;\n";

/// Adds each text to the end of its file in `source`, compiles that, and builds `project` with it.
fn build_after(project: &Project, source: &Path, edits: &[(&str, &str)]) -> Run {
    for (file, text) in edits {
        let old = fs::read_to_string(source.join(file)).unwrap();
        fs::write(source.join(file), old + text).unwrap();
    }
    let target = dev_dir().join("install-target");
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--locked", "-p", "mlkiln", "--target-dir"]).arg(&target);
    succeed(cargo.current_dir(source));
    let report = project.outside("report.json");
    let mut build = Command::new(target.join("debug/mlkiln"));
    build.args(["build", "--report"]).arg(&report).current_dir(&project.root);
    build.env("MLKILN_CACHE_DIR", &project.cache);
    Running::start(build, Some(report)).finish().ok()
}

#[test]
fn only_an_edit_to_the_code_of_a_node_reruns_it() {
    let project = Project::new(BUILD);
    Model::tiny("llama").write(project.outside("model"));
    project.build(&[]);
    let source = project.outside("source");
    fs::create_dir(&source).unwrap();
    let copy = r#"git ls-files -z | xargs -0 cp --parents -t "$0""#;
    succeed(Command::new("sh").args(["-c", copy]).arg(&source).current_dir(repository()));

    let harmless = [
        (PACKER, "// A comment.\n#[cfg(test)]\nmod more_tests {}\n"),
        ("engine/graph/src/lib.rs", CODE),
        ("engine/exec/src/lib.rs", CODE),
        ("tasks/command/src/lib.rs", CODE),
        ("src/main.rs", CODE),
    ];
    build_after(&project, &source, &harmless).ran_only(&[]);

    let run = build_after(&project, &source, &[(PACKER, CODE)]);
    // A layer's prompt and decode nets share their packed weights, and either may name that node.
    let ran = run.ran();
    assert!(ran.iter().any(|id| id.ends_with("_1:weights")), "{ran:?}");
    assert!(ran.contains(&"m/block_1:bmodel"), "{ran:?}");
    assert_eq!(run.node("t")["status"], "cached");
}

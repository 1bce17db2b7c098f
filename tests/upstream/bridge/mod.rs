//! Models that go through upstream's own converters.

mod faults;
mod published;
mod rebuilds;
mod same_model;

use std::path::PathBuf;
use std::process::Command;

use mlkiln_testkit::upstream::{self, Reference};
use mlkiln_testkit::{Project, Run};
use serde_json::Value;

/// What a build says when it starts Python.
const PYTHON: &str = "Python for upstream's converters";

/// A project with a copy of each of these checkpoints of tools/make_tiny.py, under its name.
fn project(names: &[&str], build_toml: &str) -> Project {
    let project = Project::new(build_toml).with_env("MLKILN_PYTHON", upstream::environment());
    for name in names {
        upstream::succeed(
            Command::new("cp").arg("-r").arg(upstream::tiny(name)).arg(&project.root),
        );
    }
    project
}

/// What names the checkpoint `name` in such a project.
fn model(name: &str) -> String {
    if name.starts_with("gguf") { format!("{name}/{name}.gguf") } else { name.to_owned() }
}

/// The target `target` of the checkpoint `name`, with 128 tokens and these keys.
fn table(target: &str, name: &str, keys: &Value) -> String {
    let lines = keys.as_object().unwrap().iter().map(|(key, value)| format!("{key} = {value}\n"));
    format!(
        "[llm.{target}]\nmodel = {:?}\nseq_length = 128\nruntime = \"own\"\n{}",
        model(name),
        lines.collect::<String>()
    )
}

/// `llm_convert.py`'s flags for the same.
fn flags(keys: &Value) -> Vec<String> {
    let flag = |(key, value): (&String, &Value)| match value {
        Value::Bool(_) => format!("--{key}"),
        Value::String(text) => format!("--{key}={text}"),
        other => format!("--{key}={other}"),
    };
    let shared = keys.as_object().unwrap().iter().filter(|(key, _)| *key != "frontend");
    shared.map(flag).chain(["--seq_length=128".to_owned()]).collect()
}

fn bmodel(project: &Project, target: &str) -> PathBuf {
    project.path(format!("out/{target}/{target}.bmodel"))
}

/// Asserts that `target` is what upstream makes of the checkpoint `name`.
fn assert_as_upstream(project: &Project, target: &str, name: &str, keys: &Value) {
    let reference = Reference::of(&project.path(model(name)), &flags(keys));
    upstream::assert_same_model(&bmodel(project, target), &reference.file("bmodel"));
    upstream::assert_same_files(
        &project.path(format!("out/{target}/config")),
        &reference.dir.join("config"),
    );
}

fn edit_config(project: &Project, name: &str, edit: impl FnOnce(&mut Value)) {
    let path = format!("{name}/config.json");
    let mut config = serde_json::from_str(&project.read(&path)).unwrap();
    edit(&mut config);
    project.write(path, config.to_string());
}

/// The pieces of `target` whose node `step` ran.
fn ran<'a>(run: &'a Run, target: &str, step: &str) -> Vec<&'a str> {
    let piece = |id: &'a str| {
        id.strip_prefix(target)?.strip_prefix('/')?.strip_suffix(step)?.strip_suffix(':')
    };
    run.ran().into_iter().filter_map(piece).collect()
}

//! The released interface still exists: commands, flags, variables, keys and JSON fields.
//!
//! tests/released/interface.txt has a line for each. docs/development.md says how a release adds
//! its lines.

use std::collections::BTreeSet;
use std::fs;

use mlkiln_testkit::checkpoint::Model;
use mlkiln_testkit::{Project, binary, repository};
use serde_json::Value;

const BUILD: &str = "
[task.a]
run = 'echo talking; cp in o'
inputs = ['in']
outputs = ['o']
[task.b]
run = 'cp out/a/o p'
inputs = ['out/a/o']
outputs = ['p']
[task.bad]
run = 'echo cause; exit 3'";

/// Queries whose JSON answers are pinned. They run after a build and an edit.
const QUERIES: &[&str] = &[
    "plan",
    "explain",
    "list",
    "list --nodes",
    "graph",
    "log a",
    "diff a b",
    "doctor",
    "inspect ../model",
    "cache stats",
    "cache verify",
    "cache gc",
];

/// Objects whose keys are the user's names, and not part of the interface.
const MAPS: &[&str] = &["targets", "outputs", "nodes", "sources", "results", "settings"];

/// The commands below `command`, and the flags of each.
fn add_commands(project: &Project, command: &[&str], lines: &mut BTreeSet<String>) {
    let help = project.run(&[command, &["--help"]].concat()).ok().stdout;
    let name = [&["mlkiln"], command].concat().join(" ");
    for line in help.lines().map(str::trim_start) {
        let flags = line.split([' ', ',']).filter(|word| !word.is_empty());
        for flag in flags.take_while(|word| word.starts_with('-') && word.len() > 1) {
            let flag = flag.split(['[', '=', '.']).next().unwrap();
            // A global flag is listed once.
            if !lines.contains(&format!("flag mlkiln {flag}")) {
                lines.insert(format!("flag {name} {flag}"));
            }
        }
    }
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    for child in listed.map_while(|line| line.split_whitespace().next()) {
        if child != "help" {
            lines.insert(format!("command {name} {child}"));
            add_commands(project, &[command, &[child]].concat(), lines);
        }
    }
}

/// The keys and choices that a JSON Schema allows below `path`.
fn add_keys(path: &str, schema: &Value, lines: &mut BTreeSet<String>) {
    for (name, inner) in schema["properties"].as_object().into_iter().flatten() {
        lines.insert(format!("key {path}.{name}"));
        // These hold the keys of their kind once more.
        if !["variant", "matrix", "defaults"].contains(&name.as_str()) {
            add_keys(&format!("{path}.{name}"), inner, lines);
        }
    }
    if schema["additionalProperties"].is_object() {
        add_keys(&format!("{path}.*"), &schema["additionalProperties"], lines);
    }
    for choice in schema["enum"].as_array().into_iter().flatten() {
        lines.insert(format!("choice {path} {choice}"));
    }
    for inner in ["anyOf", "oneOf", "allOf"].iter().filter_map(|name| schema[name].as_array()) {
        inner.iter().for_each(|inner| add_keys(path, inner, lines));
    }
}

fn add_fields(path: &str, answer: &Value, lines: &mut BTreeSet<String>) {
    let is_map = MAPS.iter().any(|name| path.ends_with(&format!(".{name}")));
    for (name, inner) in answer.as_object().into_iter().flatten() {
        let path = format!("{path}.{}", if is_map { "*" } else { name });
        add_fields(&path, inner, lines);
        lines.insert(format!("field {path}"));
    }
    for inner in answer.as_array().into_iter().flatten() {
        add_fields(&format!("{path}[]"), inner, lines);
    }
}

/// The variables that the manual names and whose names the program holds.
fn add_variables(lines: &mut BTreeSet<String>) {
    let pages = fs::read_dir(repository().join("docs")).unwrap();
    let manual: String =
        pages.map(|page| fs::read_to_string(page.unwrap().path()).unwrap()).collect();
    let program = String::from_utf8_lossy(&fs::read(binary()).unwrap()).into_owned();
    let words = manual.split(|letter: char| !letter.is_ascii_uppercase() && letter != '_');
    let prefixes = ["MLKILN_", "HF_", "AWS_", "XDG_", "GITHUB_", "NO_"];
    let names = words.filter(|word| prefixes.iter().any(|prefix| word.starts_with(prefix)));
    for name in BTreeSet::from_iter(names).into_iter().filter(|name| program.contains(name)) {
        lines.insert(format!("variable {name}"));
    }
}

fn interface() -> BTreeSet<String> {
    let project = Project::new(BUILD);
    let mut lines = BTreeSet::new();
    add_commands(&project, &[], &mut lines);
    add_variables(&mut lines);

    add_keys("Build", &project.run(&["schema"]).ok().json(), &mut lines);

    Model::tiny("llama").write(project.outside("model"));
    project.write("in", "1");
    add_fields("report", &project.try_build(&["--keep-going"]).exits(1).report, &mut lines);
    let manifest = serde_json::from_str(&project.read("out/b/mlkiln-manifest.json")).unwrap();
    add_fields("manifest", &manifest, &mut lines);
    project.write("in", "2");
    for query in QUERIES {
        let words: Vec<_> = query.split(' ').chain(["--json"]).collect();
        add_fields(query, &project.run(&words).json(), &mut lines);
    }
    lines
}

#[test]
fn nothing_that_a_release_offered_is_gone() {
    let offered = interface();
    let all: String = offered.iter().map(|line| format!("{line}\n")).collect();
    fs::write(concat!(env!("CARGO_TARGET_TMPDIR"), "/interface.txt"), all).unwrap();
    let released = fs::read_to_string(repository().join("tests/released/interface.txt")).unwrap();
    assert!(released.lines().count() > 300);
    let gone: Vec<_> = released.lines().filter(|line| !offered.contains(*line)).collect();
    assert!(gone.is_empty(), "{gone:#?}");
}

//! What mlkiln writes for other programs, read by those programs.

use std::process::Command;

use mlkiln_testkit::{Project, Run, Running, files_below, repository};
use serde_json::{Value, json};

fn outside(project: &Project, program: &str, arguments: &[&str]) -> Run {
    let mut command = Command::new(program);
    command.args(arguments).current_dir(&project.root);
    Running::start(command, None).finish()
}

/// Which of `files` Python's jsonschema accepts.
fn valid_by_schema(project: &Project, files: &[String]) -> Vec<bool> {
    const CHECK: &str = "import json, jsonschema, tomllib\n\
        schema = json.load(open('schema.json'))\n\
        jsonschema.Draft7Validator.check_schema(schema)\n\
        validator = jsonschema.Draft7Validator(schema)\n\
        print(json.dumps([validator.is_valid(tomllib.loads(t)) for t in json.load(open('files.json'))]))";
    project.write("schema.json", project.run(&["schema"]).ok().stdout);
    project.write("files.json", json!(files).to_string());
    serde_json::from_value(outside(project, "/usr/bin/python3", &["-c", CHECK]).ok().json())
        .unwrap()
}

#[test]
fn the_schema_and_mlkiln_agree_on_every_key() {
    const VALUES: [&str; 8] = [
        "true",
        "64",
        "-1",
        "0.5",
        "[672, 896]",
        "[true]",
        "{ no_such_key = [] }",
        "'no such value'",
    ];
    let project = Project::new("");
    let schema = project.run(&["schema"]).ok().json();
    let kinds = schema["properties"]["defaults"]["properties"].as_object().unwrap();
    let mut files = Vec::new();
    for (kind, table) in kinds {
        files.push(format!("[defaults.{kind}]\nno_such_key = 1"));
        for (key, rule) in table["properties"].as_object().unwrap() {
            let choices = rule["enum"]
                .as_array()
                .into_iter()
                .flatten()
                .chain(rule.get("default"))
                .map(Value::to_string);
            // A time or a size is a string with a grammar of its own, which the schema leaves open.
            let others = VALUES
                .iter()
                .filter(|value| !(rule["type"].is_array() && value.starts_with(['\'', '-'])));
            files.extend(
                choices
                    .chain(others.map(|&v| v.to_owned()))
                    .map(|value| format!("[defaults.{kind}]\n{key} = {value}")),
            );
        }
    }
    assert!(files.len() > 300);
    for (file, valid) in files.iter().zip(valid_by_schema(&project, &files)) {
        project.write("Build.toml", file);
        assert_eq!(project.run(&["list"]).status == 0, valid, "{file}");
    }
}

#[test]
fn the_schema_accepts_every_build_file_of_the_repository_and_its_manual() {
    let mut files = vec![std::fs::read_to_string(repository().join("Build.toml")).unwrap()];
    for path in
        ["examples", "docs"].into_iter().flat_map(|folder| files_below(&repository().join(folder)))
    {
        let text = || std::fs::read_to_string(&path).unwrap();
        if path.ends_with("Build.toml") {
            files.push(text());
        } else if path.extension().is_some_and(|end| end == "md") {
            let text = text();
            let blocks =
                text.split("```toml\n").skip(1).filter_map(|rest| rest.split("```").next());
            files
                .extend(blocks.filter(|block| !block.contains("version = 1\n")).map(str::to_owned));
        }
    }
    for (file, valid) in files.iter().zip(valid_by_schema(&Project::new(""), &files)) {
        assert!(valid, "{file}");
    }
}

#[test]
fn graphviz_draws_the_graph_with_names_as_text() {
    let project = Project::new(
        "[task.'a\"<b>&amp;']\nrun = ':'\n[task.c]\nrun = ':'\ninputs = ['out/a\"<b>&amp;']",
    );
    project.write("graph.dot", project.run(&["graph"]).ok().stdout);
    outside(&project, "dot", &["-Tsvg", "graph.dot"])
        .ok()
        .says(">a&quot;&lt;b&gt;&amp;amp;<")
        .says("n0&#45;&gt;n1");
}

#[test]
fn bash_completes_commands_and_flags() {
    let project = Project::new("");
    project.write("mlkiln.bash", project.run(&["completions", "bash"]).ok().stdout);
    let script = ". ./mlkiln.bash; COMP_WORDS=(mlkiln build --keep-g); COMP_CWORD=2; _mlkiln mlkiln --keep-g build; echo $COMPREPLY";
    assert_eq!(outside(&project, "bash", &["-c", script]).ok().stdout, "--keep-going\n");
}

#[test]
fn groff_sets_the_manual_pages_without_warnings() {
    let project = Project::new("");
    project.write("main.1", project.run(&["man"]).ok().stdout);
    project.run(&["man", "--out-dir", "man"]).ok();
    for (page, word) in [("main.1", "Build.toml"), ("man/mlkiln-cache-gc.1", "budget")] {
        assert_eq!(
            outside(&project, "groff", &["-man", "-Tascii", "-P-cbou", "-rHY=0", "-wmac", page])
                .ok()
                .says(word)
                .stderr,
            ""
        );
    }
}

//! A build while it runs: what tasks print, events for programs, and `--watch`.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use mlkiln_testkit::{Project, Running, wait_until};
use serde_json::Value;

/// A project whose task prints, and then waits until the file `go` is beside the project.
fn training() -> Project {
    let project = Project::new("").with_env("KEY", "a long secret");
    project.write(
        "Build.toml",
        format!(
            r#"[task.train]
            run = '''echo "epoch 1 $KEY"; printf 'step 1\rstep 2 of many, which is the last line\r'
            printf '%20s'; until [ -e {} ]; do sleep 0.05; done; printf '\ndone'; echo w > o'''
            outputs = ['o']
            secrets = ['KEY']"#,
            project.outside("go").display()
        ),
    );
    project
}

/// Builds, and lets the task end only once a line has held `awaited`. Gives all lines.
fn lines_with_gate(project: &Project, flags: &[&str], awaited: &str) -> Vec<String> {
    let (reader, writer) = std::io::pipe().unwrap();
    let mut command = project.command(&[&["build", "--timeout", "120"], flags].concat());
    command.stdin(Stdio::null()).stdout(writer.try_clone().unwrap()).stderr(writer);
    let mut build = command.spawn().unwrap();
    drop(command);
    let open_gate = |line: &String| {
        if line.contains(awaited) {
            project.write("../go", "");
        }
    };
    let lines: Vec<_> =
        BufReader::new(reader).lines().map(Result::unwrap).inspect(open_gate).collect();
    assert!(build.wait().unwrap().success(), "{lines:#?}");
    assert!(!lines.concat().contains("a long secret"));
    lines
}

#[test]
fn a_long_task_shows_its_last_line() {
    let lines = lines_with_gate(&training(), &[], "Running train: step 2 of many");
    assert!(!lines.concat().contains("epoch"));
}

#[test]
fn all_that_a_task_prints_is_streamed_once_when_verbose() {
    let lines = lines_with_gate(&training(), &["-v"], "train | epoch 1 ***");
    for text in ["epoch 1", "| step 1", "| done"] {
        assert_eq!(lines.iter().filter(|line| line.contains(text)).count(), 1, "{lines:#?}");
    }
}

#[test]
fn events_are_streamed_as_lines_of_json() {
    let lines = lines_with_gate(&training(), &["-q", "--message-format=json"], "epoch 1 ***");
    let events: Vec<Value> = lines.iter().map(|line| serde_json::from_str(line).unwrap()).collect();
    let mut reasons: Vec<_> = events.iter().map(|it| it["reason"].as_str().unwrap()).collect();
    reasons.dedup();
    let expected =
        ["node-started", "node-output", "node-finished", "target-finished", "build-finished"];
    assert_eq!(reasons, expected);
    assert_eq!(events.last().unwrap()["success"], true);

    let broken = Project::new("[task.a]").run(&["build", "--message-format", "json"]).exits(2);
    assert_eq!(broken.json()["success"], false);
}

#[test]
fn the_report_goes_to_standard_output_with_each_outputs_size_and_hash() {
    let project =
        Project::new("[task.a]\nrun = 'echo one > b; echo three > a'\noutputs = ['b', 'a']");
    for _built_and_cached in 0..2 {
        let report = project.run(&["build", "--report", "-"]).ok().json();
        for (path, text) in [("out/a/b", "one\n"), ("out/a/a", "three\n")] {
            let file = &report["targets"]["a"]["files"][path];
            assert_eq!(file["size"], text.len());
            assert_eq!(file["blake3"], *blake3::hash(text.as_bytes()).to_hex());
        }
    }
    assert!(!project.path("-").exists());
    project.run(&["build", "--report=-", "--message-format=json"]).exits(2).says("standard output");
}

#[test]
fn watch_follows_inputs_settings_and_undeclared_reads_and_outlives_a_mistake() {
    let project = Project::new("");
    let build_file = |ending: &str| {
        let outside = project.outside("outside");
        let run = format!("cat data/* {} > o; printf {ending} >> o", outside.display());
        project.write(
            "Build.toml",
            format!("[task.a]\nrun = '{run}'\ninputs = 'data'\noutputs = 'o'"),
        );
    };
    build_file("x");
    project.write("data/1", "1");
    project.write("../outside", "-");
    let watcher =
        Running::start(project.command(&["build", "--watch", "--report", "r.json"]), None);
    let wait_for = |file: &str, text: &str| {
        wait_until(text, || {
            fs::read_to_string(project.path(file)).is_ok_and(|it| it.contains(text))
        });
    };
    wait_for("out/a/o", "1-x");
    project.write("data/2", "2");
    wait_for("out/a/o", "12-x");
    project.write("../outside", "+");
    wait_for("out/a/o", "12+x");
    project.write("Build.toml", "[task.a]\nrnu = 1");
    wait_for("r.json", "unknown key");
    build_file("y");
    wait_for("out/a/o", "12+y");
    watcher.signal("INT");
    watcher.finish().exits(130);
}

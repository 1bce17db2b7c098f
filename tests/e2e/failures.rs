//! What is never stored, what a person is told, and what is left running.

use std::process::Command;

use mlkiln_testkit::{Project, Running, files_below, processes_in, through, wait_until};
use serde_json::Value;

/// `done` succeeds. `slow` writes half its output, starts a grandchild, and waits for a gate.
fn gated() -> (Project, Running) {
    let project = Project::new(
        r#"
        [task.done]
        run = "echo done > o"
        outputs = ["o"]
        [task.slow]
        run = """cat in > o; (sleep 1000 &); touch "$AT/started"
                 until [ -e "$AT/open" ]; do sleep 0.02; done; echo end >> o"""
        inputs = ["in", "out/done/o"]
        outputs = ["o"]
        env = ["AT"]
        "#,
    );
    let project = project.clone().with_env("AT", project.outside(""));
    project.write("in", "old\n");
    let running = project.start_build(&[]);
    wait_until("the task has started", || project.outside("started").exists());
    (project, running)
}

fn resumes(project: &Project) {
    wait_until("no process is left", || processes_in(&project.cache).is_empty());
    assert!(!project.path("out/slow").exists());
    project.write("../open", "");
    project.build(&[]).ran_only(&["slow"]);
    assert_eq!(project.read("out/slow/o"), "old\nend\n");
    assert!(files_below(&project.cache.join("v1/tmp")).is_empty());
    wait_until("the grandchild is gone", || processes_in(&project.cache).is_empty());
}

#[test]
fn an_interrupted_node_is_not_stored_and_the_report_is_written() {
    for signal in ["INT", "TERM"] {
        let (project, running) = gated();
        running.signal(signal);
        let run = running.finish().exits(130).ran_only(&["done"]);
        assert_eq!(run.with_status("skipped"), ["slow"]);
        resumes(&project);
    }
}

#[test]
fn nothing_outlives_a_killed_build_and_the_next_one_resumes() {
    let (project, running) = gated();
    running.signal("KILL");
    running.finish().exits(-9);
    resumes(&project);
}

#[test]
fn a_node_whose_input_changed_while_it_ran_is_not_stored() {
    let (project, running) = gated();
    project.write("in", "new\n");
    project.write("../open", "");
    running.finish().exits(1).says("changed while it was in use");
    project.write("in", "old\n");
    resumes(&project);
}

#[test]
fn a_node_that_exits_0_without_its_output_is_not_stored() {
    let project = Project::new("[task.t]\nrun = 'touch a'\noutputs = ['a', 'b']");
    for _ in 0..2 {
        assert_eq!(
            project.try_build(&[]).exits(1).says("did not write `b`").with_status("failed"),
            ["t"]
        );
    }
    assert!(!project.path("out").exists());
}

#[test]
fn a_crash_shows_the_signal_the_end_of_the_log_and_its_path() {
    let project =
        Project::new("[task.t]\nrun = 'touch o; seq 1000 1100; kill -SEGV $$'\noutputs = ['o']");
    let run =
        project.try_build(&[]).exits(1).says("t failed").says("signal 11 (SIGSEGV)").says("| 1100");
    assert!(!run.stderr.contains("| 1050"));
    let log = run.node("t")["log"].as_str().unwrap().to_owned();
    assert!(run.stderr.contains(&log) && project.read(&log).starts_with("1000\n"));
    project.run(&["log", "t"]).ok().says("1050");
    assert_eq!(project.try_build(&[]).with_status("failed"), ["t"]);
}

#[test]
fn keep_going_builds_all_that_does_not_depend_on_the_failure() {
    let toml = "[task.bad]\nrun = 'exit 3'\n[task.after]\nrun = 'true'\ninputs = ['out/bad']\n\
                [task.other]\nrun = 'touch o'\noutputs = ['o']";
    let project = Project::new(toml);
    assert_eq!(project.try_build(&["-j1"]).exits(1).with_status("skipped"), ["after", "other"]);
    let run =
        project.try_build(&["-j1", "--keep-going"]).exits(1).says("status 3").ran_only(&["other"]);
    assert_eq!(run.report["targets"]["other"]["ok"], true);
    assert_eq!(run.report["targets"]["other"]["outputs"], serde_json::json!(["out/other/o"]));
    assert_eq!(run.report["targets"]["after"]["ok"], false);
}

#[test]
fn each_target_that_is_not_built_says_why_in_its_event() {
    let project = Project::new(
        "[task.bad]\nrun = 'exit 3'\n[task.between]\nrun = 'true'\ninputs = 'out/bad'\n\
         [task.last]\nrun = 'true'\ninputs = 'out/between'\n[task.other]\nrun = 'true'",
    );
    let run = project.run(&["build", "bad", "last", "other", "-j1", "--message-format=json"]);
    let run = run.exits(1);
    let events = run.stdout.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let errors: Vec<_> = events
        .filter(|event| event["reason"] == "target-finished")
        .map(|event| event["error"].as_str().unwrap().to_owned())
        .collect();
    assert!(errors[0].starts_with("bad failed: ") && errors[0].contains("status 3"), "{errors:?}");
    assert_eq!(
        errors[1..],
        ["it needs bad, which failed", "the build stopped before it was finished"]
    );
}

#[test]
fn keep_going_passes_the_variants_that_cannot_be_planned_and_names_them() {
    let project = Project::new(
        "[task.t]\nrun = 'touch o'\ninputs = 'missing'\noutputs = 'o'\n\
         [task.t.variant.twin]\n[task.t.variant.good]\ninputs = []",
    );
    project.try_build(&[]).exits(2).says("cannot build `t`, `t.twin`").ran_only(&[]);
    project.try_build(&["-k"]).exits(2).says("2 of 3 targets not built").ran_only(&["t.good"]);
    project.run(&["plan", "t.twin"]).exits(2).says("cannot build `t.twin`");
}

#[test]
fn a_node_that_is_killed_is_retried_once() {
    let toml = "[task.t]\nrun = 'echo >> \"$AT/runs\"; touch o; [ $(wc -l < \"$AT/runs\") = 4 ] || kill -9 $$'\n\
                outputs = ['o']\nenv = ['AT']";
    let project = Project::new(toml);
    let project = project.clone().with_env("AT", &project.root);
    project.try_build(&[]).exits(1).says("SIGKILL");
    assert_eq!(project.read("runs").len(), 2);
    project.build(&[]).says("lack of memory").says("once more, alone").ran_only(&["t"]);
}

#[test]
fn a_timeout_kills_the_node_and_all_below_it() {
    let project = Project::new("[task.t]\nrun = 'sleep 1000 & sleep 1000'");
    project.try_build(&["--timeout", "100ms"]).exits(1).says("timed out");
    project.try_build(&["--set", "t.timeout=0.1"]).exits(1).says("timed out");
    wait_until("no process is left", || processes_in(&project.cache).is_empty());
}

#[test]
fn a_kept_folder_repeats_the_failure_anywhere() {
    let toml = "[task.t]\nrun = 'cat \"in put\"; rm \"in put\"; echo \"$A\"; exit 7'\ninputs = ['in put']\nenv = { A = \"it's $(x)\" }";
    let project = Project::new(toml);
    project.write("in put", "seen\n");
    project.try_build(&["--keep-failed"]).exits(1).says("out/.failed/t/repeat.sh");
    std::fs::rename(project.path("out/.failed/t"), project.outside("report")).unwrap();
    std::fs::remove_dir_all(&project.cache).unwrap();
    let mut repeat = Command::new(project.outside("report/repeat.sh"));
    repeat.env("TMPDIR", project.outside(""));
    assert_eq!(Running::start(repeat, None).finish().exits(7).stdout, "seen\nit's $(x)\n");
}

/// `command`, started with this umask.
fn with_umask(umask: &str, command: &Command) -> Running {
    let shell = ["/bin/sh", "-c", "umask $0 && exec \"$@\"", umask];
    Running::start(through(&shell, command), None)
}

#[test]
fn the_callers_umask_reaches_neither_a_job_nor_its_repetition() {
    const SEEN: &str = "0022\n644\n755\n644\n";
    for umask in ["077", "002", "022"] {
        let toml =
            "[task.t]\nrun = 'umask; touch new; stat -c %a new d d/in; exit 7'\ninputs = ['d/in']";
        let project = Project::new(toml);
        project.write("d/in", "");
        with_umask(umask, &project.command(&["build", "--keep-failed"])).finish().exits(1);
        assert_eq!(project.run(&["log", "t"]).ok().stdout, SEEN, "{umask}");
        let mut repeat = Command::new(project.path("out/.failed/t/repeat.sh"));
        repeat.current_dir(&project.root).env("TMPDIR", project.outside(""));
        assert_eq!(with_umask(umask, &repeat).finish().exits(7).stdout, SEEN, "{umask}");
    }
}

#[test]
fn a_kept_folder_holds_no_passed_value_and_takes_it_from_the_caller() {
    let toml = "[task.t]\nrun = 'echo \"$TOKEN\" | tee file; exit 7'\nenv = ['TOKEN']";
    let project = Project::new(toml).with_env("TOKEN", "first-token");
    assert!(!project.try_build(&["--keep-failed"]).exits(1).stderr.contains("first-token"));
    assert_eq!(project.read("out/.failed/t/work/file"), "***\n");
    assert!(!project.read("out/.failed/t/repeat.sh").contains("first-token"));
    let mut repeat = Command::new(project.path("out/.failed/t/repeat.sh"));
    repeat.env("TMPDIR", project.outside("")).env("TOKEN", "second token");
    assert_eq!(Running::start(repeat, None).finish().exits(7).stdout, "second token\n");
}

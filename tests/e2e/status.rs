//! Whether out/ is current: `status`, what `plan` would deliver, and cleaning up after former targets.

use std::fs;

use mlkiln_testkit::{Project, files_below};
use serde_json::{Value, json};

const BUILD: &str = "
[task.a]
run = 'cp in o; mkdir d; cp in d/x'
inputs = ['in']
outputs = ['o', 'd']
[task.b]
run = 'cp out/a/o p'
inputs = ['out/a/o']
outputs = ['p']
[task.publish]
run = ':'
inputs = ['not there yet']
default = false";

fn built() -> Project {
    let project = Project::new(BUILD);
    project.write("in", "1");
    project.build(&[]);
    project
}

type Change = fn(&Project);

#[track_caller]
fn assert_states(project: &Project, expected: [&str; 2]) {
    let is_current = expected == ["current"; 2];
    let answer =
        project.run(&["status", "--json", "--exit-code"]).exits((!is_current).into()).json();
    let states: [&Value; 2] = ["a", "b"].map(|name| &answer["targets"][name]["status"]);
    assert_eq!(states, expected, "{answer:#}");
}

#[test]
fn a_cached_result_that_is_not_in_out_is_stale() {
    let project = built();
    assert_states(&project, ["current", "current"]);
    project.write("in", "2");
    assert_states(&project, ["stale", "stale"]);
    project.run(&["status"]).ok().says("file in changed").says("missing  publish");
    project.build(&[]);
    project.write("in", "1");
    assert_states(&project, ["stale", "stale"]);
    let plan = project.run(&["plan"]).ok().says("2 targets to deliver");
    assert!(!plan.stdout.contains("nothing to run"));
    assert_eq!(project.run(&["plan", "--json"]).ok().json()["would_deliver"], 2);
    project.build(&["b"]).ran_only(&[]);
    assert_states(&project, ["stale", "current"]);
    project.run(&["status", "b", "--exit-code"]).ok();
}

#[test]
fn each_change_to_a_folder_shows_and_status_mends_none() {
    let changes: [(Change, &str); 6] = [
        (|it| it.write("out/a/o", "2"), "stale"),
        (|it| fs::remove_file(it.path("out/a/o")).unwrap(), "stale"),
        (|it| it.write("out/a/d/stray", ""), "stale"),
        (|it| fs::remove_dir_all(it.path("out/a")).unwrap(), "missing"),
        (|it| it.write("out/a/o", "1"), "current"),
        (|it| it.write("out/a/notes", ""), "current"),
    ];
    let project = built();
    for (change, state) in changes {
        change(&project);
        let before = files_below(&project.path("out"));
        assert_states(&project, [state, "current"]);
        assert_eq!(files_below(&project.path("out")), before);
        project.build(&[]).ran_only(&[]);
        assert_states(&project, ["current", "current"]);
    }
}

#[test]
fn status_reads_no_output_that_is_as_it_was_delivered() {
    let project = built();
    fs::remove_dir_all(project.cache.join("v1/blobs")).unwrap();
    let output = fs::File::open(project.path("out/b/p")).unwrap();
    let accessed = || output.metadata().unwrap().accessed().unwrap();
    let before = accessed();
    assert_states(&project, ["current", "current"]);
    assert_eq!(accessed(), before);
}

#[test]
fn what_former_targets_left_is_listed_and_cleaned() {
    let project = built();
    project.write(
        "Build.toml",
        "[task.m]\nrun = 'echo $N > o'\noutputs = 'o'\nmatrix.env.N = [1, 2, 3]",
    );
    project.build(&[]);
    project.edit("Build.toml", "[1, 2, 3]", "[1]");
    project.write("out/mine/notes", "");
    let leftovers = || project.run(&["status", "--json"]).ok().json()["leftovers"].take();
    assert_eq!(leftovers(), json!(["a", "b", "m.N-2", "m.N-3"]));
    project.run(&["status", "--exit-code"]).exits(1);
    project.run(&["clean", "a", "m.*-2"]).ok();
    assert_eq!(leftovers(), json!(["b", "m.N-3"]));
    project.run(&["clean", "mine"]).exits(2);
    project.run(&["clean", "--stale"]).ok();
    project.run(&["status", "--exit-code"]).ok();
    assert!(project.path("out/mine/notes").exists());
}

#[test]
fn out_keeps_itself_out_of_git_and_goes_when_it_is_empty() {
    let project = built();
    project.commit();
    assert_eq!(project.git(&["ls-files"]), "Build.toml\nin");
    project.run(&["clean"]).ok();
    assert!(!project.path("out").exists());
}

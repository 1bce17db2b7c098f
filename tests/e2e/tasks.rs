//! `[task.*]`: what is in a task's key, and what it sees.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use mlkiln_testkit::{Project, files_below, wait_until};

const CHAIN: &str = r#"
[task.upper]
run = "tr a-z A-Z < in.txt > o"
inputs = ["in.txt"]
outputs = ["o"]

[task.count]
run = "wc -c < out/upper/o > o"
inputs = ["out/upper/o"]
outputs = ["o"]
"#;

#[test]
fn an_unchanged_output_stops_a_rebuild_from_spreading() {
    let project = Project::new(CHAIN);
    project.write("in.txt", "abc");
    project.build(&[]).ran_only(&["upper", "count"]);
    project.build(&[]).ran_only(&[]);
    project.write("in.txt", "ABC");
    project.build(&[]).ran_only(&["upper"]);
    project.write("in.txt", "abcd");
    project.build(&[]).ran_only(&["upper", "count"]);
    assert_eq!(project.read("out/upper/o") + &project.read("out/count/o"), "ABCD4\n");
}

const KEYED: &str = r#"
[task.t]
run = "helper > o; echo $FIXED $PASSED >> o; find . -type f ! -name o | sort >> o; touch p"
inputs = ["a.txt", "docs", "src/*.c"]
outputs = ["o"]
env = ["FIXED=1", "PASSED"]
"#;

fn keyed_project() -> Project {
    let project = Project::new(KEYED);
    for file in ["a.txt", "docs/b.txt", "src/c.c", "src/d.h", "other.txt"] {
        project.write(file, file);
    }
    project.write_script("../bin/helper", "echo one");
    let path = format!("{}:/usr/bin:/bin", project.outside("bin").display());
    project.with_env("PATH", path).with_env("PASSED", "x")
}

type Change = (&'static str, fn(&mut Project));

#[test]
fn each_thing_in_the_key_causes_a_run() {
    let changes: [Change; 12] = [
        ("an input's bytes", |p| p.write("a.txt", "A.TXT")),
        ("an input's mode", |p| {
            fs::set_permissions(p.path("a.txt"), PermissionsExt::from_mode(0o755)).unwrap()
        }),
        ("a new file in a folder", |p| p.write("docs/new.txt", "")),
        ("a renamed file", |p| fs::rename(p.path("docs/new.txt"), p.path("docs/old.txt")).unwrap()),
        ("an empty folder", |p| fs::create_dir(p.path("docs/empty")).unwrap()),
        ("a new match of a glob", |p| p.write("src/e.c", "")),
        ("the command", |p| p.edit("Build.toml", "sort", "sort -r")),
        ("the outputs", |p| p.edit("Build.toml", r#"["o"]"#, r#"["o", "p"]"#)),
        ("a written variable", |p| p.edit("Build.toml", "FIXED=1", "FIXED=2")),
        ("a passed variable", |p| p.env.push(("PASSED".into(), Some(String::new())))),
        ("a passed variable's absence", |p| p.env.push(("PASSED".into(), None))),
        ("a tool of the same name and size", |p| p.write_script("../bin/helper", "echo two")),
    ];
    let mut project = keyed_project();
    project.build(&[]);
    for (what, change) in changes {
        change(&mut project);
        assert_eq!(project.build(&[]).ran(), ["t"], "after {what}");
    }
    assert_eq!(
        project.read("out/t/o"),
        "two\n2\n./src/e.c\n./src/c.c\n./docs/old.txt\n./docs/b.txt\n./a.txt\n"
    );
}

#[test]
fn nothing_outside_the_key_causes_a_run() {
    let changes: [Change; 7] = [
        ("rewriting an input", |p| p.write("a.txt", "a.txt")),
        ("a file that is no input", |p| p.write("src/d.h", "changed")),
        ("a variable that is not passed", |p| p.env.push(("OTHER".into(), Some("1".into())))),
        ("the order of inputs", |p| {
            p.edit("Build.toml", r#""a.txt", "docs""#, r#""./docs/", "a.txt""#)
        }),
        ("a timeout", |p| p.edit("Build.toml", "outputs", "timeout = 600\noutputs")),
        ("the target's name", |p| p.edit("Build.toml", "task.t", "task.renamed")),
        ("the project's folder", |p| {
            fs::rename(&p.root, p.outside("moved")).unwrap();
            p.root = p.outside("moved");
        }),
    ];
    let mut project = keyed_project();
    project.build(&["-j1"]);
    for (what, change) in changes {
        change(&mut project);
        assert!(project.build(&["-j3", "--again"]).ran().is_empty(), "after {what}");
    }
    assert_eq!(project.read("out/renamed/o"), project.read("out/t/o"));
}

#[test]
fn an_edit_that_keeps_size_and_time_is_seen_after_the_digest_was_remembered() {
    let project = Project::new(CHAIN);
    project.write("in.txt", "abc");
    let modified = project.path("in.txt").metadata().unwrap().modified().unwrap();
    wait_until("the input has settled", || {
        modified.elapsed().is_ok_and(|age| age.as_millis() > 2100)
    });
    project.build(&[]);
    project.write("in.txt", "xyz");
    fs::File::open(project.path("in.txt")).unwrap().set_modified(modified).unwrap();
    project.build(&[]).ran_only(&["upper", "count"]);
    assert_eq!(project.read("out/upper/o"), "XYZ");
}

#[test]
fn a_task_sees_neither_undeclared_files_nor_the_callers_variables() {
    let toml = "[task.t]\nrun = 'echo \"$SECRET\" * > o; echo changed > a'\ninputs = ['a']\noutputs = ['o']";
    let project = Project::new(toml).with_env("SECRET", "s");
    project.write("a", "kept");
    project.build(&[]);
    assert_eq!((project.read("out/t/o"), project.read("a")), (" a\n".into(), "kept".into()));
}

#[test]
fn a_passed_variable_is_written_nowhere() {
    let toml = "[task.t]\nrun = 'test -n \"$TOKEN\"'\nenv = ['TOKEN']";
    let project = Project::new(toml).with_env("TOKEN", "hunter2-secret");
    assert!(!project.build(&["-v"]).report.to_string().contains("hunter2"));
    for file in files_below(&project.outside("")) {
        assert!(
            !String::from_utf8_lossy(&fs::read(&file).unwrap()).contains("hunter2"),
            "{file:?}"
        );
    }
}

#[test]
fn arguments_in_a_list_reach_the_program_as_they_are() {
    let project =
        Project::new("[task.t]\nrun = ['./show.sh', '$HOME; `x` *', \"it's\"]\noutputs = ['o']");
    project.write_script("show.sh", r#"printf '%s|' "$@" > o"#);
    project.build(&[]);
    assert_eq!(project.read("out/t/o"), "$HOME; `x` *|it's|");
    project.write_script("show.sh", "echo new > o");
    project.build(&[]).ran_only(&["t"]);
}

#[test]
fn folders_programs_and_globs_pass_between_tasks() {
    let project = Project::new(
        r#"
        [task.make]
        run = "mkdir -p d/empty; printf '#!/bin/sh\necho hi' > d/tool; chmod +x d/tool; cp n d/n.txt; echo 1 > d/a.log"
        inputs = ["n"]
        outputs = ["d"]
        [task.run]
        run = "out/make/d/tool > o; test -d out/make/d/empty"
        inputs = ["out/make"]
        outputs = ["o"]
        [task.logs]
        run = "ls out/make/d > o"
        inputs = ["out/*/d/*.log"]
        outputs = ["o"]
        "#,
    );
    project.write("n", "1");
    project.build(&[]);
    assert_eq!(project.read("out/run/o") + &project.read("out/logs/o"), "hi\na.log\n");
    project.write("n", "2");
    project.build(&[]).ran_only(&["make", "run"]);
}

#[test]
fn the_whole_project_as_an_input_leaves_out_what_mlkiln_writes() {
    let mut project = Project::new("[task.t]\nrun = 'ls > o'\ninputs = ['.']\noutputs = ['o']");
    project.cache = project.path("cache");
    project.build(&[]);
    project.build(&[]).ran_only(&[]);
    assert_eq!(project.read("out/t/o"), "Build.toml\no\n");
}

#[test]
fn twins_run_once_within_a_build() {
    let project =
        Project::new("[task.a]\nrun = 'date +%N > o'\noutputs = ['o']\n[task.a.variant.b]");
    assert_eq!(project.build(&["-j4"]).ran().len(), 1);
    assert_eq!(project.read("out/a/o"), project.read("out/a.b/o"));
}

#[test]
fn a_wrapper_that_finds_itself_on_path_fails_instead_of_hanging() {
    let project = Project::new("[task.t]\nrun = ': && sort'\ntools = ['tools/sort']");
    project.write_script("tools/sort", "exec sort \"$@\"");
    project.run(&["build"]).exits(1).says("sort keeps calling itself");
}

#[test]
fn a_task_that_never_ran_has_an_estimated_time() {
    let plan = Project::new("[task.t]\nrun = ':'").run(&["plan", "--json"]).ok().json();
    assert!(plan["nodes"][0]["seconds"].as_f64().unwrap() > 0.0, "{plan}");
}

#[test]
fn explain_names_the_setting_that_changed_the_job() {
    let project = keyed_project();
    project.build(&[]);
    project.edit("Build.toml", "FIXED=1", "FIXED=2");
    project.run(&["explain", "t"]).ok().says("variable FIXED 1 -> 2");
}

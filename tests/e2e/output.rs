//! What a build prints for people, and what becomes of an answer that cannot be written.

use std::fs::File;
use std::os::fd::FromRawFd;
use std::ptr::{null, null_mut};

use mlkiln_testkit::checkpoint::Model;
use mlkiln_testkit::{Project, wait_until};

use crate::c_models::{array, with_module};

const TASK: &str = "[task.t]\nrun = 'echo said; echo 1234 > o'\noutputs = ['o']\n";

/// The lines of `text`, with each run of spaces as one.
fn lines(text: &str) -> Vec<String> {
    text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

#[test]
fn like_layers_share_a_line_unless_the_build_is_verbose() {
    let project = Project::new("[llm.m]\nmodel = 'model'\nseq_length = 128\nquantize = 'w4bf16'");
    Model { layers: 5, ..Model::tiny("llama") }.write(project.path("model"));
    let run = project.build(&[]).says("m/block_{0..4}:mlir (");
    assert!(!run.stderr.contains("block_3"), "{}", run.stderr);
    let place = |text| run.stderr.find(text).unwrap();
    assert!(place("Linked m/block_{0..4}:bmodel") < place("m:combine"), "{}", run.stderr);

    project.run(&["cache", "evict", "m/block_3:mlir"]).ok();
    project.build(&["-v"]).says("m/block_3:mlir (").says("Cached m/block_2:mlir");
}

#[test]
fn a_build_ends_with_a_table_of_its_targets() {
    let project = Project::new(&format!("{TASK}[task.bad]\nrun = 'exit 1'"));
    project.build(&["t"]);
    let printed = lines(&project.try_build(&["--keep-going"]).exits(1).stderr);
    let table =
        ["Target File Size Reused", "bad (not built) 0 of 1 node", "t out/t/o 5 B 1 of 1 node"];
    assert!(printed.windows(3).any(|window| window == table), "{printed:#?}");
}

#[test]
fn the_table_of_many_targets_is_short_and_shows_those_that_ran() {
    let task = |number| format!("[task.t{number}]\nrun = 'echo {number} > o'\noutputs = ['o']\n");
    let project = Project::new(&(10..50).map(task).collect::<String>());
    project.build(&[]);
    project.edit("Build.toml", "echo 49", "echo 50");
    let run = project.build(&[]).says("out/t49/o").says("and 20 more");
    assert!(run.stderr.lines().count() < 30, "{}", run.stderr);
    assert_eq!(project.build(&["-v"]).stderr.matches(" out/t").count(), 40);
}

#[test]
fn a_query_fails_on_a_full_disk_and_is_quiet_on_a_closed_pipe() {
    let project = Project::new(TASK);
    project.build(&[]);
    let queries = [
        "plan",
        "plan --json",
        "explain",
        "list",
        "list --nodes",
        "graph",
        "log t",
        "diff t t",
        "cache stats",
        "schema",
        "man",
        "completions bash",
    ];
    for query in queries {
        let mut command = project.command(&query.split(' ').collect::<Vec<_>>());
        let full = command.stdout(File::create("/dev/full").unwrap()).output().unwrap();
        assert_eq!(full.status.code(), Some(1), "{query}");
        assert!(
            String::from_utf8_lossy(&full.stderr).contains("cannot write the answer"),
            "{query}"
        );

        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let closed = command.stdout(writer).output().unwrap();
        assert!(closed.status.success() && closed.stderr.is_empty(), "{query}: {closed:?}");
    }
}

#[test]
fn a_crash_is_shown_by_its_cause_on_the_terminal_and_on_the_page_of_a_ci_job() {
    let project = Project::new("[task.t]\nrun = 'cat crash; exit 134'\ninputs = ['crash']");
    let frame = |number| format!(" #{number} 0x000055d0c0de{number:04} mlir::run() (opt+0x1a)\n");
    let frames: String = (0..60).map(frame).collect();
    project.write("crash", format!("opt: Conv.cpp:7: Assertion `groups > 0' failed.\n{frames}"));
    project.try_build(&["--summary", "page.md"]).exits(1).says("`groups > 0' failed");
    assert!(project.read("page.md").contains("`groups > 0' failed"));
}

#[test]
fn a_file_that_is_named_for_output_is_written_through_a_link_and_a_failure_counts() {
    let project = Project::new("[task.a]\nrun = 'echo > o'\noutputs = ['o']");
    project.write("real.html", "old");
    std::os::unix::fs::symlink("real.html", project.path("link.html")).unwrap();
    project.build(&["--timings=link.html"]);
    assert!(project.path("link.html").is_symlink() && project.read("real.html").contains("<html"));
    project.try_build(&["--summary", "out"]).exits(1).says("cannot write the summary");
    project.run(&["cache", "export", "Build.toml"]).exits(1).says("is not a bundle");
    project.build(&[]).ran_only(&[]);
}

#[test]
fn a_script_whose_interpreter_is_missing_is_not_called_missing() {
    let project = Project::new("[task.a]\nrun = ['./x.sh']");
    project.write_script("x.sh", "");
    project.write("x.sh", "#!/bin/sh\r\necho\r\n");
    project.try_build(&[]).exits(1).says("the interpreter that its `#!` line names");
}

#[test]
fn a_build_goes_on_when_its_terminal_is_closed() {
    let gate = r#"touch o "$AT/started"; until [ -e "$AT/open" ]; do sleep 0.02; done"#;
    let project = Project::new(&format!("[task.t]\nrun = '{gate}'\nenv = ['AT']\noutputs = ['o']"));
    let project = project.clone().with_env("AT", project.outside("")).with_env("TERM", "xterm");
    let mut ends = [0; 2];
    // SAFETY: the call fills in two new descriptors, and each gets one owner.
    let [window, terminal] = unsafe {
        let [window, terminal] = &mut ends;
        assert_eq!(libc::openpty(window, terminal, null_mut(), null(), null()), 0);
        for end in ends {
            libc::fcntl(end, libc::F_SETFD, libc::FD_CLOEXEC);
        }
        ends.map(|end| File::from_raw_fd(end))
    };
    let mut build = project.command(&["build"]).stderr(terminal).spawn().unwrap();
    wait_until("the task runs", || project.outside("started").exists());
    drop(window);
    project.write("../open", "");
    assert!(build.wait().unwrap().success() && project.path("out/t/o").exists());
}

#[test]
fn a_build_that_waits_for_a_lock_names_the_process_that_has_it() {
    let project = Project::new(TASK);
    project.build(&[]);
    let store = mlkiln_cache::Store::open(&project.cache).unwrap();
    let waits = |arguments: &[&str], lock: Box<dyn Send>| {
        let log = File::create(project.outside("log")).unwrap();
        let mut command = project.command(arguments);
        let mut running = command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        let line = format!("Waiting for process {}, ", std::process::id());
        wait_until("it says that it waits", || project.read("../log").contains(&line));
        drop(lock);
        assert!(running.wait().unwrap().success());
    };
    for folder in [project.path("out"), project.cache.join("v1/tmp")] {
        std::fs::remove_file(project.path("out/t/o")).unwrap();
        waits(&["build"], Box::new(mlkiln_cache::lock_folder(&folder).unwrap()));
    }
    let key = mlkiln_cache::CacheKey::of("clean-up", &());
    waits(&["cache", "gc"], Box::new(store.lock(key).unwrap()));
}

#[test]
fn a_note_is_shown_again_when_its_result_comes_from_the_cache() {
    let same = "func.func @main(%x: tensor<1xf32>) -> tensor<1xf32> { return %x : tensor<1xf32> }";
    let project = with_module(same, "check = { inputs = ['x.npy'], expected = ['x.npy'] }");
    project.write("x.npy", mlkiln_c::npy::write(&array(&[1], |_| 0.5)));
    let note = "Note m:check: ";
    project.build(&[]).says(note);
    let run = project.build(&[]).ran_only(&[]).says(note);
    assert!(!run.stderr.contains("Built"), "{}", run.stderr);
}

//! A task's processes: what they leave behind, how they are ended, and what they print.

use std::os::unix::process::CommandExt;

use mlkiln_testkit::{Project, Running, processes_in, through, wait_until};

/// A project whose task `t` runs `script` in bash, with `$AT` a folder outside the project.
fn running(script: &str, outputs: &str) -> Project {
    let run = format!("run = ['bash', '-c', '''{script}''']");
    let project = Project::new(&format!("[task.t]\n{run}\noutputs = [{outputs}]\nenv = ['AT']"));
    project.clone().with_env("AT", project.outside(""))
}

fn wait_until_none_is_left(project: &Project) {
    wait_until("no process is left", || processes_in(&project.cache).is_empty());
}

#[test]
fn a_child_that_is_still_writing_is_waited_for() {
    let project = running("seq 100000 | tee >(sort > sorted) > o", "'o', 'sorted'");
    project.build(&[]);
    assert_eq!(project.read("out/t/sorted").len(), project.read("out/t/o").len());

    let project = running("touch o; (sleep 1; echo late >> o) &", "'o'");
    project.build(&[]);
    assert_eq!(project.read("out/t/o"), "late\n");
}

#[test]
fn a_child_that_is_asleep_and_writes_later_is_waited_for() {
    let project = running(r#"touch o; sleep 2 | awk 'END { print "late" >> "o" }' &"#, "'o'");
    project.build(&[]);
    assert_eq!(project.read("out/t/o"), "late\n");
}

#[test]
fn a_child_that_never_wakes_is_killed_with_a_warning() {
    let project = running("sleep 1000 | cat &", "");
    project.build(&[]).says("t: `cat` was still asleep");
    wait_until_none_is_left(&project);
}

#[test]
fn a_child_that_never_closes_an_output_fails_the_task() {
    let project = running("sleep 1000 > o &", "'o'");
    project.try_build(&[]).exits(1).says("`sleep` was still at work").says("`wait`");
    wait_until_none_is_left(&project);
}

#[test]
fn a_daemon_ends_with_its_task() {
    let project = running("sleep 1000 | setsid cat & setsid sleep 1000 &", "");
    assert!(!project.build(&[]).says("the daemon `cat` was idle").stderr.contains("asleep"));
    wait_until_none_is_left(&project);
}

#[test]
fn a_process_in_a_group_of_its_own_does_not_outlive_the_build() {
    let project = Project::new("[task.t]\nrun = ['timeout', '1000', 'sleep', '1000']");
    project.try_build(&["--timeout", "300ms"]).exits(1).says("timed out");
    wait_until_none_is_left(&project);

    for (signal, status) in [("INT", 130), ("KILL", -9)] {
        let script = r#"timeout 1000 sh -c 'touch "$AT/started"; sleep 1000'; true"#;
        let project = running(script, "");
        let build = project.start_build(&[]);
        wait_until("the task has started", || project.outside("started").exists());
        build.signal(signal);
        build.finish().exits(status);
        wait_until_none_is_left(&project);
    }
}

#[test]
fn a_task_that_reads_the_terminal_fails() {
    let project = running("read line < /dev/tty", "");
    let build = project.command(&["build", "--timeout", "20s"]);
    // Python gives the build a terminal of its own.
    let script =
        "import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:])))";
    let in_terminal = through(&["python3", "-c", script], &build);
    let shown = Running::start(in_terminal, None).finish().exits(1).stdout;
    assert!(shown.contains("No such device or address"), "{shown}");
}

#[test]
fn an_ignored_sigchld_is_not_inherited() {
    let project = running("touch o", "'o'");
    let mut build = project.command(&["build"]);
    // SAFETY: the function makes one system call.
    unsafe {
        build.pre_exec(|| {
            libc::signal(libc::SIGCHLD, libc::SIG_IGN);
            Ok(())
        })
    };
    Running::start(build, None).finish().ok();
}

#[test]
fn a_build_names_the_process_that_it_waits_for() {
    let script = r#"echo $PPID > "$AT/id"; mv "$AT/id" "$AT/started"
                    until [ -e "$AT/open" ]; do sleep 0.02; done"#;
    let project = running(script, "");
    let first = project.start_build(&[]);
    wait_until("the task has started", || project.outside("started").exists());
    let shown = std::fs::File::create(project.outside("shown")).unwrap();
    let mut second = project.command(&["build"]).stderr(shown).spawn().unwrap();
    let line = format!("another build (process {}) to finish t", project.read("../started").trim());
    wait_until("it says so", || project.read("../shown").contains(&line));
    project.write("../open", "");
    first.finish().ok();
    assert!(second.wait().unwrap().success());
}

#[test]
fn a_log_is_not_erased_through_its_name() {
    let project = running("echo first; echo second > /dev/stderr", "");
    project.build(&[]);
    assert_eq!(project.run(&["log", "t"]).ok().stdout, "first\nsecond\n");
}

#[test]
fn a_log_is_bounded_while_it_is_written() {
    // The largest file that mlkiln has open is the log.
    let script = "head -c 40000000 /dev/zero; echo end
                  { stat -L -c %s /proc/$PPID/fd/* 2>&- || true; } | sort -n | tail -1 > o";
    let project = running(script, "'o'");
    project.build(&[]);
    let size: u64 = project.read("out/t/o").trim().parse().unwrap();
    assert!((4 << 20..=8 << 20).contains(&size), "{size}");
    assert!(project.run(&["log", "t"]).ok().stdout.ends_with("end\n"));
}

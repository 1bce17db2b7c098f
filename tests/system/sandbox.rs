//! `--sandbox`, on a kernel with Landlock.

use std::os::unix::process::CommandExt;

use mlkiln_testkit::checkpoint::Model;
use mlkiln_testkit::{Project, Run, Running};

const PEEKING: &str = "[task.t]\nrun = 'cat \"$AT/secret\" > o'\noutputs = ['o']\nenv = ['AT']";

fn peeking() -> Project {
    let project = Project::new(PEEKING);
    project.write("secret", "undeclared");
    project.clone().with_env("AT", &project.root)
}

#[test]
fn an_undeclared_input_is_caught() {
    let project = peeking();
    project.build(&[]);
    project.try_build(&["--sandbox"]).exits(1).says("Permission denied").says("--sandbox");
    project.edit(
        "Build.toml",
        "\"$AT/secret\" > o'",
        "secret > \"$TMPDIR/o\"; mv \"$TMPDIR/o\" o'\ninputs = ['secret']",
    );
    project.build(&["--sandbox"]).ran_only(&["t"]);
    project.build(&["--sandbox"]).ran_only(&[]);
}

#[test]
fn a_write_outside_the_tasks_folder_is_caught() {
    let project = peeking();
    project.edit("Build.toml", "cat \"$AT/secret\" > o", "touch o \"$AT/litter\"");
    project.try_build(&["--sandbox"]).exits(1);
    assert!(!project.path("litter").exists());
}

#[test]
fn the_compiler_works_inside_it() {
    let project = Project::new("[llm.m]\nmodel = 'model'\nseq_length = 128\nquantize = 'w4bf16'");
    Model::tiny("llama").write(project.path("model"));
    assert!(project.build(&["--sandbox"]).ran().contains(&"m:combine"));
}

/// Builds on a kernel that seems to lack these system calls.
fn build_without(project: &Project, calls: &[libc::c_long]) -> Run {
    let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let missing = step(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32, 0);
    let mut filter = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for &call in calls {
        filter.extend([step(libc::BPF_JMP | libc::BPF_JEQ, call as u32, 1), missing]);
    }
    filter.push(step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0));
    let install = move || {
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
        // SAFETY: `program` and its instructions outlive the calls.
        let is_installed = unsafe {
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_u64, 0_u64, 0_u64, 0_u64) == 0
                && libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) == 0
        };
        if is_installed { Ok(()) } else { Err(std::io::Error::last_os_error()) }
    };
    let mut build = project.command(&["build", "--report", "../report.json"]);
    // SAFETY: `install` makes two system calls, and neither allocates nor locks.
    unsafe { build.pre_exec(install) };
    Running::start(build, Some(project.outside("report.json"))).finish()
}

#[test]
fn a_task_that_cannot_be_observed_is_confined() {
    let project = peeking();
    let build = || build_without(&project, &[libc::SYS_seccomp]);
    build().exits(1).says("Permission denied").says("cannot observe");
    project.edit("Build.toml", "\"$AT/secret\" > o'", "secret > o'\ninputs = ['secret']");
    build().ok().ran_only(&["t"]);
    build().ok().ran_only(&[]);
    project.build(&[]).ran_only(&["t"]);
}

#[test]
fn a_task_that_can_be_neither_observed_nor_confined_runs_every_time() {
    let project = peeking();
    for _ in 0..2 {
        let run = build_without(&project, &[libc::SYS_seccomp, libc::SYS_landlock_create_ruleset]);
        run.ok().ran_only(&["t"]).says("can neither observe");
    }
}

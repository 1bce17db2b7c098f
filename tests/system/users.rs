//! Caches of other users, read-only ones, and users without a home.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use mlkiln_testkit::servers::free_port;
use mlkiln_testkit::{Project, Run, Running, binary};

const TASKS: &str =
    "[task.t]\nrun = 'echo $N > o'\noutputs = ['o']\n[task.t.matrix]\nenv.N = [1, 2]";

fn set_mode(path: &Path, mode: u32) {
    fs::create_dir_all(path).unwrap();
    fs::set_permissions(path, PermissionsExt::from_mode(mode)).unwrap();
}

/// A project whose surroundings any user can enter, with a copy of the binary.
fn public() -> Project {
    let project = Project::new(TASKS);
    set_mode(&project.outside(""), 0o755);
    set_mode(&project.outside("tmp"), 0o1777);
    // Copied by another process, so that no child of this one holds it open for writing.
    assert!(
        Command::new("cp").arg(binary()).arg(project.outside("mlkiln")).status().unwrap().success()
    );
    project
}

/// Runs mlkiln as `user`, with a strict umask and no variables but `cache`, in a project of theirs.
fn run_as(user: u32, project: &Project, cache: Option<&Path>, arguments: &[&str]) -> Run {
    Running::start(command_as(user, project, cache, arguments), None).finish()
}

fn command_as(user: u32, project: &Project, cache: Option<&Path>, arguments: &[&str]) -> Command {
    let own = project.sibling(&format!("user-{user}"), TASKS);
    std::os::unix::fs::chown(&own.root, Some(user), Some(user)).expect("this suite runs as root");
    let mut command = Command::new("/usr/bin/setpriv");
    command.args([
        format!("--reuid={user}"),
        format!("--regid={user}"),
        "--groups=60000".to_owned(),
    ]);
    command
        .args(["/bin/sh", "-c", "umask 077; exec \"$@\"", "sh"])
        .arg(project.outside("mlkiln"))
        .args(arguments);
    command.current_dir(&own.root).env_clear().env("TMPDIR", project.outside("tmp"));
    command.envs(cache.map(|cache| ("MLKILN_CACHE_DIR", cache)));
    command
}

#[test]
fn two_users_share_and_clean_one_cache() {
    for mode in [0o2770, 0o1777] {
        let project = public();
        set_mode(&project.cache, 0o700);
        std::os::unix::fs::chown(&project.cache, None, Some(60000)).unwrap();
        set_mode(&project.cache, mode);
        let run =
            |user, arguments: &[&str]| run_as(user, &project, Some(&project.cache), arguments).ok();
        run(60001, &["build", "t.N-1"]).says("(1 ran)");
        assert!(!run(60002, &["build"]).says("(1 ran, 1 cached)").stderr.contains("warning"));
        run(60001, &["build"]).says("(0 ran, 2 cached)");
        assert_eq!(project.read("../user-60001/out/t.N-2/o"), "2\n");
        run(60002, &["cache", "evict", "t.N-1"]);
        run(60001, &["build"]).says("(1 ran, 1 cached)");
        run(60002, &["cache", "verify"]);
    }
}

#[test]
fn a_read_only_cache_is_read_and_new_results_go_elsewhere() {
    let project = public();
    set_mode(&project.cache, 0o2755);
    project.build(&["t.N-1"]);
    let before = mlkiln_testkit::files_below(&project.cache);
    let run = || run_as(60001, &project, Some(&project.cache), &["build"]).ok();
    run().says("is read-only").says("(1 ran, 1 cached)");
    run().says("(0 ran, 2 cached)");
    assert_eq!(project.read("../user-60001/out/t.N-1/o"), "1\n");
    assert_eq!(mlkiln_testkit::files_below(&project.cache), before);
}

#[test]
fn a_user_without_a_home_still_has_a_cache() {
    let project = public();
    run_as(60001, &project, None, &["build"]).ok().says("(2 ran)");
    run_as(60001, &project, None, &["build"]).ok().says("(0 ran, 2 cached)");
}

#[test]
fn upkeep_leaves_alone_what_another_user_has_made_unreadable() {
    let project = public();
    set_mode(&project.cache, 0o777);
    let run = |user, arguments: &[&str]| run_as(user, &project, Some(&project.cache), arguments);
    run(60001, &["build"]).ok();
    for area in ["v1/results", "v1/blobs"] {
        for file in mlkiln_testkit::files_below(&project.cache.join(area)) {
            fs::set_permissions(file, PermissionsExt::from_mode(0o600)).unwrap();
        }
    }
    run(60002, &["cache", "verify"]).ok().says("0 damaged").says("that you may not read");
    run(60002, &["cache", "gc"]).ok();
    run(60001, &["clean"]).ok();
    run(60001, &["build"]).ok().says("(0 ran, 2 cached)");
}

#[test]
fn no_limit_on_processes_causes_a_panic() {
    let project = public();
    run_as(60003, &project, None, &["build"]).ok();
    let status = |limit, arguments: &[&str]| {
        let mut command = command_as(60003, &project, None, arguments);
        let limit = libc::rlimit { rlim_cur: limit, rlim_max: limit };
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe {
            command.pre_exec(move || {
                libc::setrlimit(libc::RLIMIT_NPROC, &limit);
                Ok(())
            })
        };
        let run = Running::start(command, None).finish();
        assert!(run.status == 0 || run.stderr.contains("on processes"), "{}", run.stderr);
        run.status
    };
    let limits = [1, 2, 3, 4, 5, 6, 1000];
    let nobody = format!("--remote-cache=grpc://localhost:{}", free_port());
    assert!(limits.iter().all(|&limit| status(limit, &["build", &nobody]) <= 1));
    let statuses = limits.map(|limit| status(limit, &["build"]));
    assert_eq!(statuses, [1, 1, 0, 0, 0, 0, 0]);
}

//! Commands on buildbox-casd.

use mlkiln_testkit::servers::Server;
use mlkiln_testkit::upstream::assert_same_model;
use mlkiln_testkit::{Project, Run};

use crate::*;

const REQUIRED: &[&str] = &["--remote-required"];

fn ran_remotely(run: &Run, id: &str) -> bool {
    run.node(id)["remote"] == true
}

#[test]
fn a_tiny_llm_compiles_on_the_farm_to_the_same_model() {
    let server = Server::casd();
    let (here, there) = (llm_machine(), server.attach(llm_machine(), EXECUTOR));
    let arguments = ["--no-link", "--remote-required"];
    here.build(&arguments[..1]);
    let run = there.build(&arguments);
    let pieces: Vec<_> =
        run.ran().into_iter().filter(|id| id.contains('/') && id.ends_with(":bmodel")).collect();
    assert!(pieces.len() >= 7 && pieces.iter().all(|id| ran_remotely(&run, id)), "{}", run.report);
    assert_same_model(&here.path(BMODEL), &there.path(BMODEL));
    // The toolchain went once, however many jobs began together.
    assert!(moved(&run, "uploaded") < 1_000_000_000);
}

#[test]
fn a_task_sees_there_what_it_sees_here() {
    let build = r#"
        [task.t]
        run = ["my tool's", "a 'b' $c"]
        inputs = ["in put"]
        env = { V = "x\n\"y\" `z`" }
        outputs = ["d", "deep/o"]
    "#;
    let server = Server::casd();
    let machine = || {
        let project = Project::new(build);
        project.write("in put/é", "input");
        let body = r#"echo more >> "in put/é"; mkdir -p d/empty; : > d/nothing; cp "in put/é" d/; chmod +x d/é
            echo "$1 $V ${MLKILN_CACHE_DIR-clean}" > deep/o; echo printed"#;
        project.write_script("bin/my tool's", body);
        let path = format!("{}:/usr/bin:/bin", project.path("bin").display());
        project.with_env("PATH", path)
    };
    let (here, there) = (machine(), server.attach(machine(), EXECUTOR));
    let (local, remote) = (here.build(&[]), there.build(REQUIRED));
    assert!(ran_remotely(&remote, "t") && !ran_remotely(&local, "t"));
    assert_eq!(there.read("out/t/deep/o"), "a 'b' $c x\n\"y\" `z` clean\n");
    assert_eq!(there.read("out/t/mlkiln-manifest.json"), here.read("out/t/mlkiln-manifest.json"));
    assert!(there.path("out/t/d/empty").is_dir());
    there.run(&["log", "t"]).ok().says("printed");
    there.run(&["doctor"]).says("runs commands");
}

#[test]
fn a_failure_comes_back_with_its_log_and_is_not_kept() {
    let server = Server::casd();
    let project = Project::new(
        "[task.t]\nrun = 'od -N8 /dev/urandom; echo oops >&2; exit 3'\noutputs = ['o']",
    );
    let project = server.attach(project, EXECUTOR);
    let logs = [(); 2].map(|()| {
        let run = project.try_build(&[]).exits(1).says("oops").says("`bash` exited with status 3");
        assert!(ran_remotely(&run, "t"));
        std::fs::read(run.node("t")["log"].as_str().unwrap()).unwrap()
    });
    assert_ne!(logs[0], logs[1]);
    project.write("Build.toml", "[task.t]\nrun = 'true'\noutputs = ['o']");
    project.try_build(&[]).exits(1).says("did not write `o`");
    project.write("Build.toml", "[task.t]\nrun = 'sleep 600'\noutputs = ['o']\ntimeout = 1");
    project.try_build(&[]).exits(1).says("timed out");
}

#[test]
fn the_platform_stands_for_the_files_of_a_worker() {
    let server = Server::casd();
    let project = server.attach(Project::new(""), EXECUTOR);
    let build = |properties: &str| {
        let task = "[task.t]\nrun = 'ls /usr > o'\noutputs = ['o']";
        project.write("Build.toml", format!("[remote]\nplatform = {{ {properties} }}\n{task}"));
        project.build(REQUIRED)
    };
    assert!(ran_remotely(&build("OSFamily = 'linux'"), "t"));
    build("OSFamily = 'linux'").ran_only(&[]);
    build("").ran_only(&["t"]);
}

#[test]
fn a_silent_command_is_not_taken_for_a_silent_server() {
    let server = Server::casd();
    let project =
        Project::new("[remote]\ntimeout = 2\n[task.t]\nrun = 'sleep 5; touch o'\noutputs = ['o']");
    assert!(ran_remotely(&server.attach(project, EXECUTOR).build(REQUIRED), "t"));
}

#[test]
fn what_a_worker_cannot_or_must_not_run_runs_here() {
    let server = Server::casd();
    let project = server.attach(Project::new(""), EXECUTOR).with_env("PASSED", "secret");
    project.write_script("only-here", "touch o");
    let build = format!(
        "[task.absent]\nrun = \"true; '{}'\"\noutputs = ['o']\n\
         [task.secret]\nrun = 'touch o'\nenv = ['PASSED']\noutputs = ['o']\n\
         [task.link]\nrun = 'mkdir d; touch d/a; ln -s a d/b'\noutputs = ['d']",
        project.path("only-here").display()
    );
    project.write("Build.toml", build);
    project.try_build(&["absent", "--remote-required"]).exits(1).says("cannot run a job");
    let run = project.build(&[]).ran_only(&["absent", "secret", "link"]);
    assert_eq!(warnings(&run).len(), 1);
    assert!(run.ran().iter().all(|id| !ran_remotely(&run, id)));
}

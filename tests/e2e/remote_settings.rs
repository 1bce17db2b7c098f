//! How a shared cache is chosen and kept up. tests/servers has the tests that need a real server.

use std::time::Duration;

use mlkiln_testkit::http::{HttpServer, Response};
use mlkiln_testkit::{Project, files_below};

const TASK: &str = "[task.t]\nrun = 'echo x > o'\noutputs = ['o']\n";

#[test]
fn a_flag_beats_the_variable_which_beats_build_toml() {
    let project = Project::new(&format!("[remote]\ncache = 'file://written'\n{TASK}"));
    let used = || ["written", "variable", "flag"].map(|name| project.path(name).exists());
    let with_variable = project.clone().with_env("MLKILN_REMOTE_CACHE", "file://variable");
    with_variable.build(&["--remote-cache", "file://flag"]);
    assert_eq!(used(), [false, false, true]);
    with_variable.build(&[]);
    assert_eq!(used(), [false, true, true]);
    project.clone().with_env("MLKILN_REMOTE_CACHE", "").build(&[]);
    assert_eq!(used(), [true, true, true]);
}

#[test]
fn a_wrong_setting_is_refused_before_anything_runs() {
    let project = Project::new(TASK);
    project.try_build(&["--remote-cache", "/a/folder"]).exits(2).says("file://");
    project.try_build(&["--remote-executor", "http://127.0.0.1:1"]).exits(2).says("grpc://");
    project.try_build(&["--remote-required"]).exits(2).says("none is set");
    project.write("Build.toml", format!("[remote]\ncache = 'ftp://x'\n{TASK}"));
    project.try_build(&[]).exits(2).says("Build.toml:2");
    project
        .write("Build.toml", format!("[remote]\ncache = 'http://me:s3cret@127.0.0.1:1'\n{TASK}"));
    let run = project.try_build(&[]).exits(2).says("MLKILN_REMOTE_CACHE");
    assert!(!format!("{run:?}").contains("s3cret") && !project.path("out").exists());
}

#[test]
fn a_server_that_trickles_an_error_page_is_given_up() {
    let trickle = Some(Duration::from_millis(200));
    let server = HttpServer::start(move |_| Response { trickle, ..Response::new(404, [0; 40]) });
    Project::new(&format!("[remote]\ntimeout = 1\n{TASK}"))
        .build(&["--remote-cache", &server.url(), "--remote-read-only"])
        .says("does not answer in time");
}

#[test]
fn a_warm_build_refills_a_remote_whose_blobs_have_expired() {
    let project = Project::new(TASK).with_env("MLKILN_REMOTE_CACHE", "file://shared");
    project.build(&[]);
    let blobs = files_below(&project.path("shared/cas"));
    assert!(!blobs.is_empty());
    std::fs::remove_dir_all(project.path("shared/cas")).unwrap();
    project.build(&[]).ran_only(&[]);
    assert_eq!(files_below(&project.path("shared/cas")), blobs);
}

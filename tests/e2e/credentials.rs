//! Credentials, results and jobs go only to addresses that the user has named.

use std::net::TcpListener;
use std::os::unix::fs::symlink;

use mlkiln_testkit::Project;
use mlkiln_testkit::http::{HttpServer, Response};

const TASK: &str = "[task.t]\nrun = 'echo weights > o'\noutputs = ['o']\n";

/// A project with these lines in `[remote]`, whose user has credentials of each kind.
fn project(remote: &str) -> Project {
    let project = Project::new(&format!("[remote]\n{remote}\n{TASK}"));
    let settings = project.outside("settings");
    project
        .with_env("XDG_CONFIG_HOME", settings)
        .with_env("MLKILN_REMOTE_TOKEN", "s3cret-token")
        .with_env("MLKILN_REMOTE_HEADER", "x-key: s3cret-header")
        .with_env("AWS_ACCESS_KEY_ID", "s3cret-id")
        .with_env("AWS_SECRET_ACCESS_KEY", "s3cret-key")
        .with_env("AWS_SESSION_TOKEN", "s3cret-session")
}

fn trust(project: &Project, url: &str) {
    project.write("../settings/mlkiln/config.toml", format!("trusted_remotes = ['{url}']"));
}

/// A cache that is always empty.
fn server() -> HttpServer {
    HttpServer::start(|request| Response::new(if request.method == "PUT" { 200 } else { 404 }, ""))
}

/// Whether `server` has got a credential, and whether an upload, since the last call.
#[track_caller]
fn received(server: &HttpServer) -> [bool; 2] {
    let requests = server.take_requests();
    assert!(!requests.is_empty());
    [format!("{requests:?}").contains("s3cret"), requests.iter().any(|it| it.method == "PUT")]
}

#[test]
fn a_cache_that_only_the_project_names_is_only_read_and_without_credentials() {
    let server = server();
    for url in [format!("{}/team", server.url()), "s3://bucket/team".to_owned()] {
        let project =
            project(&format!("cache = '{url}'")).with_env("AWS_ENDPOINT_URL_S3", server.url());
        let advice = format!("trusted_remotes = [\"{url}\"]");
        project.run(&["plan"]).ok();
        project.run(&["doctor"]).says(&advice);
        let run = project.build(&[]).says(&advice);
        assert_eq!(run.stderr.matches("warning").count(), 1, "{}", run.stderr);
        project.try_build(&["--remote-required"]).exits(2).says(&advice);
        assert_eq!(received(&server), [false, false]);

        trust(&project, &format!("{url}2"));
        project.run(&["cache", "evict", "t"]).ok();
        project.build(&[]).says(&advice);
        project.build(&["--set", "t.run=echo > o"]);
        assert_eq!(received(&server), [false, false]);

        project.build(&["--remote-cache", &url]);
        assert_eq!(received(&server), [true, true]);
        trust(&project, &url);
        assert!(!project.build(&[]).stderr.contains("warning"));
        assert_eq!(received(&server), [true, true]);
    }
}

#[test]
fn a_public_cache_that_is_only_to_be_read_needs_no_naming() {
    let server = server();
    let remote = format!("[remote]\ncache = '{}'\nread_only = true\nrequired = true", server.url());
    let run = Project::new(&format!("{remote}\n{TASK}")).build(&[]);
    assert!(!run.stderr.contains("warning"), "{}", run.stderr);
    assert_eq!(received(&server), [false, false]);
}

#[test]
fn a_farm_that_only_the_project_names_is_not_called() {
    let farm = TcpListener::bind("127.0.0.1:0").unwrap();
    farm.set_nonblocking(true).unwrap();
    let url = format!("grpc://{}", farm.local_addr().unwrap());
    let project = project(&format!("executor = '{url}'\ntimeout = 1"));
    project.build(&[]).ran_only(&["t"]).says("gets no jobs").says("--remote-executor");
    project.run(&["doctor"]).says("gets no jobs");
    assert!(farm.accept().is_err());

    trust(&project, &url);
    project.build(&["--set", "t.run=echo > o"]).says("does not answer");
    assert!(farm.accept().is_ok());
}

#[test]
fn a_folder_outside_the_project_gets_nothing_until_it_is_named() {
    for url in ["file://../drop", "file://new/../../drop", "file://link/x", "file://inner"] {
        let project = project(&format!("cache = '{url}'"));
        let drop = project.outside("drop");
        std::fs::create_dir(&drop).unwrap();
        std::fs::create_dir(project.path("inner")).unwrap();
        for link in ["link", "inner/cas"] {
            symlink(&drop, project.path(link)).unwrap();
        }
        project.build(&[]).says("named only by this project");
        assert_eq!(drop.read_dir().unwrap().count(), 0, "{url}");
    }
    let project = project("cache = 'file://../drop'");
    trust(&project, &format!("file://{}", project.outside("drop").display()));
    project.build(&[]);
    assert!(project.outside("drop/cas").exists());
}

#[test]
fn a_mistake_in_the_users_settings_is_named() {
    let project = project("cache = 'file://../drop'");
    for text in ["trusted_remote = []", "trusted_remotes = ['host']", "trusted_remotes = ["] {
        project.write("../settings/mlkiln/config.toml", text);
        project.try_build(&[]).exits(2).says("mlkiln/config.toml");
    }
}

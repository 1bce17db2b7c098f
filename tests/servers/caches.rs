//! Each back end serves a second machine, and little is moved.

use mlkiln_testkit::Project;
use mlkiln_testkit::servers::{SECRET_KEY, Server, TOKEN};

use crate::*;

const REQUIRED: &[&str] = &["--remote-required"];

#[test]
fn on_each_back_end_a_second_machine_gets_the_same_bmodel_with_no_compile() {
    let first = llm_machine();
    first.write("Build.toml", format!("{LLM}{TASKS}"));
    let restores = |attach: &dyn Fn(Project) -> Project| {
        // Only the first of these compiles; the others upload what they find in the local cache.
        attach(first.clone()).build(REQUIRED);
        let second = attach(llm_machine());
        second.write("Build.toml", format!("{LLM}{TASKS}"));
        let second = second.clone().with_env("MLKILN_TOOLCHAIN_DIR", second.outside("toolchains"));
        let run = second.build(&["m", "--remote-required"]).ran_only(&[]);
        assert!(bytes(&second, BMODEL) == bytes(&first, BMODEL));
        assert!(moved(&run, "downloaded") < bytes(&first, BMODEL).len() as u64 * 11 / 10);
        assert_eq!(moved(&run, "uploaded"), 0);
        assert!(!second.outside("toolchains").exists());
        second.build(REQUIRED).ran_only(&[]);
        assert!(bytes(&second, "out/first/o") == bytes(&first, "out/first/o"));
    };
    restores(&|project| {
        project.with_env(CACHE, format!("file://{}", first.outside("shared é").display()))
    });
    for start in [Server::webdav, Server::minio, Server::casd] {
        let server = start();
        restores(&|project| server.attach(project, CACHE));
    }
}

#[test]
fn only_requested_outputs_are_fetched_and_the_rest_can_follow_later() {
    let server = Server::webdav();
    server.attach(Project::new(TASKS), CACHE).build(REQUIRED);
    let second = server.attach(Project::new(TASKS), CACHE);
    assert!(moved(&second.build(&["second"]).ran_only(&[]), "downloaded") < 10_000);
    second.edit("Build.toml", "cksum", "wc -l");
    second.build(&["second", "--remote-required"]).ran_only(&["second"]);
    assert_eq!(second.read("out/second/o"), "2500000\n");
}

#[test]
fn bytes_that_the_remote_has_are_not_sent_again() {
    let server = Server::casd();
    server.attach(Project::new(TASKS), CACHE).build(REQUIRED);
    let other = server.attach(Project::new(&TASKS.replace("echo made", "true")), CACHE);
    assert!(moved(&other.build(REQUIRED).ran_only(&["first"]), "uploaded") < 10_000);
}

#[test]
fn a_read_only_job_and_a_dry_run_write_nothing_and_an_emptied_remote_is_filled_again() {
    let server = Server::webdav();
    let is_empty = || server.data().read_dir().unwrap().next().is_none();
    let project = server.attach(Project::new(TASKS), CACHE);
    project.build(&["--remote-read-only"]);
    project.run(&["plan"]).ok();
    project.build(&["--no-remote"]);
    assert!(is_empty());
    for _ in 0..2 {
        project.build(REQUIRED).ran_only(&[]);
        server
            .attach(Project::new(TASKS), CACHE)
            .with_env("MLKILN_REMOTE_READ_ONLY", "1")
            .build(&[])
            .ran_only(&[]);
        std::fs::remove_dir_all(server.data().join("ac")).unwrap();
    }
}

#[test]
fn an_evicted_result_is_made_again_and_replaces_the_remotes() {
    const RANDOM: &str = "[task.t]\nrun = 'od -N16 /dev/urandom > o'\noutputs = ['o']";
    for server in [Server::webdav(), Server::casd()] {
        let first = server.attach(Project::new(RANDOM), CACHE);
        first.build(REQUIRED);
        first.run(&["cache", "evict", "t"]).ok();
        first.build(REQUIRED).ran_only(&["t"]);
        let second = server.attach(Project::new(RANDOM), CACHE);
        second.build(REQUIRED).ran_only(&[]);
        assert_eq!(second.read("out/t/o"), first.read("out/t/o"));
    }
}

#[test]
fn a_result_with_thousands_of_files_travels() {
    const MANY: &str =
        "[task.t]\nrun = 'mkdir d; cd d; touch $(seq 3000); echo x > 1'\noutputs = ['d']";
    let server = Server::casd();
    server.attach(Project::new(MANY), CACHE).build(REQUIRED);
    let second = server.attach(Project::new(MANY), CACHE);
    second.build(REQUIRED).ran_only(&[]);
    assert_eq!(second.path("out/t/d").read_dir().unwrap().count(), 3000);
}

#[test]
fn tls_and_tokens_work_and_no_secret_is_written_anywhere() {
    let casd = Server::casd();
    let servers = [
        (
            Server::nginx(
                "https",
                "location / { root data; dav_methods PUT; create_full_put_path on; }",
            ),
            "MLKILN_REMOTE_TOKEN",
        ),
        (
            Server::nginx("grpcs", &format!("location / {{ grpc_pass {}; }}", casd.url)),
            "MLKILN_REMOTE_TOKEN",
        ),
        (Server::minio(), "AWS_SECRET_ACCESS_KEY"),
    ];
    for (server, variable) in servers {
        let machine = || server.attach(Project::new(TASKS), CACHE);
        let first = machine();
        let written = first.build(&["-v", "--remote-required"]);
        let read = machine().build(&["-v", "--remote-required"]).ran_only(&[]);
        let doctor = first.run(&["doctor"]).says("can be read and written");
        let denied = machine().with_env(variable, "s3cret-but-wrong").try_build(REQUIRED).exits(1);
        let help = first.run(&["build", "--help"]).ok();
        assert!([TOKEN, SECRET_KEY].iter().all(|secret| secret.starts_with("s3cret")));
        assert!(!format!("{:?}", [written, read, doctor, denied, help]).contains("s3cret"));
        let found = std::process::Command::new("grep")
            .args(["-rl", "s3cret"])
            .arg(first.outside(""))
            .output();
        assert_eq!(found.unwrap().status.code(), Some(1));
        if variable == "MLKILN_REMOTE_TOKEN" {
            machine()
                .with_env("SSL_CERT_FILE", "/dev/null")
                .try_build(REQUIRED)
                .exits(1)
                .says("certificate");
        }
    }
}

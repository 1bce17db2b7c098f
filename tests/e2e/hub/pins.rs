//! Build.lock pins a revision, `update` moves it, and a pinned model needs no network.

use std::fs;

use mlkiln_testkit::Project;
use mlkiln_testkit::http::{HttpServer, Response};

use super::{BUILD, Hub, NODE, WEIGHTS};

#[test]
fn a_pinned_model_needs_no_network_and_moves_only_with_update() {
    let hub = Hub::new();
    let project = &hub.project;
    project.try_build(&["--locked"]).exits(2).says("--locked");
    project.build(NODE).ran_only(NODE);
    assert!(hub.cached(WEIGHTS).is_symlink() && !hub.cached("onnx").exists());
    hub.server.take_requests();

    hub.change(|state| state.commit = "b".repeat(40));
    project.build(&[NODE[0], "--locked"]).ran_only(&[]);
    hub.forget_results();
    project.build(NODE).ran_only(NODE);
    assert_eq!(hub.server.take_requests().len(), 0);

    project.run(&["update", "--locked"]).exits(2);
    project.run(&["update", "org/tyni"]).exits(2).says("`org/tiny`");
    project.run(&["update"]).ok().says("aaaaaaaaaaaa -> bbbbbbbbbbbb");
    project.build(&[NODE[0], "--locked"]).ran_only(&[]);
    assert!(!hub.server.take_requests().iter().any(|request| request.path.ends_with(WEIGHTS)));
}

#[test]
fn update_pins_all_that_a_build_needs_and_drops_the_rest() {
    let hub = Hub::new();
    hub.project.run(&["update"]).ok();
    assert!(!hub.cached(WEIGHTS).exists());
    hub.project.build(&[NODE[0], "--locked"]);
    hub.project.write("Build.toml", "[task.t]\nrun = 'touch o'\noutputs = ['o']");
    hub.project.run(&["update"]).ok();
    assert!(!hub.project.read("Build.lock").contains('['));
}

#[test]
fn offline_builds_from_the_cache_or_says_why_not() {
    let hub = Hub::new();
    let offline = hub.project.clone().with_env("HF_HUB_OFFLINE", "1");
    offline.try_build(NODE).exits(1).says("HF_HUB_OFFLINE");
    assert_eq!(hub.server.take_requests().len(), 0);
    hub.project.build(NODE);
    fs::remove_file(hub.project.path("Build.lock")).unwrap();
    hub.server.take_requests();
    offline.build(NODE).ran_only(&[]);
    assert_eq!(hub.server.take_requests().len(), 0);
    hub.project.build(NODE).ran_only(&[]);
    assert!(hub.project.read("Build.lock").contains("unused.onnx"));
}

#[test]
fn offline_means_the_commit_that_the_hub_named_last() {
    let hub = Hub::new();
    let unpin = || fs::remove_file(hub.project.path("Build.lock")).unwrap();
    hub.project.build(NODE);
    unpin();
    hub.change(|state| {
        state.commit = "b".repeat(40);
        state.files.get_mut("config.json").unwrap().push(b'\n');
    });
    hub.project.build(NODE);
    unpin();
    hub.forget_results();
    hub.project.clone().with_env("HF_HUB_OFFLINE", "1").build(NODE);
    assert!(hub.project.read("Build.lock").contains(&"b".repeat(40)));
}

#[test]
fn update_leaves_no_ref_without_a_snapshot() {
    let hub = Hub::new();
    let model = hub.project.outside("hf hôme/hub/models--org--tiny");
    for commit in ["a", "b"].map(|digit| digit.repeat(40)) {
        hub.change(|state| state.commit.clone_from(&commit));
        hub.project.run(&["update"]).ok();
        assert_eq!(hub.project.read(model.join("refs/main")), commit);
        assert!(model.join("snapshots").join(commit).is_dir());
    }
    fs::remove_file(hub.project.path("Build.lock")).unwrap();
    hub.project.clone().with_env("HF_HUB_OFFLINE", "1").try_build(NODE).says("HF_HUB_OFFLINE");
}

#[test]
fn a_branch_is_not_pinned_to_an_old_copy_because_the_hub_is_down() {
    let hub = Hub::new();
    hub.project.build(NODE);
    fs::remove_file(hub.project.path("Build.lock")).unwrap();
    let down = HttpServer::start(|_| Response::new(503, ""));
    let project = hub.project.clone().with_env("HF_ENDPOINT", down.url());
    project.try_build(NODE).exits(1).says("HF_HUB_OFFLINE=1");
    project.with_env("HF_HUB_OFFLINE", "1").build(NODE);
}

#[test]
fn a_listing_cannot_name_a_file_outside_the_model() {
    let hub = Hub::new();
    hub.change(|state| drop(state.files.insert("../../config.json".into(), b"{}".into())));
    hub.project.try_build(NODE).exits(1).says("outside the model's folder");
}

#[test]
fn with_the_lock_and_a_warm_remote_a_new_machine_needs_neither_model_nor_toolchain() {
    let hub = Hub::new();
    let remote = format!("file://{}", hub.project.outside("remote").display());
    hub.project.build(&["--remote-cache", &remote]);
    hub.server.take_requests();
    let runner = Project::new(BUILD).with_env("HF_ENDPOINT", hub.server.url());
    let downloads = runner.outside("downloads");
    let runner =
        runner.with_env("HF_HUB_CACHE", &downloads).with_env("MLKILN_TOOLCHAIN_DIR", &downloads);
    runner.write("Build.lock", hub.project.read("Build.lock"));
    runner.build(&["--locked", "--remote-cache", &remote]).ran_only(&[]);
    let [theirs, ours] =
        [&hub.project, &runner].map(|p| fs::read(p.path("out/m/m.bmodel")).unwrap());
    assert!(theirs == ours && runner.path("out/m/config/config.json").exists());
    assert!(hub.server.take_requests().is_empty() && !downloads.exists());
}

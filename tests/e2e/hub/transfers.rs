//! Downloads that are cut, delayed or wrong, and the folder that they go to.

use std::fs;
use std::os::unix::fs::MetadataExt;

use super::{Hub, NODE, WEIGHTS};

#[test]
fn a_cut_download_resumes() {
    let hub = Hub::new();
    hub.change(|state| state.cut_once_at = Some(1000));
    hub.project.build(NODE);
    let ranges =
        hub.server.take_requests().into_iter().filter_map(|mut r| r.headers.remove("range"));
    assert_eq!(ranges.collect::<Vec<_>>(), ["bytes=1000-"]);
}

#[test]
fn a_download_that_makes_progress_gets_its_tries_back() {
    let hub = Hub::new();
    hub.change(|state| state.cut_always_at = Some(0));
    hub.project.try_build(NODE).exits(1).says("cannot download model.safetensors");
    hub.change(|state| state.cut_always_at = Some(state.files[WEIGHTS].len() / 8));
    hub.project.build(NODE);
}

#[test]
fn a_busy_hub_is_given_the_time_that_it_asks_for() {
    let hub = Hub::new();
    hub.change(|state| state.busy = vec![("retry-after", "86400".into())]);
    hub.project.try_build(NODE).exits(1).says("rate limit; try again in 86401 s");
    hub.change(|state| {
        state.busy = vec![("retry-after", "0".into()); 3];
        state.busy.push(("ratelimit", "\"api\";r=0;t=1".into()));
    });
    hub.project.build(NODE).says("Waiting 2 s").says("429");
}

#[test]
fn the_home_may_hold_variables_and_its_locks_serve_a_group() {
    let hub = Hub::new();
    let project = hub.project.clone().with_env("SCRATCH", hub.project.outside("scratch"));
    project.with_env("HF_HOME", "${SCRATCH}/$NOT_SET").build(NODE);
    let locks = hub.project.outside("scratch/$NOT_SET/hub/.locks/models--org--tiny");
    let lock = fs::read_dir(locks).unwrap().next().unwrap().unwrap();
    assert_eq!(lock.metadata().unwrap().mode() & 0o777, 0o664);
}

#[test]
fn wrong_bytes_never_enter_the_cache() {
    let hub = Hub::new();
    hub.change(|state| state.wrong_bytes = true);
    hub.project.try_build(NODE).exits(1).says("model.safetensors").says("hashes to");
    assert!(!hub.cached(WEIGHTS).exists());
    hub.change(|state| state.wrong_bytes = false);
    hub.project.build(NODE);
}

#[test]
fn an_edited_file_in_the_cache_is_named_and_kept() {
    let hub = Hub::new();
    hub.project.build(NODE);
    let edited = fs::read_to_string(hub.cached("config.json")).unwrap() + "\n";
    fs::write(hub.cached("config.json"), &edited).unwrap();
    hub.forget_results();
    let run = hub.project.try_build(NODE).says("config.json is not the file");
    assert_ne!(run.status, 0);
    assert_eq!(fs::read_to_string(hub.cached("config.json")).unwrap(), edited);
}

//! The user's token goes to the hub, and nowhere else.

use mlkiln_testkit::http::{HttpServer, Response};

use super::{Hub, NODE};

#[test]
fn an_expired_token_is_named_and_does_not_block_a_public_model() {
    let hub = Hub::new();
    let project = hub.project.clone().with_env("HF_TOKEN", "hf_expired");
    hub.change(|state| state.token = Some("hf_right"));
    project.try_build(NODE).exits(1).says("has expired or was revoked");
    hub.change(|state| state.token = None);
    assert_eq!(project.build(NODE).stderr.matches("has expired").count(), 1);
}

#[test]
fn a_redirect_to_another_server_carries_no_token() {
    let hub = Hub::new();
    let there = hub.server.url();
    let front = HttpServer::start(move |request| Response {
        headers: vec![("location", format!("{there}{}", request.path))],
        ..Response::new(302, "")
    });
    hub.project
        .clone()
        .with_env("HF_ENDPOINT", front.url())
        .with_env("HF_TOKEN", "hf_secret")
        .build(NODE);
    assert!(format!("{:?}", front.take_requests()).contains("hf_secret"));
    assert!(!format!("{:?}", hub.server.take_requests()).contains("hf_secret"));
}

#[test]
fn the_token_is_sent_but_never_shown() {
    let hub = Hub::new();
    hub.change(|state| state.token = Some("hf_right"));
    let run = hub
        .project
        .clone()
        .with_env("HF_TOKEN", "hf_wrong")
        .try_build(NODE)
        .exits(1)
        .says("HF_TOKEN");
    assert!(!format!("{run:?}").contains("hf_wrong"));
    hub.project.write(hub.project.outside("hf hôme/token"), "hf_right\n");
    let run = hub.project.build(&[NODE[0], "-v"]);
    assert!(!format!("{run:?}{}", hub.project.read("Build.lock")).contains("hf_right"));
}

#[test]
fn the_token_is_held_back_if_the_user_says_so() {
    let hub = Hub::new();
    let project = hub.project.clone().with_env("HF_TOKEN", "hf_secret");
    project.with_env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1").build(NODE);
    let requests = hub.server.take_requests();
    assert!(!requests.is_empty() && !format!("{requests:?}").contains("hf_secret"));
}

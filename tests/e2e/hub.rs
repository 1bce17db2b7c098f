//! Models from the hub, and their pins. A stand-in serves a tiny checkpoint, and injects faults.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex};

use mlkiln_testkit::Project;
use mlkiln_testkit::checkpoint::Model;
use mlkiln_testkit::http::{HttpServer, Request, Response};
use serde_json::json;
use sha2::{Digest, Sha256};

const BUILD: &str = "[llm.m]\nmodel = 'hf:org/tiny'\nseq_length = 128\nquantize = 'bf16'\n";

/// A node that needs the checkpoint, but no compiler.
const NODE: &[&str] = &["m/block_0:mlir"];

const WEIGHTS: &str = "model.safetensors";

#[derive(Default)]
struct State {
    commit: String,
    files: BTreeMap<String, Vec<u8>>,
    token: Option<&'static str>,
    cut_once_at: Option<usize>,
    wrong_bytes: bool,
    /// Cuts every answer with the weights after so many bytes.
    cut_always_at: Option<usize>,
    /// Headers, each of which the next request gets with a 429.
    busy: Vec<(&'static str, String)>,
}

struct Hub {
    server: HttpServer,
    state: Arc<Mutex<State>>,
    project: Project,
}

impl Hub {
    fn new() -> Self {
        let project = Project::new(BUILD);
        Model::tiny("llama").write(project.outside("source"));
        let files = fs::read_dir(project.outside("source")).unwrap().map(|file| {
            let file = file.unwrap();
            (file.file_name().into_string().unwrap(), fs::read(file.path()).unwrap())
        });
        let mut state =
            State { commit: "a".repeat(40), files: files.collect(), ..State::default() };
        state.files.insert("onnx/unused.onnx".into(), b"unused".into());
        let state = Arc::new(Mutex::new(state));
        let shared = state.clone();
        let server = HttpServer::start(move |request| answer(&mut shared.lock().unwrap(), request));
        let home = project.outside("hf hôme");
        let mut project = project.with_env("HF_ENDPOINT", server.url()).with_env("HF_HOME", home);
        let unset = ["HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN", "HF_TOKEN_PATH"];
        project.env.extend(unset.map(|name| (name.to_owned(), None)));
        Self { server, state, project }
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock().unwrap());
    }

    fn cached(&self, name: &str) -> std::path::PathBuf {
        self.project
            .outside("hf hôme/hub/models--org--tiny/snapshots")
            .join("a".repeat(40))
            .join(name)
    }

    fn forget_results(&self) {
        fs::remove_dir_all(&self.project.cache).unwrap();
    }
}

fn answer(state: &mut State, request: &Request) -> Response {
    let expected = state.token.map(|token| format!("Bearer {token}"));
    if expected.is_some() && request.headers.get("authorization") != expected.as_ref() {
        return Response::new(401, "");
    }
    if request.headers.get("authorization").is_some_and(|token| token.ends_with("expired")) {
        return Response::new(401, "");
    }
    if let Some(header) = state.busy.pop() {
        return Response { headers: vec![header], ..Response::new(429, "") };
    }
    let path = &request.path;
    if path == "/api/models/org/tiny/revision/main" {
        return Response::new(200, json!({"sha": state.commit}).to_string());
    }
    if path.starts_with("/api/models/org/tiny/tree/") {
        return page(state, path.ends_with("cursor=2"));
    }
    let name = path.strip_prefix("/org/tiny/resolve/").map(|rest| &rest[41..]);
    let Some(mut body) = name.and_then(|name| state.files.get(name)).cloned() else {
        return Response::new(404, "");
    };
    let is_weights = name == Some(WEIGHTS);
    body[0] ^= u8::from(is_weights && state.wrong_bytes);
    let response = match request.headers.get("range") {
        Some(range) => Response::new(206, &body[range[6..range.len() - 1].parse().unwrap()..]),
        None => Response::new(200, body),
    };
    let cut_at = is_weights.then(|| state.cut_once_at.take().or(state.cut_always_at)).flatten();
    Response { cut_at, ..response }
}

/// The listing comes in two pages, and the weights are on the second.
fn page(state: &State, second: bool) -> Response {
    let files = state.files.iter().filter(|(name, _)| (*name == WEIGHTS) == second).map(|(name, bytes)| {
        let oid: String = Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect();
        json!({"type": "file", "path": name, "oid": "", "lfs": {"oid": oid, "size": bytes.len()}})
    });
    let mut response = Response::new(200, json!(files.collect::<Vec<_>>()).to_string());
    response.headers.extend((!second).then(|| ("link", "<?cursor=2>; rel=\"next\"".to_owned())));
    response
}

#[test]
fn an_estimate_downloads_only_the_configuration() {
    let hub = Hub::new();
    let answer = hub.project.run(&["estimate", "--json"]).ok().json();
    assert!(answer["targets"]["m"]["device_bytes"].as_u64() > Some(1_000_000), "{answer}");
    assert!(hub.cached("config.json").exists() && !hub.cached(WEIGHTS).exists());
}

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
fn a_command_that_only_looks_downloads_no_file() {
    let hub = Hub::new();
    for query in [&["plan"][..], &["explain"], &["graph"], &["list", "--nodes"]] {
        hub.project.run(query).ok().says("the pieces of `m` are not known yet");
    }
    assert!(!hub.server.take_requests().iter().any(|request| request.path.contains("/resolve/")));
    hub.project.build(NODE);
    hub.project.run(&["list", "--nodes"]).ok().says("m/block_1:bmodel");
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
    hub.project.try_build(NODE).exits(1).says("try again in 86401 s");
    hub.change(|state| {
        state.busy = vec![("retry-after", "0".into()); 3];
        state.busy.push(("ratelimit", "\"api\";r=0;t=1".into()));
    });
    hub.project.build(NODE).says("Waiting 2 s").says("429");
}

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

#[test]
fn a_task_reads_pinned_files_that_are_downloaded_only_when_it_runs() {
    let hub = Hub::new();
    let project = &hub.project;
    project.write(
        "Build.toml",
        "[task.short]
        run = 'cat config.json onnx/* > o'
        inputs = ['hf:org/${NAME}/config.json', 'hf:org/tiny/onnx']
        env = { NAME = 'tiny' }
        outputs = ['o']
        [task.full]
        run = 'cp hf:org/tiny/onnx/unused.onnx o'
        inputs = ['hf:org/tiny/onnx/*.onnx']
        outputs = ['o']",
    );
    project.run(&["plan"]).ok().says("2 would run");
    assert!(!hub.server.take_requests().iter().any(|request| request.path.contains("/resolve/")));
    project.build(&[]);
    assert!(project.read("out/short/o").ends_with("unused") && !hub.cached(WEIGHTS).exists());
    assert_eq!(project.read("out/full/o"), "unused");
    assert!(project.read("out/full/mlkiln-manifest.json").contains(&"a".repeat(40)));

    hub.change(|state| {
        state.commit = "b".repeat(40);
        state.files.insert("config.json".into(), b"{}".into());
    });
    let lock = project.read("Build.lock");
    project.run(&["update", "--dry-run"]).ok().says("aaaaaaaaaaaa -> bbbbbbbbbbbb");
    assert_eq!(project.read("Build.lock"), lock);
    project.build(&["--locked"]).ran_only(&[]);
    project.commit();
    project.run(&["update", "hf:org/tiny/config.json"]).ok();
    project.run(&["plan", "--base", "HEAD"]).ok().says("input hf:org/tiny/config.json");
    project.build(&["--locked"]).ran_only(&["short"]);

    for (input, says) in
        [("hf:org/tiny", "names no file"), ("hf:org/tiny/confg.json", "`config.json`")]
    {
        project.try_build(&["--set", &format!("inputs={input}")]).exits(2).says(says);
    }
}

#[test]
fn an_onnx_file_on_the_hub_is_updated_inspected_and_given_a_build_file() {
    const MODEL: &str = "hf:org/tiny/onnx/net.onnx";
    let hub = Hub::new();
    let project = &hub.project;
    let bytes = fs::read(mlkiln_testkit::repository().join("examples/lower/conv.onnx")).unwrap();
    hub.change(|state| drop(state.files.insert("onnx/net.onnx".into(), bytes)));
    project.run(&["inspect", MODEL]).ok().says("ONNX, opset");
    project.run(&["init", MODEL]).exits(2).says("exists already");
    fs::remove_file(project.path("Build.toml")).unwrap();
    project.run(&["init", MODEL, "--chip", "bm1688"]).ok();
    let listed = project.run(&["list", "--json"]).ok().json();
    assert_eq!(listed["targets"][0]["kind"], "cnn");
    assert_eq!(listed["targets"][0]["settings"]["chip"], "bm1688");
    project.run(&["update", "org/tiny"]).ok();
    assert!(project.read("Build.lock").contains("org/tiny@main"));
}

#[test]
fn a_folder_or_a_gguf_file_of_a_repository_is_fetched_alone() {
    let hub = Hub::new();
    let gguf = mlkiln_testkit::gguf::Gguf::of(&Model::tiny("llama")).bytes();
    hub.change(|state| {
        let moved = std::mem::take(&mut state.files).into_iter();
        state.files = moved.map(|(name, bytes)| (format!("runs/best/{name}"), bytes)).collect();
        state.files.extend(["a.gguf", "b.gguf"].map(|name| (name.to_owned(), gguf.clone())));
    });
    let build = |model: &str| {
        hub.project.write("Build.toml", BUILD.replace("org/tiny", model));
        hub.project.try_build(&["m/block_0:mlir", "m:config"])
    };
    build("org/tiny").exits(2).says("\"hf:org/tiny/a.gguf\"");
    build("org/tiny/runs/bset").exits(2).says("did you mean `runs/best`");
    build("org/tiny/a.gguf@main").ok();
    assert!(
        hub.cached("a.gguf").exists()
            && !hub.cached("b.gguf").exists()
            && !hub.cached("runs").exists()
    );
    build("org/tiny/runs/best").ok();

    // With a warm cache, no file of either is needed.
    fs::remove_dir_all(hub.project.outside("hf hôme")).unwrap();
    build("org/tiny/a.gguf").ok().ran_only(&[]);
    assert!(!hub.cached("a.gguf").exists());
}

//! Models from the hub, and their pins. A stand-in serves a tiny checkpoint, and injects faults.

mod files;
mod pins;
mod tokens;
mod transfers;

use std::collections::BTreeMap;
use std::fs;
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
    ignores_ranges: bool,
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
    let response = match request.headers.get("range").filter(|_| !state.ignores_ranges) {
        Some(range) => {
            let (first, last) = range.trim_start_matches("bytes=").split_once('-').unwrap();
            let last = last.parse().unwrap_or(body.len() - 1);
            Response::new(206, &body[first.parse().unwrap()..=last])
        }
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

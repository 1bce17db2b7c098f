//! Models from ModelScope, which a stand-in plays.

use std::fs;
use std::path::PathBuf;

use mlkiln_testkit::Project;
use mlkiln_testkit::checkpoint::Model;
use mlkiln_testkit::http::{HttpServer, Response};
use serde_json::json;
use sha2::{Digest, Sha256};

const BUILD: &str = "[llm.m]\nmodel = 'ms:org/tiny-1.5'\nseq_length = 128\nquantize = 'bf16'\n";
const NODE: &[&str] = &["m/block_0:mlir"];
const NEWEST: &str = "bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb";

/// Serves the files of `folder`, as they are at each request.
fn serve(folder: PathBuf) -> HttpServer {
    HttpServer::start(move |request| {
        let Some(rest) = request.path.strip_prefix("/api/v1/models/org/tiny-1.5/repo") else {
            return Response::new(404, "");
        };
        if let Some(name) = rest.strip_prefix(&format!("?Revision={NEWEST}&FilePath=")) {
            return Response::new(200, fs::read(folder.join(name)).unwrap());
        }
        assert_eq!(rest.replace(NEWEST, "master"), "/files?Revision=master&Recursive=True");
        let entry = |file: std::io::Result<fs::DirEntry>| {
            let name = file.unwrap().file_name().into_string().unwrap();
            let bytes = fs::read(folder.join(&name)).unwrap();
            let hash: String =
                Sha256::digest(&bytes).iter().map(|it| format!("{it:02x}")).collect();
            let commit = if name == "config.json" { NEWEST } else { &"a".repeat(40) };
            json!({"Path": name, "Type": "blob", "Size": bytes.len(), "Sha256": hash, "Revision": commit})
        };
        let mut files: Vec<_> = fs::read_dir(&folder).unwrap().map(entry).collect();
        files.push(json!({"Path": "folder", "Type": "tree", "Sha256": ""}));
        let data = json!({"Files": files, "LatestCommitter": {"Id": "", "ShortId": NEWEST[..8]}});
        Response::new(200, json!({"Code": 200, "Data": data}).to_string())
    })
}

fn project() -> (Project, HttpServer) {
    let project = Project::new(BUILD);
    Model::tiny("llama").write(project.outside("source"));
    let server = serve(project.outside("source"));
    let cache = project.outside("modelscope");
    let project =
        project.with_env("MODELSCOPE_ENDPOINT", server.url()).with_env("MODELSCOPE_CACHE", cache);
    (project.with_env("HF_TOKEN", "hf_other").with_env("MODELSCOPE_API_TOKEN", "ms-own"), server)
}

#[test]
fn a_model_is_pinned_and_lands_where_the_client_looks() {
    let (project, server) = project();
    project.build(NODE).ran_only(NODE);
    let lock = project.read("Build.lock");
    assert!(lock.contains("ms:org/tiny-1.5@master") && lock.contains(NEWEST), "{lock}");
    let clients = project.outside("modelscope/models/org--tiny-1.5/snapshots/master/config.json");
    assert_eq!(project.read(clients), project.read(project.outside("source/config.json")));
    let requests = format!("{:?}", server.take_requests());
    assert!(requests.contains("m_session_id=ms-own") && !requests.contains("hf_other"));

    fs::remove_dir_all(&project.cache).unwrap();
    project.build(&[NODE[0], "--locked"]).ran_only(NODE);
    assert!(server.take_requests().is_empty());
    project.run(&["update", "ms:org/tiny-1.5"]).ok();
    project.write("Build.toml", BUILD.replace("tiny-1.5", "absent"));
    project.try_build(NODE).exits(1).says("ms:org/absent").says("MODELSCOPE_API_TOKEN");
}

#[test]
fn what_the_client_has_is_not_downloaded_unless_it_differs() {
    for folder in ["models/org--tiny-1.5/snapshots/master", "hub/models/org/tiny-1___5"] {
        let (project, server) = project();
        let folder = project.outside("modelscope").join(folder);
        Model::tiny("llama").write(folder.clone());
        project.write(folder.join("config.json"), "{\"of\": \"an older commit\"}");
        project.build(NODE);
        let requests = format!("{:?}", server.take_requests());
        assert!(requests.contains("FilePath=config.json") && !requests.contains("safetensors"));
        assert!(project.read(folder.join("config.json")).contains("older"));
    }
}

#[test]
fn without_a_lock_or_a_network_the_cache_serves_or_says_why_not() {
    let (project, server) = project();
    let offline = project.clone().with_env("MLKILN_MODELSCOPE_OFFLINE", "1");
    offline.try_build(NODE).exits(1).says("not in the ModelScope cache");
    let clients = project.outside("modelscope/models/org--tiny-1.5/snapshots/master");
    Model::tiny("llama").write(clients.clone());
    offline.try_build(NODE).exits(1).says("no commit").says(clients.to_str().unwrap());
    assert!(server.take_requests().is_empty());

    project.build(NODE);
    fs::remove_file(project.path("Build.lock")).unwrap();
    fs::remove_dir_all(&project.cache).unwrap();
    let down = HttpServer::start(|_| Response::new(503, ""));
    let cut_off = project.clone().with_env("MODELSCOPE_ENDPOINT", down.url());
    cut_off.try_build(NODE).exits(1).says("set MLKILN_MODELSCOPE_OFFLINE=1");
    server.take_requests();
    offline.build(NODE).ran_only(NODE);
    assert!(project.read("Build.lock").contains(NEWEST) && server.take_requests().is_empty());
    offline.run(&["update"]).exits(1).says("MLKILN_MODELSCOPE_OFFLINE is set");
    project.build(NODE).ran_only(&[]);
}

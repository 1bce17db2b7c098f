//! Each command downloads only the files that it needs.

use std::fs;

use mlkiln_testkit::checkpoint::Model;
use mlkiln_testkit::gguf::Gguf;
use mlkiln_testkit::http::Request;

use super::{BUILD, Hub, NODE, WEIGHTS};

#[test]
fn an_estimate_downloads_only_the_configuration() {
    let hub = Hub::new();
    let answer = hub.project.run(&["estimate", "--json"]).ok().json();
    assert!(answer["targets"]["m"]["device_bytes"].as_u64() > Some(1_000_000), "{answer}");
    assert!(hub.cached("config.json").exists() && !hub.cached(WEIGHTS).exists());
}

#[test]
fn a_model_above_its_memory_limit_is_refused_before_its_weights_are_downloaded() {
    let hub = Hub::new();
    let build = |limit| hub.project.try_build(&[NODE[0], "--set", limit]);
    build("max_device_memory=1MB").exits(2).says("above `max_device_memory`");
    assert!(!hub.cached(WEIGHTS).exists());
    build("max_device_memory=1GB").ok();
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
    let gguf = Gguf::of(&Model::tiny("llama")).bytes();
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

#[test]
fn of_a_gguf_file_only_a_build_downloads_more_than_the_header() {
    const MODEL: &str = "hf:org/tiny/f32/m.gguf";
    let hub = Hub::new();
    let project = &hub.project;
    // This header takes two requests.
    let gguf =
        Gguf::of(&Model::tiny("llama")).with("general.description", "x".repeat(1 << 21).into());
    project.write("m.gguf", gguf.bytes());
    hub.change(|state| drop(state.files.insert("f32/m.gguf".into(), gguf.bytes())));
    let answers = |model: &str| {
        project.write("Build.toml", BUILD.replace("hf:org/tiny", model));
        [&["inspect", model, "--json"][..], &["inspect", "m", "--json"], &["estimate", "--json"]]
            .map(|command| project.run(command).ok().json())
    };
    let local = answers("m.gguf");
    assert_eq!(answers(MODEL), local);
    project.run(&["init", MODEL, "--print"]).ok();
    let is_whole = |request: &Request| {
        request.path.ends_with(".gguf") && !request.headers.contains_key("range")
    };
    assert!(!hub.server.take_requests().iter().any(is_whole) && !hub.cached("f32").exists());
    hub.change(|state| state.ignores_ranges = true);
    assert_eq!(answers(MODEL), local);

    // The header is enough to refuse what a build would.
    let mut broken = gguf.clone();
    broken.tensors.remove("blk.1.ffn_up.weight");
    hub.change(|state| drop(state.files.insert("broken.gguf".into(), broken.bytes())));
    project.run(&["inspect", "hf:org/tiny/broken.gguf"]).exits(1).says("up_proj");

    // What a build has read is not asked for again.
    project.build(NODE);
    fs::remove_dir_all(project.outside("hf hôme")).unwrap();
    hub.server.take_requests();
    assert_eq!(project.run(&["estimate", "--json"]).ok().json(), local[2]);
    assert!(hub.server.take_requests().is_empty());
}

#[test]
fn of_a_vision_half_in_gguf_only_the_header_is_inspected() {
    const MODEL: &str = "hf:org/tiny/f32/vl.gguf";
    let hub = Hub::new();
    let files = [("f32/vl.gguf", "qwen3vl"), ("f32/mmproj.gguf", "clip"), ("sight.gguf", "clip")];
    for (name, architecture) in files {
        let gguf =
            Gguf::of(&Model::tiny("qwen3")).with("general.architecture", architecture.into());
        hub.change(|state| drop(state.files.insert(name.into(), gguf.bytes())));
    }
    let keys = "mmproj = 'hf:org/tiny/sight.gguf'\nruntime = 'own'";
    hub.project.write("Build.toml", BUILD.replace("hf:org/tiny", MODEL) + keys);
    for (model, half) in [(MODEL, "mmproj.gguf"), ("m", "sight.gguf")] {
        hub.project.run(&["inspect", model]).ok().says("qwen3_vl");
        assert!(hub.server.take_requests().iter().any(|request| request.path.ends_with(half)));
    }
    assert!(files.iter().all(|(name, _)| !hub.cached(name).exists()));
}

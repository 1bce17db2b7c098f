//! What a release stored opens whole. tests/released/make-fixture says what the archive holds.

use std::fs;
use std::path::Path;
use std::process::Command;

use mlkiln_cache::{CacheKey, Store};
use mlkiln_plan::{BuildFile, Grammar, Lock, LockMode};
use mlkiln_remote::{Choices, Remotes};
use mlkiln_testkit::upstream::succeed;
use mlkiln_testkit::{Project, files_below, repository};
use serde_json::{Value, json};

const TARGETS: [&str; 3] = ["files", "reader", "gray"];

/// The release's project, with an empty cache. The release's cache, bundle and remote lie beside it.
fn unpacked() -> Project {
    let mut project = Project::new("");
    let archive = repository().join("tests/released/855b841.tar.gz");
    succeed(Command::new("tar").arg("-xzf").arg(archive).arg("-C").arg(project.outside("")));
    project.root = project.outside("project");
    project
}

fn manifest(project: &Project, target: &str) -> Value {
    serde_json::from_str(&project.read(format!("out/{target}/mlkiln-manifest.json"))).unwrap()
}

/// Asserts that `store` gives every result that the release's manifests name, with all its bytes.
fn assert_has_all_results(project: &Project, store: &Store) {
    let mut compared = 0;
    for target in TARGETS {
        for node in manifest(project, target)["nodes"].as_object().unwrap().values() {
            let key = CacheKey(node["key"].as_str().unwrap().parse().unwrap());
            let (record, _) = store.record(key).unwrap().unwrap();
            assert_eq!(record.digest().to_string(), node["result"], "{target}");
            for (path, content) in &record.outputs {
                let delivered = project.path(format!("out/{target}/{path}"));
                if delivered.is_file() {
                    assert_eq!(store.read_content(content).unwrap(), fs::read(delivered).unwrap());
                    compared += 1;
                }
            }
        }
    }
    assert_eq!(compared, 6);
}

#[test]
fn the_cache_opens_whole_and_keeps_its_results_through_a_build() {
    let mut project = unpacked();
    project.cache = project.outside("cache");
    let verified = project.run(&["cache", "verify", "--json"]).ok().json();
    assert_eq!(verified["checked"], json!({"results": 4, "blobs": 6, "bytes": 3554}));
    assert_eq!((&verified["damaged"], &verified["incomplete"]), (&json!([]), &json!(0)));

    let other = project.sibling("other", &project.read("Build.toml"));
    ["in", "gray.mlir"].iter().for_each(|file| other.write(file, project.read(file)));
    assert!(!other.build(&["-v"]).stderr.contains("damaged"));
    other.run(&["cache", "gc"]).ok();
    assert_has_all_results(&project, &Store::open(&project.cache).unwrap());
}

#[test]
fn the_bundle_imports_whole() {
    let project = unpacked();
    project.run(&["cache", "import", "../bundle.tar"]).ok().says("4 results");
    assert_has_all_results(&project, &Store::open(&project.cache).unwrap());
}

#[test]
fn the_folder_remote_gives_every_result() {
    let project = unpacked();
    let store = Store::open(&project.cache).unwrap();
    let grammar = Grammar { kinds: &[mlkiln_command::KIND], sections: &[mlkiln_remote::SECTION] };
    let text = "[task.a]\nrun = 'true'";
    let file = BuildFile::from_text(&project.root, "Build.toml", text, grammar).unwrap();
    let address = format!("file://{}", project.outside("remote").display());
    let choices = Choices { cache: Some(address), required: true, ..Choices::default() };
    let remotes = Remotes::connect(&file, &choices, &store).unwrap();
    assert_has_all_results(&project, &store);
    remotes.finish().unwrap();
}

#[test]
fn the_lock_file_gives_its_pins_and_stays_as_it_is() {
    let project = unpacked();
    let written = project.read("Build.lock");
    let lock = Lock::load(&project.root, LockMode::Locked).unwrap();
    let model = lock.get::<Value>("model", "HuggingFaceTB/SmolLM2-135M-Instruct@main");
    let model = model.unwrap().unwrap();
    assert_eq!(model["commit"], "12fd25f77366fa6b3b4b768ec3050bf629380bac");
    assert_eq!(model["files"].as_object().unwrap().len(), 9);
    assert_eq!(lock.names("toolchain"), ["cmake", "tpu_mlir"]);
    project.build(&["--locked"]);
    assert_eq!(project.read("Build.lock"), written);
}

#[test]
fn a_delivered_folder_is_compared_rebuilt_and_cleaned() {
    let names = |folder: &Path| -> Vec<_> {
        files_below(folder).iter().map(|file| file.file_name().unwrap().to_owned()).collect()
    };
    let project = unpacked();
    project.write("saved.json", project.read("out/files/mlkiln-manifest.json"));
    project.run(&["diff", "--exit-code", "saved.json", "out/files"]).ok();

    project.edit("Build.toml", "\"tool\", \"nothing\"]", "\"nothing\"]");
    project.build(&[]);
    assert_eq!(names(&project.path("out/files")), ["mlkiln-manifest.json", "nothing", "copy"]);
    project.run(&["diff", "--exit-code", "saved.json", "files"]).exits(1).says("tool");

    let project = unpacked();
    project.run(&["clean"]).ok();
    assert!(TARGETS.iter().all(|target| !project.path("out").join(target).exists()));
}

//! The layers of docs/architecture.md, and which code is in a digest.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use mlkiln_testkit::repository;
use mlkiln_testkit::upstream::succeed;
use serde_json::Value;

/// The folders of crates, from the top down. The root crate's is the empty one.
const LAYERS: &[&str] =
    &["", "driver", "tasks", "steps", "toolchain", "net", "engine", "cache", "formats", "tools"];

/// The crates that have no logic.toml, and why none of their code can change a node's output.
/// In a crate that has one, the build fails unless each source file is in a digest or is exempt.
const IN_NO_DIGEST: &[(&str, &str)] = &[
    ("mlkiln", "It reads the command line and shows results."),
    ("mlkiln-driver", "It copies finished results to out/."),
    ("mlkiln-command", "A task's output is its job's, and the job is in the key as data."),
    ("mlkiln-observe", "It decides when a result is used, not what it holds."),
    ("mlkiln-plan", "The settings that it reads enter keys by their values."),
    ("mlkiln-graph", "It decides when work runs, not what it makes."),
    ("mlkiln-exec", "It carries out jobs, which are in keys as data."),
    ("mlkiln-cache", "It stores bytes under their digests."),
    ("mlkiln-http", "It moves bytes, which are checked against their digests."),
    ("mlkiln-hub", "It fetches files, which enter keys by their content."),
    ("mlkiln-logic", "It works out the digests."),
    ("mlkiln-testkit", "It is for tests only."),
];

struct Crate {
    folder: PathBuf,
    /// Our crates that it uses outside tests.
    uses: Vec<String>,
}

fn crates() -> BTreeMap<String, Crate> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["metadata", "--no-deps", "--format-version=1"]).current_dir(repository());
    let metadata: Value = serde_json::from_str(&succeed(&mut cargo)).unwrap();
    let name = |entry: &Value| entry["name"].as_str().unwrap().to_owned();
    let read = |package: &Value| {
        let manifest = Path::new(package["manifest_path"].as_str().unwrap());
        let folder = manifest.parent().unwrap().strip_prefix(repository()).unwrap().to_owned();
        let dependencies = package["dependencies"].as_array().unwrap().iter();
        let ours = dependencies.filter(|entry| entry["path"].is_string() && entry["kind"] != "dev");
        (name(package), Crate { folder, uses: ours.map(name).collect() })
    };
    metadata["packages"].as_array().unwrap().iter().map(read).collect()
}

fn layer(of: &Crate) -> &str {
    of.folder.iter().next().unwrap_or_default().to_str().unwrap()
}

#[test]
fn a_crate_uses_no_layer_above_its_own_and_no_kind_uses_another() {
    let crates = crates();
    let depth = |of: &Crate| LAYERS.iter().position(|name| *name == layer(of)).unwrap();
    let mut faults = Vec::new();
    for (name, user) in &crates {
        for used in &user.uses {
            let between_kinds = layer(user) == "tasks" && layer(&crates[used]) == "tasks";
            let knows_work = ["tasks", "steps", "formats"].contains(&layer(&crates[used]));
            let past_the_kinds = layer(user).is_empty() && layer(&crates[used]) != "tasks";
            if depth(&crates[used]) < depth(user)
                || between_kinds
                || (knows_work && (layer(user) == "driver" || past_the_kinds))
            {
                faults.push(format!("{name} uses {used}"));
            }
        }
    }
    assert!(crates.len() > LAYERS.len() && faults.is_empty(), "{faults:#?}");
}

#[test]
fn each_crate_has_digests_or_a_reason_to_have_none() {
    let has_digests = |of: &Crate| {
        ["logic.toml", "build.rs"]
            .iter()
            .all(|file| repository().join(&of.folder).join(file).exists())
    };
    let crates = crates();
    let unexplained = crates.iter().filter(|(name, found)| {
        !has_digests(found) && !IN_NO_DIGEST.iter().any(|(exempt, _)| exempt == name)
    });
    assert_eq!(unexplained.map(|(name, _)| name).collect::<Vec<_>>(), [] as [&str; 0]);
    assert!(IN_NO_DIGEST.iter().all(|(name, _)| crates.contains_key(*name)));
}

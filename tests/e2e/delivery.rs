//! A delivered folder changes as a whole, whatever is killed or runs beside it.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use mlkiln_cache::Digest;
use mlkiln_testkit::checkpoint::{Model, edit_tensor};
use mlkiln_testkit::{Project, Running, files_below, wait_until};
use serde_json::{Value, json};

const MANIFEST: &str = "mlkiln-manifest.json";

/// `t` makes one file for each word of `names`, with `$V` in it.
const NAMED: &str = r#"
[task.t]
run = "mkdir d; for name in $(cat names); do echo $V > d/$name; done"
inputs = ["names"]
outputs = ["d"]
env = { V = "1" }
"#;

/// `gate` starts once `t` is delivered, and runs until the test lets it end.
const GATE: &str = r#"
[task.gate]
run = 'until test -e "$AT/open"; do sleep 0.02; done'
inputs = ["out/t"]
env = { AT = "AT_FOLDER" }
"#;

fn named(names: &str) -> Project {
    let project = Project::new(NAMED);
    project.write("names", names);
    project
}

fn gated(names: &str) -> Project {
    let project = named(names);
    let gate = GATE.replace("AT_FOLDER", project.root.to_str().unwrap());
    project.write("Build.toml", format!("{NAMED}{gate}"));
    project
}

fn numbers(range: std::ops::Range<u32>) -> String {
    range.map(|number| format!("{number} ")).collect()
}

fn names_below(folder: &Path) -> Vec<String> {
    let name = |file: &Path| file.strip_prefix(folder).unwrap().display().to_string();
    files_below(folder).iter().map(|file| name(file)).collect()
}

/// Asserts that `folder` holds exactly the files that its manifest lists, and gives the manifest.
#[track_caller]
fn agreeing_manifest(folder: &Path) -> Value {
    let manifest: Value =
        serde_json::from_slice(&fs::read(folder.join(MANIFEST)).unwrap()).unwrap();
    let identify = |name: String| {
        let bytes = fs::read(folder.join(&name)).unwrap();
        (name, json!({"size": bytes.len(), "blake3": Digest::of(&bytes)}))
    };
    let files = names_below(folder).into_iter().filter(|name| name != MANIFEST);
    let found: Value = files.map(identify).collect();
    assert!(manifest["outputs"] == found, "{} and its manifest differ", folder.display());
    manifest
}

/// Kills `build` the moment that `happened`.
fn kill_when(build: Running, happened: impl Fn() -> bool) {
    let deadline = std::time::Instant::now() + std::time::Duration::from_secs(300);
    while !happened() {
        assert!(std::time::Instant::now() < deadline, "the moment to kill never came");
        std::thread::yield_now();
    }
    drop(build);
}

#[test]
fn a_build_killed_amid_a_delivery_leaves_files_and_manifest_in_agreement() {
    let project = named(&numbers(0..600));
    project.build(&[]);
    project.write("names", numbers(300..900));
    kill_when(project.start_build(&[]), || !project.path("out/t/d/0").exists());
    agreeing_manifest(&project.path("out/t"));

    project.write("names", "last");
    project.build(&[]);
    assert_eq!(
        names_below(&project.path("out")),
        [".gitignore", "t/d/last", "t/mlkiln-manifest.json"]
    );
}

#[test]
fn a_folder_has_its_manifest_from_the_first_moment() {
    let project = named(&numbers(0..600));
    kill_when(project.start_build(&[]), || project.path("out/t").exists());
    agreeing_manifest(&project.path("out/t"));
}

#[test]
fn a_build_with_nothing_to_do_removes_what_a_killed_one_had_staged() {
    let project = named("a");
    project.build(&[]);
    project.write("names", format!("a {}", numbers(0..600)));
    kill_when(project.start_build(&[]), || files_below(&project.path("out")).len() > 3);
    project.write("names", "a");
    project.build(&[]).ran_only(&[]);
    assert_eq!(
        names_below(&project.path("out")),
        [".gitignore", "t/d/a", "t/mlkiln-manifest.json"]
    );
    assert!(!project.path("out/.mlkiln").exists());
}

#[test]
fn a_file_that_a_killed_build_delivered_goes_when_it_is_not_made_again() {
    let project = gated("a");
    project.build(&["t"]);
    project.write("names", "a b");
    kill_when(project.start_build(&["-j", "2"]), || project.path("out/t/d/b").exists());
    project.write("open", "");
    project.write("names", "a");
    project.build(&[]);
    assert_eq!(names_below(&project.path("out/t")), ["d/a", MANIFEST]);
}

#[test]
fn a_slow_build_does_not_put_its_manifest_over_the_files_of_a_later_one() {
    let project = gated("a");
    let slow = project.start_build(&["-j", "2"]);
    wait_until("the slow build has delivered", || project.path("out/t/d/a").exists());
    project.build(&["t", "--set", "t.run=mkdir d; echo 2 > d/a"]);
    project.write("open", "");
    slow.finish().ok();
    let manifest = agreeing_manifest(&project.path("out/t"));
    assert_eq!(manifest["settings"]["run"], "mkdir d; echo 2 > d/a");

    project.build(&[]).ran_only(&[]);
    assert_eq!(project.read("out/t/d/a"), "1\n");
}

#[test]
fn two_checkouts_with_two_caches_deliver_to_one_folder_in_turn() {
    let one = named(&numbers(0..200));
    let mut two = one.sibling("two", &NAMED.replace("\"1\"", "\"2\""));
    two.cache = one.outside("second cache");
    two.write("names", numbers(100..300));
    let shared = one.outside("shared");
    fs::create_dir(&shared).unwrap();
    for project in [&one, &two] {
        symlink(&shared, project.path("out")).unwrap();
        project.build(&[]);
    }
    for _ in 0..5 {
        fs::write(shared.join("t/d/150"), "makes both deliver").unwrap();
        for build in [&one, &two].map(|project| project.start_build(&[])) {
            build.finish().ok();
        }
        let manifest = agreeing_manifest(&shared.join("t"));
        let value = manifest["settings"]["env"]["V"].as_str().unwrap();
        assert_eq!(one.read("out/t/d/150").trim(), value);
    }
}

#[test]
fn the_folder_its_unchanged_outputs_and_the_users_files_stay_the_same_files() {
    let project = named("kept gone");
    project.build(&[]);
    project.write("out/t/notes", "mine");
    project.write("out/t/more/notes", "mine");
    symlink("nowhere", project.path("out/t/link")).unwrap();
    let inodes = || {
        ["", "d/kept", "notes", "more", "more/notes", "link"]
            .map(|path| project.path("out/t").join(path).symlink_metadata().unwrap().ino())
    };
    let before = inodes();
    for names in ["kept new", "kept newer"] {
        project.write("names", names);
        project.build(&[]);
    }
    assert_eq!(inodes(), before);
    assert_eq!(names_below(&project.path("out/t/d")), ["kept", "newer"]);
}

#[test]
fn a_users_file_or_folder_in_an_outputs_way_is_named_and_nothing_changes() {
    let project = named("a");
    project.write("out/t", "mine");
    project.try_build(&[]).exits(1).says("out/t is in an output's way");
    fs::remove_file(project.path("out/t")).unwrap();

    project.build(&[]);
    project.write("out/t/b/notes", "mine");
    project.edit("Build.toml", "mkdir d;", "touch b; mkdir d;");
    project.edit("Build.toml", r#"["d"]"#, r#"["b", "d"]"#);
    project.try_build(&[]).exits(1).says("out/t/b is in an output's way");
    assert_eq!(project.read("out/t/b/notes"), "mine");
    fs::remove_dir_all(project.path("out/t/b")).unwrap();
    assert_eq!(agreeing_manifest(&project.path("out/t"))["complete"], true);
}

#[test]
fn an_output_may_be_named_like_a_partial_file() {
    let project = Project::new(
        "[task.t]\nrun = 'cp in .mlkiln-partial'\ninputs = ['in']\noutputs = ['.mlkiln-partial']",
    );
    for text in ["1", "2"] {
        project.write("in", text);
        project.build(&[]);
        assert_eq!(project.read("out/t/.mlkiln-partial"), text);
    }
}

#[test]
fn a_target_folder_that_is_a_link_stays_one() {
    let project = named("a");
    let elsewhere = project.outside("elsewhere");
    fs::create_dir(&elsewhere).unwrap();
    fs::create_dir(project.path("out")).unwrap();
    symlink(&elsewhere, project.path("out/t")).unwrap();
    project.build(&[]);
    project.write("names", "b");
    project.build(&[]);
    assert!(project.path("out/t").is_symlink());
    assert_eq!(names_below(&elsewhere), ["d/b", MANIFEST]);
}

#[test]
fn a_moved_project_loses_its_stale_pieces_and_keeps_the_current_ones() {
    let mut project =
        Project::new("[llm.m]\nmodel = 'model'\nseq_length = 128\nquantize = 'w4bf16'");
    Model::tiny("llama").write(project.path("model"));
    project.build(&["m/block_0:mlir", "m/block_1:mlir"]);
    fs::rename(&project.root, project.outside("moved")).unwrap();
    project.root = project.outside("moved");
    edit_tensor(project.path("model/model.safetensors"), "model.layers.1.mlp.up_proj.weight");
    project.build(&[]);
    assert!(project.path("out/m/pieces/block_0/mlir/block_0.mlir").exists());
    assert!(!project.path("out/m/pieces/block_1").exists());
}

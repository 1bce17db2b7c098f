//! Installing toolchains: through the real pip, from small wheels in a local folder.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use mlkiln_testkit::checkpoint::Model;
use mlkiln_testkit::{Project, Running};

const MAKE_WHEEL: &str = r#"
import sys, zipfile
path, version, *files = sys.argv[1:]
with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
    info = f"cmake-{version}.dist-info"
    wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: cmake\nVersion: {version}\n")
    wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    for name, text in zip(files[::2], files[1::2]):
        entry = zipfile.ZipInfo(name)
        entry.external_attr = 0o100755 << 16
        wheel.writestr(entry, text)
"#;

const PROGRAM: &str = "cmake/data/bin/cmake";

/// A project with toolchains of its own, whose pip sees only the folder `wheels`.
fn project(build_toml: &str) -> Project {
    let project = Project::new(build_toml);
    let (toolchains, wheels) = (project.outside("my toolchaîns"), project.outside("wheels"));
    fs::create_dir(&wheels).unwrap();
    project
        .with_env("MLKILN_TOOLCHAIN_DIR", toolchains)
        .with_env("PIP_FIND_LINKS", wheels)
        .with_env("PIP_NO_INDEX", "1")
}

fn wheel(project: &Project, version: &str, files: &[&str]) -> String {
    let path = project.outside(&format!("wheels/cmake-{version}-py3-none-any.whl"));
    let made = Command::new("python3")
        .args(["-c", MAKE_WHEEL])
        .arg(&path)
        .arg(version)
        .args(files)
        .status();
    assert!(made.unwrap().success());
    path.display().to_string()
}

fn roots(project: &Project) -> Vec<PathBuf> {
    let listed = project.run(&["toolchain", "list", "--json"]).ok().json();
    listed
        .as_array()
        .unwrap()
        .iter()
        .map(|install| install["path"].as_str().unwrap().into())
        .collect()
}

#[test]
fn concurrent_installs_download_once_and_leave_a_program_that_runs() {
    let project = project("[toolchain]\ncmake = '0.1'");
    wheel(&project, "0.1", &[PROGRAM, "#!/bin/sh\necho one"]);
    let start = |_| Running::start(project.command(&["toolchain", "install", "cmake"]), None);
    let runs: Vec<_> = (0..4).map(start).collect();
    let downloads = runs
        .into_iter()
        .map(|run| run.finish().ok())
        .filter(|run| run.stderr.contains("Downloading"));
    assert_eq!(downloads.count(), 1);
    let [root] = &roots(&project)[..] else { panic!("there is not one install") };
    assert_eq!(Command::new(root.join("bin/cmake")).output().unwrap().stdout, b"one\n");
}

#[test]
fn an_altered_install_is_reported_and_made_again() {
    let project = project("[toolchain]\ncmake = '0.1'");
    project
        .run(&["toolchain", "install", "--from", &wheel(&project, "0.1", &[PROGRAM, "one"])])
        .ok();
    let program = roots(&project)[0].join("bin/cmake");
    let modified = fs::metadata(&program).unwrap().modified().unwrap();
    fs::write(&program, "two").unwrap();
    fs::File::open(&program).unwrap().set_modified(modified).unwrap();
    project.run(&["toolchain", "list"]).ok().says("altered: bin/cmake was changed");
    project.run(&["toolchain", "install", "cmake"]).ok().says("is made again");
    assert_eq!(fs::read(program).unwrap(), b"one");
}

#[test]
fn a_wheel_that_is_not_the_pinned_one_is_not_installed() {
    let project = project("");
    let forged = wheel(&project, "4.5.1", &[PROGRAM, "one"]);
    project.run(&["toolchain", "install", "cmake"]).exits(1).says("not the pinned 05f90497");
    project.run(&["toolchain", "install", "--from", &forged]).exits(1).says("not the published");
    assert_eq!(roots(&project), [] as [PathBuf; 0]);
}

#[test]
fn another_wheel_of_the_same_version_is_another_install() {
    let project = project("");
    for text in ["one", "two"] {
        project
            .run(&["toolchain", "install", "--from", &wheel(&project, "0.1", &[PROGRAM, text])])
            .ok();
    }
    assert_eq!(roots(&project).len(), 2);
}

#[test]
fn a_bad_wheel_is_refused_by_name() {
    let project = project("");
    let install = |wheel: &str| project.run(&["toolchain", "install", "--from", wheel]).exits(1);
    install(&wheel(&project, "0.1", &[PROGRAM, "", "cmake/data/../../../x", ""]))
        .says("outside its own folder");
    install(&wheel(&project, "0.2", &["cmake/data/other", ""])).says("has no cmake/data/bin/cmake");
    let cut = wheel(&project, "0.3", &[PROGRAM, "one"]);
    fs::write(&cut, &fs::read(&cut).unwrap()[..100]).unwrap();
    install(&cut).says("is not a whole wheel");
    install("numpy-1.0-py3-none-any.whl").says("mlkiln installs tpu_mlir");
    assert_eq!(roots(&project), [] as [PathBuf; 0]);
}

#[test]
fn a_failed_download_says_what_to_do() {
    let project = project("");
    project
        .run(&["toolchain", "install", "cmake==0.9"])
        .exits(1)
        .says("No matching distribution")
        .says("--from WHEEL");
    project.run(&["toolchain", "install", "cmaek"]).exits(2).says("`cmake`");
    let bare = project
        .with_env("PATH", "/nonexistent")
        .with_env("HOME", "/nonexistent")
        .with_env("PYENV_ROOT", "/nonexistent");
    bare.run(&["toolchain", "install", "cmake"]).exits(1).says("pip is needed");
    bare.run(&["toolchain", "install", "python"]).exits(1).says("apt install python3-pip");
}

#[test]
fn a_folder_that_is_no_install_is_refused_at_its_line() {
    let project = project("[toolchain]\ntpu_mlir = 'vendor'");
    project.write("vendor/README", "");
    project
        .run(&["toolchain", "install"])
        .exits(2)
        .says("it has no bin/tpuc-opt")
        .says("Build.toml:2");
}

/// A model for a stand-in compiler, which fails after saying which one it is.
fn model_for(toolchain: &str) -> Project {
    let project = project(&format!(
        "[toolchain]\ntpu_mlir = '{toolchain}'\n\
         [llm.m]\nmodel = 'model'\nseq_length = 128\nquantize = 'bf16'\nlink = false\nfrontend = 'native'"
    ));
    Model::tiny("llama").write(project.path("model"));
    project
}

/// The key of a piece's node, after checking which compiler ran.
#[track_caller]
fn key_with(project: &Project, compiler: &str) -> String {
    const PIECE: &str = "m/embedding:bmodel";
    let run = project.try_build(&[PIECE]).exits(1).says(&format!("compiler {compiler}"));
    run.node(PIECE)["key"].as_str().unwrap().to_owned()
}

#[test]
fn an_altered_install_never_runs_and_another_wheel_has_another_key() {
    const WHEEL: &str = "tpu_mlir-1.30.2-py3-none-any.whl";
    let project = model_for(WHEEL);
    let provide = |name: &str| {
        let script = format!("#!/bin/sh\necho compiler {name}; exit 1");
        let files = ["tpu_mlir/bin/tpuc-opt", &script, "tpu_mlir/bin/model_tool", ""];
        fs::rename(wheel(&project, "0.1", &files), project.path(WHEEL)).unwrap();
    };
    provide("one");
    let key = key_with(&project, "one");
    project.write_script(roots(&project)[0].join("bin/tpuc-opt"), "echo compiler two; exit 1");
    assert_eq!(key_with(&project, "one"), key);
    provide("two");
    assert_ne!(key_with(&project, "two"), key);
}

#[test]
fn an_existing_install_is_identified_by_its_files_and_not_by_its_place() {
    let project = model_for("vendor");
    project.write_script("vendor/bin/tpuc-opt", "echo compiler mine; exit 1");
    project.write_script("vendor/bin/model_tool", "");
    project.write("vendor/lib/libbackend.so", "one");
    let key = key_with(&project, "mine");
    fs::rename(project.path("vendor"), project.path("moved")).unwrap();
    project.edit("Build.toml", "vendor", "moved");
    assert_eq!(key_with(&project, "mine"), key);
    project.write("moved/lib/libbackend.so", "two");
    assert_ne!(key_with(&project, "mine"), key);
}

#[test]
fn an_existing_install_runs_as_a_patched_copy_and_is_left_as_it_was() {
    let project = model_for("vendor");
    project.write_script("vendor/bin/tpuc-opt", "echo compiler reads /tmp/debug_cmd; exit 1");
    project.write_script("vendor/bin/model_tool", "");
    let original = project.read("vendor/bin/tpuc-opt");
    project.run(&["plan"]).ok();
    assert_eq!(roots(&project), [] as [PathBuf; 0]);
    key_with(&project, "reads .////debug_cmd");
    assert_eq!(project.read("vendor/bin/tpuc-opt"), original);
}

#[test]
fn cold_builds_in_different_folders_give_the_same_bytes() {
    let build = |jobs: &str| {
        let project = Project::new(
            "[llm.m]\nmodel = 'model'\nseq_length = 128\nquantize = 'w4bf16'\n\
             dynamic = true\ndo_sample = true",
        );
        Model { layers: 1, ..Model::tiny("llama") }.write(project.path("model"));
        project.build(&["-j", jobs]);
        fs::read(project.path("out/m/m.bmodel")).unwrap()
    };
    let first = build("1");
    let second = build("2");
    let differing = first.iter().zip(&second).filter(|(a, b)| a != b).count();
    assert!(first == second, "{differing} bytes differ");
}

#[test]
fn a_version_that_the_bridge_cannot_drive_is_refused_before_its_download() {
    let project = Project::new(
        "[toolchain]\ntpu_mlir = '1.28.1'\n[llm.m]\nmodel = 'model'\nseq_length = 128\nquantize = 'bf16'",
    );
    let toolchains = project.outside("toolchains");
    let project = project.with_env("MLKILN_TOOLCHAIN_DIR", &toolchains);
    project.try_build(&[]).exits(2).says("cannot drive the converters of tpu_mlir 1.28.1");
    assert!(!toolchains.exists());
}

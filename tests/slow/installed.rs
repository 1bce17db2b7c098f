//! mlkiln as people install it, away from the checkout, does the main job.

use std::fs;
use std::path::Path;
use std::process::Command;

use mlkiln_testkit::upstream::{self, succeed};
use mlkiln_testkit::{Project, Run, Running, dev_dir, repository};

/// Cargo, with one build folder for both installs so that other crates are compiled once.
fn cargo(arguments: &[&str]) -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    cargo
        .args(arguments)
        .current_dir(repository())
        .env("CARGO_TARGET_DIR", dev_dir().join("install-target"));
    cargo
}

/// Builds with the program that is installed in `prefix`, and only the system's programs beside it.
fn build(project: &Project, prefix: &Path, arguments: &[&str]) -> Run {
    let mut build = Command::new(prefix.join("bin/mlkiln"));
    for (name, value) in project.command(&[]).get_envs() {
        match value {
            Some(value) => build.env(name, value),
            None => build.env_remove(name),
        };
    }
    build.env("PATH", format!("{}/bin:/usr/bin:/bin", prefix.display()));
    build.arg("build").args(arguments).current_dir(&project.root);
    Running::start(build, None).finish().ok()
}

/// Builds a model that only upstream's converter knows, and `more` targets.
fn builds_a_bridged_model(project: &Project, prefix: &Path, more: &str) -> Run {
    let model = upstream::tiny("phi3_tied");
    let target = format!("[llm.m]\nmodel = {model:?}\nseq_length = 128\nquantize = 'bf16'\n");
    project.write("Build.toml", target + more);
    let run = build(project, prefix, &[]).says("m:survey");
    assert!(project.path("out/m/m.bmodel").exists());
    run
}

fn does_the_main_job(project: &Project, prefix: &Path) {
    for file in ["Build.toml", "Build.lock"] {
        fs::copy(repository().join(file), project.path(file)).unwrap();
    }
    build(project, prefix, &["--locked", "smollm2"]);
    assert!(project.path("out/smollm2/smollm2.bmodel").metadata().unwrap().len() > 100_000_000);
    assert!(project.path("out/smollm2/config/tokenizer.json").exists());
    // The checkout's own binary has the same keys.
    project.build(&["--locked", "smollm2"]).ran_only(&[]);
}

/// This installs the last commit, so the checkout must have no other changes.
#[test]
fn from_a_git_url() {
    let project = Project::new("");
    let url = format!("file://{}", repository().display());
    let head = succeed(Command::new("git").args(["rev-parse", "HEAD"]).current_dir(repository()));
    succeed(
        cargo(&["install", "--debug", "--locked", "--git", &url, "--rev", head.trim(), "--root"])
            .arg(project.outside("prefix")),
    );
    does_the_main_job(&project, &project.outside("prefix"));
    builds_a_bridged_model(&project, &project.outside("prefix"), "");
}

/// The newest glibc whose symbols the program may use: Ubuntu 22.04's.
const NEWEST_GLIBC: u32 = 35;

#[test]
fn from_a_wheel_on_a_machine_with_only_pip() {
    let project = Project::new("");
    let (prefix, no_toolchains) = (project.outside("prefix"), project.outside("toolchains"));
    let project = project.with_env("MLKILN_TOOLCHAIN_DIR", no_toolchains);
    succeed(Command::new("python3").args(["-m", "venv"]).arg(&prefix));
    let pip = || {
        let mut pip = Command::new(prefix.join("bin/pip"));
        pip.env("CARGO_TARGET_DIR", dev_dir().join("install-target"));
        pip
    };
    let wheels = project.outside("wheels");
    succeed(pip().arg("wheel").arg(repository()).arg("--wheel-dir").arg(&wheels));
    succeed(pip().args(["install", "--no-index", "mlkiln", "--find-links"]).arg(&wheels));
    let program = prefix.join("bin/mlkiln");
    let needs = succeed(Command::new("readelf").args(["--version-info", "--wide"]).arg(&program));
    let minor = |rest: &str| rest.split(|c: char| !c.is_ascii_digit()).next()?.parse::<u32>().ok();
    assert!(needs.split("GLIBC_2.").skip(1).filter_map(minor).max().unwrap() <= NEWEST_GLIBC);
    does_the_main_job(&project, &prefix);

    // These need Python 3.10, and there is neither that nor a conda client to start from.
    let example = repository().join("examples/cnn");
    let cnn = format!(
        "[cnn.c]\nmodel = {:?}\nquantize = 'int8'\ndataset = {:?}\nscale = [0.004, 0.004, 0.004]",
        example.join("classifier.onnx"),
        example.join("images")
    );
    builds_a_bridged_model(&project, &prefix, &cnn).says("from conda-forge");
    assert!(project.path("out/c/c.bmodel").exists());
}

#[test]
fn from_the_output_of_cargo_package() {
    let project = Project::new("");
    let (packages, unpacked) =
        (dev_dir().join("install-target/package"), project.outside("crates"));
    let _ = fs::remove_dir_all(&packages);
    fs::create_dir(&unpacked).unwrap();
    succeed(&mut cargo(&[
        "package",
        "--workspace",
        "--exclude",
        "mlkiln-testkit",
        "--no-verify",
        "--allow-dirty",
    ]));

    // The crates name each other by version, as they would in a registry.
    let suffix = format!("-{}", env!("CARGO_PKG_VERSION"));
    let mut install = cargo(&["install", "--debug", "--path"]);
    install
        .arg(unpacked.join(format!("mlkiln{suffix}")))
        .arg("--root")
        .arg(project.outside("prefix"));
    for archive in fs::read_dir(&packages)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.is_file())
    {
        succeed(Command::new("tar").arg("-xmzf").arg(&archive).arg("-C").arg(&unpacked));
        let folder = archive.file_stem().unwrap().to_str().unwrap();
        if let Some(name) = folder.strip_suffix(&suffix).filter(|name| *name != "mlkiln") {
            install
                .arg("--config")
                .arg(format!("patch.crates-io.{name}.path={:?}", unpacked.join(folder)));
        }
    }
    succeed(&mut install);
    does_the_main_job(&project, &project.outside("prefix"));
}

//! The commands that only look at a project install nothing and start no Python.

use std::fs;

use mlkiln_testkit::checkpoint::Model;
use mlkiln_testkit::{Project, repository};

const QUERIES: [&str; 4] = ["plan", "list", "explain", "graph"];

/// A target of each kind that needs an outside tool.
const TARGETS: &str = r#"
[llm.native]
model = "model"
seq_length = 128
quantize = "bf16"

[cnn.classify]
model = "classifier.onnx"
quantize = "int8"
dataset = "images"
test_input = "test.png"

[lower.lowered]
model = "conv.onnx"
input_shapes = { image = [1, 3, 5, 5] }
to = "linalg"

[c.generated]
model = "conv.onnx"
input_shapes = { image = [1, 3, 5, 5] }
"#;

/// Makes `program` a script that notes in the file `started` that it was started, and fails.
fn add_recorder(project: &Project, program: &str) {
    let note = project.outside("started");
    project.write_script(program, &format!("echo \"$0 $*\" >> '{}'; exit 1", note.display()));
}

/// A project with no toolchain installed, in which each Python and pip on PATH is a recorder.
fn project(toolchain: &str) -> Project {
    let project = Project::new(&format!("[toolchain]\n{toolchain}\n{TARGETS}"));
    Model::tiny("llama").write(project.path("model"));
    for file in ["cnn/classifier.onnx", "cnn/test.png", "cnn/images/0.png", "lower/conv.onnx"] {
        let bytes = fs::read(repository().join("examples").join(file)).unwrap();
        project.write(file.split_once('/').unwrap().1, bytes);
    }
    for name in ["python", "python3", "python3.10", "python3.11", "pip", "pip3"] {
        add_recorder(&project, &format!("bin/{name}"));
    }
    let path = format!("{}:{}", project.path("bin").display(), std::env::var("PATH").unwrap());
    let toolchains = project.outside("toolchains");
    fs::create_dir(&toolchains).unwrap();
    project.with_env("PATH", path).with_env("MLKILN_TOOLCHAIN_DIR", toolchains)
}

/// Lays out two environments of the user's own, `tpu` and `onnx`, whose interpreters are recorders.
fn add_environments(project: &Project) {
    for (folder, python, packages) in
        [("tpu", "3.10", ["tpu_mlir", "transformers"]), ("onnx", "3.11", ["onnx", "onnxruntime"])]
    {
        add_recorder(project, &format!("{folder}/bin/python"));
        for package in packages {
            let site = format!("{folder}/lib/python{python}/site-packages");
            project.write(format!("{site}/{package}/__init__.py"), "");
            project.write(format!("{site}/{package}-1.30.2.dist-info/METADATA"), "");
        }
    }
}

/// The programs that were started, and the entries of the folder of toolchains.
fn effects(project: &Project) -> Vec<String> {
    let started = fs::read_to_string(project.outside("started")).unwrap_or_default();
    let installed = fs::read_dir(project.outside("toolchains")).unwrap();
    let installed = installed.map(|entry| entry.unwrap().path().display().to_string());
    started.lines().map(String::from).chain(installed).collect()
}

#[track_caller]
fn assert_queries_have_no_effects(project: &Project) {
    for query in QUERIES {
        let run = project.run(&[query]);
        assert_eq!(effects(project), [""; 0], "`mlkiln {query}` has effects");
        run.ok().says("classify").says("generated");
    }
}

#[test]
fn the_default_tools_are_not_installed() {
    assert_queries_have_no_effects(&project(""));
}

#[test]
fn an_environment_that_build_toml_names_is_not_started() {
    let project = project("python = 'tpu'\nonnx_python = 'onnx/bin/python'");
    add_environments(&project);
    assert_queries_have_no_effects(&project);
}

#[test]
fn an_environment_that_a_variable_names_is_not_started() {
    let project = project("");
    add_environments(&project);
    let (tpu, onnx) = (project.path("tpu"), project.path("onnx"));
    let project = project.with_env("MLKILN_PYTHON", tpu).with_env("MLKILN_ONNX_PYTHON", onnx);
    assert_queries_have_no_effects(&project);
}

#[test]
fn a_version_whose_hash_is_unknown_is_neither_downloaded_nor_pinned() {
    let project = project("cmake = '0.1'\ntorch_mlir = '1'");
    assert_queries_have_no_effects(&project);
    project.run(&["plan"]).ok().says("cmake 0.1 is neither pinned nor installed");
    let lock = fs::read_to_string(project.path("Build.lock")).unwrap_or_default();
    assert!(!lock.contains("cmake"), "{lock}");
    project.run(&["plan", "--locked"]).exits(2).says("--locked forbids");

    // A build does ask pip, which shows that the recorders notice.
    project.try_build(&["lowered"]).exits(1);
    assert!(effects(&project).iter().any(|effect| effect.contains("-m pip")));
}

#[test]
fn a_bridged_model_is_not_surveyed() {
    for toolchain in ["", "python = 'tpu'"] {
        let project = project(toolchain);
        add_environments(&project);
        project.edit("Build.toml", "[llm.native]", "[llm.bridged]\nfrontend = 'upstream'");
        assert_queries_have_no_effects(&project);
    }
}

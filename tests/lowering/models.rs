//! Small models for the tests, and the Python that writes them.

use mlkiln_testkit::upstream::succeed;
use mlkiln_testkit::{Project, onnx, repository};

/// A project with the files of an example.
pub fn example(name: &str) -> Project {
    let project = Project::new("");
    let files = repository().join("examples").join(name).read_dir().expect("the example exists");
    for file in files.flatten().filter(|file| file.path().is_file()) {
        project.write(file.file_name(), std::fs::read(file.path()).expect("it can be read"));
    }
    project
}

/// The example `lower`, with its conv.onnx and noise.mlir, under another Build.toml.
pub fn with_conv(build_toml: &str) -> Project {
    let project = example("lower");
    project.write("Build.toml", build_toml);
    project
}

/// Runs Python in the project, with `onnx` and `np` imported.
pub fn python(project: &Project, code: &str) {
    let code = format!("import numpy as np, onnx, onnx.parser\n{code}");
    succeed(onnx::python().args(["-c", &code]).current_dir(&project.root));
}

/// Writes the model whose graph is `text`, in ONNX's own text format.
pub fn write_onnx(project: &Project, file: &str, opset: u32, text: &str) {
    let text = format!("<ir_version: 8, opset_import: [\"\" : {opset}, \"acme\" : 1]>\n{text}");
    python(project, &format!("onnx.save(onnx.parser.parse_model({text:?}), {file:?})"));
}

/// Asserts that `text` holds `parts` in this order.
#[track_caller]
pub fn assert_in_order(text: &str, parts: &[&str]) {
    parts.iter().fold(text, |rest, part| {
        rest.split_once(part)
            .unwrap_or_else(|| panic!("{part:?} is missing or early in:\n{text}"))
            .1
    });
}

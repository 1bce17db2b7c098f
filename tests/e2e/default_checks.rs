//! Which targets get a check without asking, and where it runs. Planning shows that without tools.

use std::fs;

use mlkiln_testkit::{Project, repository};

/// What `plan --json` prints for a project with the examples' ONNX models.
fn plan(build_toml: &str) -> String {
    let project = Project::new(build_toml);
    for (folder, file) in [("cnn", "classifier.onnx"), ("lower", "conv.onnx")] {
        let bytes = fs::read(repository().join("examples").join(folder).join(file));
        project.write(file, bytes.expect("the example has it"));
    }
    project.run(&["plan", "--json"]).ok().stdout
}

#[test]
fn onnx_models_are_checked_unless_check_is_false() {
    for target in [
        "[cnn.m]\nmodel = 'classifier.onnx'",
        "[c.m]\nmodel = 'conv.onnx'\ninput_shapes = [1, 3, 5, 5]",
    ] {
        assert!(plan(target).contains("m:check"));
        assert!(!plan(&format!("{target}\ncheck = false")).contains("m:check"));
    }
}

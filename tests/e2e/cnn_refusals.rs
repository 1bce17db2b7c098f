//! What is wrong with a `[cnn]` target is named before any tool is installed or run.

use std::fs;

use mlkiln_testkit::{Project, Run, repository};

/// The example's model and images, and no toolchain.
fn project() -> Project {
    let project = Project::new("");
    for file in ["classifier.onnx", "test.png", "images/0.png"] {
        let bytes = fs::read(repository().join("examples/cnn").join(file));
        project.write(file, bytes.expect("the example has it"));
    }
    let toolchains = project.outside("toolchains");
    project.with_env("MLKILN_TOOLCHAIN_DIR", toolchains)
}

/// `plan` checks all that `build` does beforehand, and could install nothing if a check were lost.
fn plan(project: &Project, keys: &str) -> Run {
    project.write("Build.toml", format!("[cnn.c]\nmodel = \"classifier.onnx\"\n{keys}"));
    project.run(&["plan"])
}

#[test]
fn settings_that_cannot_work_are_refused_with_the_reason() {
    let cases = [
        ("chip = 'bm1684'\nquantize = 'f16'", "the chip bm1684 cannot run f16"),
        ("chip = 'cv183x'", "\"bf16\" or \"int8\""),
        (
            "[cnn.c.matrix]\nchip = ['bm1688', 'cv184x']\nquantize = ['f16']",
            "cv184x cannot run f16",
        ),
        ("num_core = 2", "at most 1 on bm1684x"),
        ("chip = 'cv181x'\nquantize = 'bf16'\nbatch_sizes = [1, 2]", "several batch sizes"),
        ("chip = 'cv184x'\nquantize = 'int8'\nasymmetric = true", "only symmetric"),
        ("quantize = 'int8'", "int8 needs calibration"),
        ("quantize = 'int8'\ndataset = 'images'\ncalibration_table = 'test.png'", "both be set"),
        ("correctness = [0.9, 0.8]", "without a `test_input`"),
        ("check = false\ntolerance = [0.9, 0.8]", "without a `test_input`"),
        ("test_input = 'test.png'\ntolerance = 0.9", "two numbers"),
        ("test_input = 'classifier.onnx'", "must be a .jpg"),
        ("mean = [1, 2]", "each of 3 channels"),
        ("scale = '1,x,3'", "list of numbers"),
        ("input_shapes = [[1, 3, 32]]", "`image` [batch, 3, 32, 32]"),
        ("input_shapes = { x = [1] }", "no input `x`"),
        ("model_name = 'a b'", "letters, digits"),
        ("deploy_args = ['--opt', '$HOME']", "cannot hold '$'"),
        ("test_input = 'test.png'\nexcepts = ['a;b']", "cannot hold ';'"),
        ("deploy_args = ['--chip=bm1684']", "set the key `chip`"),
        ("deploy_args = ['--layer_group_config x.json']", "in no cache key"),
        ("deploy_args = ['--fazzy_match']", "passes whatever"),
        ("calibration_args = ['-otable']", "mlkiln sets it"),
    ];
    let project = project();
    plan(&project, "quantize = 'int8'\ndataset = 'images'\ndeploy_args = ['--opt', '1']").ok();
    for (keys, message) in cases {
        plan(&project, keys).exits(2).says(message);
    }
}

#[test]
fn a_calibration_folder_without_usable_samples_is_named() {
    let project = project();
    let calibrate = || plan(&project, "quantize = 'int8'\ndataset = 'cali'").exits(2);
    calibrate().says("`cali` does not exist");
    fs::create_dir(project.path("cali")).expect("a folder");
    calibrate().says("the calibration folder `cali` is empty");
    project.write("cali/notes.txt", "no sample");
    project.write("cali/.hidden.png", "nor this");
    calibrate().says("the calibration folder `cali` is empty");
    project.write("cali/a.png", "");
    calibrate().says("`a.png` in `cali` is an empty file");
    project.write("cali/a.png", "x");
    project.write("cali/deeper/b.npz", "x");
    calibrate().says("mixes images (`a.png`) with .npz files (`deeper/b.npz`)");
    plan(&project, "quantize = 'f16'\ndataset = 'cali'").ok();
}

#[test]
fn a_damaged_or_cut_short_model_is_named() {
    let project = project();
    let whole = fs::read(project.path("classifier.onnx")).expect("the model");
    for (bytes, cause) in [(&whole[..whole.len() / 2], "cut short"), (&[0xff; 64][..], "damaged")] {
        project.write("classifier.onnx", bytes);
        let run = plan(&project, "").says("cannot read the ONNX model `classifier.onnx`");
        assert_ne!(run.says(cause).status, 0);
    }
}

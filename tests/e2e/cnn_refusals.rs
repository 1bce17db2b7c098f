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
        ("mean = [1, 2, 3, 4]", "each of 3 channels"),
        (
            "output_names = ['relu']",
            "no tensor `relu`; did you mean `relu1`? its outputs are `scores`",
        ),
        ("output_names = ['nothing']", "its other tensors `conv1`, `relu1`, `conv2`"),
        ("input_shapes = [[1, 1, 32, 32]]", "`image` [batch, 3, 32, 32] cannot have 1 channel"),
        (
            "pixel_format = 'gray'\ndataset = 'images'",
            "has 3 channels, but images in the `pixel_format` gray",
        ),
        ("channel_format = 'nhwc'\ntest_input = 'test.png'", "its channels come first"),
        (
            "quantize = 'int8'\ndataset = 'images'\nmixed_precision = true",
            "needs a limit in `eval`",
        ),
        ("eval = { min_top1 = 0.9 }", "has no samples to be measured on"),
        ("eval = { dataset = 'images', min_top1 = 98 }", "write 98% as 0.98"),
        ("eval = { dataset = 'images', min_accuracy = 0.9 }", "needs `labels`"),
        (
            "chip = 'cv181x'\nquantize = 'bf16'\nmax_device_memory = '1GB'",
            "of a cvimodel is not known",
        ),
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
    calibrate().says("the dataset `cali` is empty");
    project.write("cali/notes.txt", "no sample");
    project.write("cali/.hidden.png", "nor this");
    calibrate().says("the dataset `cali` is empty");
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

#[test]
fn a_model_of_another_format_is_told_how_to_become_onnx() {
    let project = project();
    for (file, tool) in
        [("m.tflite", "tf2onnx"), ("m.caffemodel", "caffe2onnx"), ("m.PROTOTXT", "caffe2onnx")]
    {
        project.write(file, "weights");
        project.write("Build.toml", format!("[cnn.c]\nmodel = '{file}'"));
        project.run(&["plan"]).exits(2).says("model, not ONNX").says(tool);
    }
}

#[test]
fn a_setting_without_effect_is_named_unless_a_variant_uses_it() {
    let project = project();
    project.write("arrays/0.npy", "x");
    for (keys, message) in [
        ("asymmetric = true", "`asymmetric` has no effect unless `quantize` is int8"),
        ("mixed_precision = true", "`mixed_precision` has no effect unless"),
        ("pad_value = 114", "`pad_value` has no effect without `keep_aspect_ratio`"),
        ("compare_all = true", "`compare_all` has no effect without a `test_input`"),
        ("deploy_args = ['--q_group_size 32']", "`--q_group_size` has no effect"),
        (
            "quantize = 'int8'\ncalibration_table = 'test.png'\ntune_num = 1",
            "`tune_num` has no effect with",
        ),
        ("dataset = 'arrays'\nmean = 127", "`mean` has no effect on .npy and .npz samples"),
    ] {
        plan(&project, keys).ok().says(message);
    }
    let matrix =
        "asymmetric = true\ndataset = 'images'\n[cnn.c.matrix]\nquantize = ['f16', 'int8']";
    let said = plan(&project, matrix).ok().stderr;
    assert!(!said.contains("no effect"), "{said}");
}

#[test]
fn a_list_or_labels_that_name_a_missing_file_are_refused_with_the_line() {
    let project = project();
    let keys = "quantize = 'int8'\ndataset = 'images/list.txt'\n\
                eval = { dataset = 'images', labels = 'labels.txt', min_top1 = 0.9 }";
    project.write("labels.txt", "0.png 3\r\n");
    // Paths start from the list's folder, or from the project's.
    project.write("images/list.txt", "0.png\r\n\r\n./test.png\r\n");
    plan(&project, keys).ok();
    project.write("labels.txt", "0.png 3\ngone.png 1");
    plan(&project, keys).exits(2).says("line 2 of `labels.txt` labels `gone.png`, which is not");
    project.write("images/list.txt", "0.png\n1.png");
    plan(&project, keys).exits(2).says("line 2 of `images/list.txt` names `1.png`, which does not");
    project.write("images/list.txt", "0.png");
    project.write("0.png", "another");
    plan(&project, keys)
        .exits(2)
        .says("is one file beside the list, and another beside Build.toml");
    plan(&project, "quantize = 'int8'\ndataset = 'test.png'").exits(2).says("is a single sample");
}

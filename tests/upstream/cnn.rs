//! `[cnn]` targets through the real scripts and emulators, on the model of examples/cnn.

use std::fs;

use mlkiln_testkit::upstream::{assert_same_model, command, environment, succeed};
use mlkiln_testkit::{Project, Run, repository};
use mlkiln_tpu::Bmodel;

fn example() -> Project {
    let project = Project::new("").with_env("MLKILN_PYTHON", environment());
    let images = (0..4).map(|index| format!("images/{index}.png"));
    for file in
        ["Build.toml", "classifier.onnx", "test.png"].map(String::from).into_iter().chain(images)
    {
        let bytes = fs::read(repository().join("examples/cnn").join(&file));
        project.write(file, bytes.expect("the example has it"));
    }
    project
}

/// The last parts of the ids of the nodes that ran, sorted. A shared node has any target's name.
fn steps(run: &Run) -> Vec<&str> {
    let mut steps: Vec<_> = run.ran().into_iter().filter_map(|id| id.rsplit(':').next()).collect();
    steps.sort_unstable();
    steps
}

fn bmodel(project: &Project, target: &str) -> Bmodel {
    Bmodel::open(&project.path(format!("out/{target}/{target}.bmodel"))).expect("a bmodel")
}

#[test]
fn the_example_shares_one_transform_and_one_calibration_and_an_image_reruns_only_int8() {
    let project = example();
    // One variant's check stands for the others', each of which would take a run of the emulator.
    let checked = "classifier.quantize-int8.chip-bm1688";
    let run = project.build(&[checked]).says("agrees with onnxruntime on `test_input`");
    assert_eq!(steps(&run), ["calibrate", "check", "deploy", "transform"]);
    project.edit("Build.toml", "dataset =", "check = false\ndataset =");
    let run = project.build(&[]);
    assert_eq!(steps(&run), ["deploy", "deploy", "deploy"]);
    // The variant that is cached shows its note again.
    assert_eq!(run.stderr.matches("passed the accuracy comparison, cosine").count(), 4);
    let int8 = ["bm1684x", "bm1688"].map(|chip| format!("classifier.quantize-int8.chip-{chip}"));
    assert_eq!(bmodel(&project, &int8[1]).chip(), "BM1688");
    project.build(&[]).ran_only(&[]);

    // The table holds no time, so the same samples under other names stop at the calibration.
    project.write("images/README.txt", "no sample");
    fs::rename(project.path("images/3.png"), project.path("images/3, again.png")).expect("a file");
    assert_eq!(steps(&project.build(&[])), ["calibrate"]);

    project.write("images/0.png", fs::read(project.path("test.png")).expect("an image"));
    let run = project.build(&[]);
    assert_eq!(steps(&run), ["calibrate", "deploy", "deploy"]);
    assert!(run.ran().iter().all(|id| id.contains("int8")), "{:?}", run.ran());

    let strict = project.try_build(&[&int8[0], "--set", "tolerance=[0.9999999, 0.9999]"]);
    strict.exits(1).says("the accuracy comparison on `test_input` failed").says("min_similarity");
}

#[test]
fn batch_sizes_become_stages_of_one_net_and_share_one_calibration() {
    let project = example();
    project.write("formats.txt", "# op format\nscores_MatMul F16\nscroes F16\n");
    project.write(
        "Build.toml",
        "[cnn.c]\nmodel = 'classifier.onnx'\nscale = 0.01\nquantize = 'int8'\ndataset = 'images'\n\
         batch_sizes = [4, 1]\nquantize_table = 'formats.txt'\nquant_input = true\n\
         deploy_args = ['--quant_output_list', '1']\nquant_output = true",
    );
    let run = project.try_build(&["--keep-going"]).exits(1);
    run.says("names `scroes`, which is no layer").says("as `scores_MatMul`");
    project.edit("formats.txt", "scroes F16\n", "");
    project.build(&[]).says("agrees with onnxruntime on the first sample of `dataset`").ran_only(
        &[
            "c/batch_1:check",
            "c/batch_4:check",
            "c/batch_1:deploy",
            "c/batch_4:deploy",
            "c:combine",
        ],
    );
    let [net] = &bmodel(&project, "c").nets()[..] else { panic!("one net") };
    assert_eq!(net.name, "classifier");
    let ports = net.stages.iter().map(|stage| (&stage.inputs[0], &stage.outputs[0]));
    let ports: Vec<_> = ports.map(|(i, o)| (i.shape[0], o.shape[0], o.data_type)).collect();
    assert_eq!(ports, [(1, 1, "float16"), (4, 4, "float16")]);

    // The toolchain's own tool combines the two into the same model.
    project.build(&["c/batch_1:deploy", "c/batch_4:deploy"]).ran_only(&[]);
    let parts = [1, 4].map(|size| format!("out/c/pieces/batch_{size}/deploy/model.bmodel"));
    let mut tool = command("model_tool");
    succeed(
        tool.current_dir(&project.root).arg("--combine").args(parts).args(["-o", "theirs.bmodel"]),
    );
    assert_same_model(&project.path("out/c/c.bmodel"), &project.path("theirs.bmodel"));

    project.write("images/2.png", "this is no image");
    project.try_build(&[]).exits(1).says("cannot read 2.png");
    let run = project.try_build(&["c/batch_1:transform", "--set", "transform_args=['--bogus']"]);
    run.exits(1).says("check `transform_args`").says("unknown argument --bogus");
}

/// Before opset 11, Resize has asymmetric coordinates. The toolchain gives it half-pixel ones.
#[test]
fn a_bmodel_that_computes_something_else_is_not_delivered() {
    const WRITE: &str = r#"
import onnx, onnx.parser
onnx.save(onnx.parser.parse_model("""<ir_version: 7, opset_import: ["": 10]>
g (float[1,1,4,4] x) => (float[1,1,8,8] y) <float[1,1,1,1] w = {2}, float[4] scales = {1, 1, 2, 2}> {
    t = Conv <kernel_shape = [1, 1]> (x, w)
    y = Resize <mode = "linear"> (t, scales) }"""), 'old.onnx')"#;
    let project = example();
    succeed(command("python").current_dir(&project.root).args(["-c", WRITE]));
    project.write("Build.toml", "[cnn.c]\nmodel = 'old.onnx'");
    let run = project.try_build(&[]).exits(1).says("the output `y` differs from onnxruntime's");
    run.says("its cosine is 0.").says("the limits are 0.99 and 0.99");
    assert!(!project.path("out/c/c.bmodel").exists());
    project.build(&["--set", "check=false"]).ran_only(&[]);
}

#[test]
fn external_data_is_an_input_and_its_absence_is_named() {
    const SPLIT: &str = "import onnx; onnx.save(onnx.load('classifier.onnx'), 'split.onnx', \
                         save_as_external_data=True, location='split.data', size_threshold=0)";
    let project = example();
    succeed(command("python").current_dir(&project.root).args(["-c", SPLIT]));
    project.write("Build.toml", "[cnn.c]\nmodel = 'split.onnx'\nquantize = 'bf16'");
    project.build(&[]).ran_only(&["c:transform", "c:deploy", "c:check"]);

    let mut data = fs::read(project.path("split.data")).expect("the data file");
    data[1] ^= 1;
    project.write("split.data", data);
    project.run(&["explain", "c"]).ok().says("split.data changed");
    fs::remove_file(project.path("split.data")).expect("the data file");
    project.try_build(&[]).exits(1).says("external data file `split.data`, which is missing");
}

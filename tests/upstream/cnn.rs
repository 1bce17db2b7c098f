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

    let mut text = project.read("Build.toml");
    let inputs = int8.clone().map(|name| format!("out/{name}/{name}.bmodel"));
    text += &format!("[combine.both]\ninputs = {inputs:?}");
    project.write("Build.toml", text);
    project.try_build(&["both"]).exits(1).says("is for the chip bm1684x, and").says("for bm1688");
    project.edit("Build.toml", &format!("[combine.both]\ninputs = {inputs:?}"), "");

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
    project.build(&[]).says("agrees with onnxruntime on 4 samples of `dataset`").ran_only(&[
        "c/batch_1:check",
        "c/batch_4:check",
        "c/batch_1:deploy",
        "c/batch_4:deploy",
        "c:combine",
    ]);
    let [net] = &bmodel(&project, "c").nets()[..] else { panic!("one net") };
    assert_eq!(net.name, "classifier");
    let ports = net.stages.iter().map(|stage| (&stage.inputs[0], &stage.outputs[0]));
    let ports: Vec<_> = ports.map(|(i, o)| (i.shape[0], o.shape[0], o.data_type)).collect();
    assert_eq!(ports, [(1, 1, "float16"), (4, 4, "float16")]);

    project.build(&["c/batch_1:deploy", "c/batch_4:deploy"]).ran_only(&[]);
    let parts = [1, 4].map(|size| format!("out/c/pieces/batch_{size}/deploy/model.bmodel"));
    combines_as_the_toolchain_does(&project, parts);

    project.write("images/2.png", "this is no image");
    project.try_build(&[]).exits(1).says("the sample `2.png` cannot be read");
    let run = project.try_build(&["c/batch_1:transform", "--set", "transform_args=['--bogus']"]);
    run.exits(1).says("check `transform_args`").says("unknown argument --bogus");
}

/// `parts` are the stages of the target `c`.
fn combines_as_the_toolchain_does(built: &Project, parts: [String; 2]) {
    let project = built.sibling(
        "combining",
        "[task.theirs]\nrun = 'cat one.bmodel >1.bmodel; model_tool --combine 1.bmodel four.bmodel -o t.bmodel'\n\
         tools = ['model_tool']\ninputs = ['*.bmodel']\noutputs = ['t.bmodel']\n\
         [combine.ours]\ninputs = ['one.bmodel', 'four.bmodel']\n\
         [combine.again]\ninputs = ['out/theirs/t.bmodel']",
    );
    for (part, name) in parts.iter().zip(["one.bmodel", "four.bmodel"]) {
        project.write(name, fs::read(built.path(part)).expect("a stage"));
    }
    project.build(&[]);
    project.build(&[]).ran_only(&[]);
    let theirs = project.path("out/theirs/t.bmodel");
    let ours = project.path("out/ours/ours.bmodel");
    for path in [&built.path("out/c/c.bmodel"), &ours, &project.path("out/again/again.bmodel")] {
        assert_same_model(path, &theirs);
    }
    let figures = &project.run(&["estimate", "ours", "--json"]).ok().json()["targets"]["ours"];
    assert_eq!(figures["bmodel_bytes"], fs::metadata(ours).expect("the bmodel").len());
    assert!(figures["device_bytes"].as_u64() > Some(0), "{figures}");

    let joining = |inputs: &str| {
        project.write("Build.toml", format!("[combine.ours]\ninputs = {inputs}"));
        project.try_build(&[])
    };
    project.write("both.bmodel", fs::read(theirs).expect("the bmodel"));
    let clash = joining("['one.bmodel', 'both.bmodel']").exits(1);
    clash.says("`one.bmodel` and `both.bmodel` both have a net named `classifier`");
    joining("['one.bmodel', 'Build.toml']").exits(1).says("cannot read the bmodel `Build.toml`");
}

/// Each output would come out wrong if its operator were given the meaning of a later opset.
#[test]
fn an_old_model_means_what_onnx_says() {
    const WRITE: &str = r#"
import onnx, onnx.parser
model = onnx.parser.parse_model("""<ir_version: 7, opset_import: ["": 10]>
g (float[1,3,H,W] x) => (float[1,3,H,W] linear, float[1,3,H,W] nearest, float[1,3,H,W] soft)
<float[4] twice = {1, 1, 2, 2}, float[4] odd = {1, 1, 0.6, 1.5}> {
    linear = Resize <mode = "linear"> (t, twice)
    nearest = Resize (t, odd)
    soft = Softmax <axis = 1> (t)
    t = Relu (x) }""")
for value in (*model.graph.input, *model.graph.output):
    for axis in value.type.tensor_type.shape.dim[2:]:
        axis.dim_param = "?"
onnx.save(model, 'old.onnx')"#;
    let project = example();
    succeed(command("python").current_dir(&project.root).args(["-c", WRITE]));
    project.write(
        "Build.toml",
        "[cnn.c]\nmodel = 'old.onnx'\nmodel_name = 'ch_PP-OCRv3_cls'\ninput_shapes = [1, 3, 5, 6]\n\
         tolerance = [0.99999, 0.9999]",
    );
    project.build(&[]).says("agrees with onnxruntime on a seeded input, cosine 1.00000");
    assert_eq!(bmodel(&project, "c").nets()[0].name, "ch_PP-OCRv3_cls");
    // This part of it has no weights.
    project.build(&["--set", "output_names=['soft']"]).says("cosine 1.00000");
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

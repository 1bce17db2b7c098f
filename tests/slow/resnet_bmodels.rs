//! The trained ResNet-18 as bmodels, calibrated and compared on real photographs.

use std::fs;

use mlkiln_testkit::upstream::{environment, package};
use mlkiln_testkit::{Project, Run, onnx};

const BUILD: &str = r#"
[cnn.resnet]
model = "resnet18.onnx"
pixel_format = "rgb"
mean = [123.675, 116.28, 103.53]
scale = [0.0171, 0.0175, 0.0174]
dataset = "images"
tune_num = 0
test_input = "test.png"

[cnn.resnet.matrix]
quantize = ["f16", "int8"]
chip = ["bm1684x", "bm1688"]
"#;

fn steps(run: &Run) -> Vec<&str> {
    let mut steps: Vec<_> = run.ran().into_iter().filter_map(|id| id.rsplit(':').next()).collect();
    steps.sort_unstable();
    steps
}

#[test]
fn resnet_18_in_two_formats_for_two_chips_is_accurate_and_shares_its_work() {
    let project = Project::new(BUILD).with_env("MLKILN_PYTHON", environment());
    fs::copy(onnx::resnet18(), project.path("resnet18.onnx")).expect("the model can be copied");
    let photographs = package().with_file_name("skimage").join("data");
    let photograph = |name: &str| fs::read(photographs.join(name)).expect("scikit-image has it");
    for name in ["astronaut.png", "coffee.png", "motorcycle_left.png", "rocket.jpg"] {
        project.write(format!("images/{name}"), photograph(name));
    }
    project.write("test.png", photograph("chelsea.png"));

    let run = project.build(&[]);
    eprintln!("{}", run.stderr);
    let expected = [&["calibrate"][..], &["check"; 4], &["deploy"; 4], &["transform"]].concat();
    assert_eq!(steps(&run), expected);
    assert_eq!(run.stderr.matches("passed the accuracy comparison").count(), 4);

    project.write("images/coffee.png", photograph("motorcycle_right.png"));
    let run = project.build(&[]);
    eprintln!("{}", run.stderr);
    assert_eq!(steps(&run), ["calibrate", "check", "check", "deploy", "deploy"]);
    assert!(run.ran().iter().all(|id| id.contains("int8")), "{:?}", run.ran());
}

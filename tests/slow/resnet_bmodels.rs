//! The trained ResNet-18 as bmodels, calibrated and compared on real photographs.

use std::fs;

use mlkiln_testkit::upstream::{command, environment, package, succeed};
use mlkiln_testkit::{Project, Run};

const EXPORT: &str = r#"
import torch, torchvision
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
model = torchvision.models.resnet18().eval()
model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
torch.onnx.export(model, (torch.zeros(1, 3, 224, 224),), "resnet18.onnx", dynamo=False, opset_version=17)
"#;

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
    succeed(command("python").current_dir(&project.root).args(["-c", EXPORT]));
    let photographs = package().with_file_name("skimage").join("data");
    let photograph = |name: &str| fs::read(photographs.join(name)).expect("scikit-image has it");
    for name in ["astronaut.png", "coffee.png", "motorcycle_left.png", "rocket.jpg"] {
        project.write(format!("images/{name}"), photograph(name));
    }
    project.write("test.png", photograph("chelsea.png"));

    let run = project.build(&[]);
    eprintln!("{}", run.stderr);
    assert_eq!(steps(&run), ["calibrate", "deploy", "deploy", "deploy", "deploy", "transform"]);
    assert_eq!(run.stderr.matches("passed the accuracy comparison").count(), 4);

    project.write("images/coffee.png", photograph("motorcycle_right.png"));
    let run = project.build(&[]);
    eprintln!("{}", run.stderr);
    assert_eq!(steps(&run), ["calibrate", "deploy", "deploy"]);
    assert!(run.ran().iter().all(|id| id.contains("int8")), "{:?}", run.ran());
}

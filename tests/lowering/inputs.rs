//! The forms that a model comes in, and what of them enters a key.

use mlkiln_testkit::Project;
use mlkiln_testkit::upstream::{self, succeed};

use crate::models::{python, with_conv};

const SAVE_APART: &str = "onnx.save(onnx.load('conv.onnx'), 'apart.onnx', \
    save_as_external_data=True, location='weights.bin', size_threshold=0)";

#[test]
fn external_data_is_an_input() {
    let project = with_conv("[lower.m]\nmodel = 'apart.onnx'\nto = 'torch'");
    python(&project, SAVE_APART);
    project.build(&[]);
    assert!(project.read("out/m/m.mlir").contains("!torch.vtensor<[?,3,5,5],f32>"));

    project.write("weights.bin", 7f32.to_le_bytes().repeat(54));
    project.build(&[]).ran_only(&["m:import", "m:torch", "m:print"]);
    assert!(project.read("out/m/m.mlir").contains("dense<7.0"));

    project.write("weights.bin", [0; 100]);
    project
        .try_build(&[])
        .exits(1)
        .says("`weights.bin`")
        .says("cut short: it has 100 bytes of at least 216");
    std::fs::remove_file(project.path("weights.bin")).expect("it exists");
    project.try_build(&[]).exits(1).says("external data file `weights.bin`, which is missing");
}

#[test]
fn a_model_can_be_another_targets_output() {
    let project = with_conv(
        "[task.copy]\nrun = 'mkdir m && cp apart.onnx weights.bin m'
         inputs = ['apart.onnx', 'weights.bin']\noutputs = ['m']
         [lower.torch]\nmodel = 'out/copy/m/apart.onnx'\nto = 'torch'\ninput_shapes = [[2, 3, 5, 5]]
         [lower.hlo]\nmodel = 'out/torch/torch.mlir'\nto = 'stablehlo'
         [c.from_torch]\nmodel = 'out/torch/torch.mlir'
         [c.from_hlo]\nmodel = 'out/hlo/hlo.mlir'",
    );
    python(&project, SAVE_APART);
    project.build(&[]);
    let source =
        |name: &str| project.read(format!("out/{name}/{name}.c")).to_lowercase().replace(name, "");
    assert_eq!(source("from_torch"), source("from_hlo"));
    project.build(&[]).ran_only(&[]);
}

#[test]
fn the_spelling_of_input_shapes_is_in_no_key() {
    let project =
        with_conv("[lower.m]\nmodel = 'conv.onnx'\nto = 'torch'\ninput_shapes = [[4, 3, 5, 5]]");
    project.build(&[]);
    assert!(project.read("out/m/m.mlir").contains("-> !torch.vtensor<[4,2,3,3],f32>"));
    project.edit("Build.toml", "[[4, 3, 5, 5]]", "{ image = [4, 3, 5, 5] }");
    project.build(&[]).ran_only(&[]);
    project.edit("Build.toml", "[4,", "[2,");
    project.build(&[]).ran_only(&["m:import", "m:torch", "m:print"]);
}

#[test]
fn an_exported_program_lowers_and_gives_torchs_values() {
    let project = Project::new(
        "[lower.net]\nmodel = 'net.pt2'\nto = 'linalg'\ninput_shapes = { x = [3, 3, 9, 9] }
         [c.net_c]\nmodel = 'net.pt2'\ninput_shapes = { x = [3, 3, 9, 9] }\nflags = ['-O0']
         check = { inputs = ['x.npy'], expected = ['y.npy'] }",
    );
    let project = project.with_env("MLKILN_PYTHON", upstream::environment());
    let export = "
import numpy, torch
from torch import nn
class Net(nn.Sequential):
    def forward(self, x):
        return super().forward(x)
torch.manual_seed(0)
net = Net(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.GELU(), nn.MaxPool2d(2), nn.Flatten(),
          nn.Linear(64, 5), nn.LayerNorm(5), nn.Softmax(-1)).eval()
x = torch.randn(3, 3, 9, 9)
program = torch.export.export(net, (x[:2],), dynamic_shapes=({0: torch.export.Dim('batch')},))
torch.export.save(program, 'net.pt2')
numpy.save('x.npy', x.numpy())
numpy.save('y.npy', net(x).detach().numpy())";
    succeed(upstream::command("python").args(["-c", export]).current_dir(&project.root));
    let run = project.build(&[]);
    assert_eq!(run.ran().iter().filter(|id| id.ends_with(":import")).count(), 1);
    assert!(project.read("out/net/net.mlir").contains("linalg.conv_2d_nchw_fchw"));
}

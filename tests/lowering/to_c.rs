//! `[c]` from ONNX, with onnxruntime as the reference.

use mlkiln_testkit::upstream::succeed;
use mlkiln_testkit::{Project, onnx, repository};

use crate::models::{example, python, with_conv, write_onnx};

const CHECKED: &str = "[c.m]\nmodel = 'net.onnx'\nflags = ['-O0']\ncheck = true";

fn check_variants(family: &str, count: &str) {
    let project = Project::new(CHECKED);
    let mut write = onnx::python();
    write.arg(repository().join("tests/lowering/variants.py")).args([family, "1", count]);
    succeed(write.arg(project.path("net.onnx")));
    assert_eq!(project.build(&[]).node("m:check")["status"], "ran");
}

#[test]
fn conv_with_padding_bias_groups_dilation_and_auto_pad_gives_onnxruntimes_values() {
    check_variants("convolutions", "80");
}

#[test]
fn pools_resizes_and_tensor_ops_give_onnxruntimes_values() {
    check_variants("others", "200");
}

#[test]
fn old_opsets_keep_their_meaning() {
    let project = Project::new(CHECKED);
    let softmax = "a = Softmax <axis = 1> (x)\nh = Hardmax <axis = 2> (x)\nb = Add(a, h)";
    for (opset, nodes) in [
        (7, "y = Upsample <mode = \"linear\", scales = [1.0, 1.0, 2.0, 2.0]> (b)"),
        (9, "s = Constant <value = float[4] {1, 1, 2, 2}> ()\ny = Upsample(b, s)"),
        (10, "s = Constant <value = float[4] {1, 1, 0.7, 2.5}> ()\ny = Resize(b, s)"),
    ] {
        let graph = format!("g (float[1,2,3,4] x) => (float[1,2,?,?] y) {{ {softmax}\n{nodes} }}");
        write_onnx(&project, "net.onnx", opset, &graph);
        assert_eq!(project.build(&[]).node("m:check")["status"], "ran");
    }
}

#[test]
fn float_remainders_are_exact() {
    let project = Project::new(CHECKED);
    project.edit("Build.toml", "true", "{ tolerance = 0.0, inputs = ['a.npy', 'b.npy'] }");
    let graph = "g (float[5] a, float[5] b) => (float[5] y) { y = Mod <fmod = 1> (a, b) }";
    write_onnx(&project, "net.onnx", 18, graph);
    python(&project, "np.save('a.npy', np.float32([1e10, -3e38, 3e38, 2, 0.7]))");
    python(&project, "np.save('b.npy', np.float32([3, 0.7, 1e-38, np.inf, -0.1]))");
    assert_eq!(project.build(&[]).node("m:check")["status"], "ran");
}

#[test]
fn gelu_keeps_its_digits_far_below_zero() {
    let project = Project::new("[c.m]\nmodel = 'net.onnx'");
    write_onnx(&project, "net.onnx", 20, "g (float[99] x) => (float[99] y) { y = Gelu(x) }");
    python(&project, "np.save('x.npy', np.linspace(-10, 4, 99, dtype='f4'))");
    project.run(&["run", "m", "--input", "x.npy", "--output", "y.npy"]).ok();
    python(
        &project,
        "import math; exact = [x / 2 * math.erfc(-x / 2**0.5) for x in np.load('x.npy').tolist()]\n\
         np.testing.assert_allclose(np.load('y.npy'), exact, 2e-4, 1e-30)",
    );
}

#[test]
fn the_reference_runs_on_given_or_seeded_inputs_and_can_fail_a_check() {
    let project = with_conv(
        "[c.m]\nmodel = 'conv.onnx'\ninput_shapes = [[2, 3, 5, 5]]\nflags = ['-O0']\ncheck = { seed = 1 }",
    );
    project.build(&[]);
    project.edit("Build.toml", "seed = 1", "seed = 2");
    project.build(&[]).ran_only(&["m:reference", "m:check"]);

    python(&project, "np.save('x.npy', np.linspace(-9, 9, 150, dtype='f4').reshape(2, 3, 5, 5))");
    project.edit("Build.toml", "seed = 2", "inputs = ['x.npy']");
    project.build(&[]).ran_only(&["m:reference", "m:check"]);

    project.edit("Build.toml", "inputs =", "tolerance = 0.0, inputs =");
    project.try_build(&[]).exits(1).says("output 0 differs from onnxruntime's");
}

#[test]
fn minilm_goes_from_the_hub_to_c_and_matches_onnxruntime() {
    let project = example("onnx-to-c");
    assert_eq!(project.build(&[]).node("minilm:check")["status"], "ran");
    project.build(&[]).ran_only(&[]);
}

#[test]
fn resnet_18_goes_to_small_c_that_matches_onnxruntime() {
    let project = Project::new("[c.resnet]\nmodel = 'resnet18.onnx'\ncheck = true");
    std::fs::copy(onnx::resnet18(), project.path("resnet18.onnx")).expect("it can be copied");
    assert_eq!(project.build(&[]).node("resnet:check")["status"], "ran");
    assert!(project.read("out/resnet/resnet.c").len() < 2_000_000);
}

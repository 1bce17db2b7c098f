//! What is said of models that cannot be lowered.

use mlkiln_testkit::Project;

use crate::models::{example, with_conv, write_onnx};

const UNFINISHED: &str = r#"func.func @f(%x: !torch.vtensor<[2],f32>) -> !torch.vtensor<[2],f32> {
  %0 = torch.operator "acme.twist"(%x) : (!torch.vtensor<[2],f32>) -> !torch.vtensor<[2],f32>
  %1 = torch.aten.tanh %0 : !torch.vtensor<[2],f32> -> !torch.vtensor<[2],f32>
  %2 = torch.operator "acme.twist"(%1) : (!torch.vtensor<[2],f32>) -> !torch.vtensor<[2],f32>
  return %2 : !torch.vtensor<[2],f32>
}"#;

#[test]
fn unfinished_ir_fails_each_contract_with_the_ops_that_are_left() {
    for to in ["linalg", "stablehlo", "tosa"] {
        let project = Project::new(&format!("[lower.m]\nmodel = 'net.mlir'\nto = '{to}'"));
        project.write("net.mlir", UNFINISHED);
        let run = project.try_build(&[]).exits(1).says(&format!("the {to} backend contract"));
        let run =
            run.says("2 x torch.operator \"acme.twist\"").says("from net.mlir:2:8, net.mlir:4:8");
        let run = run.says("x torch_c.to_builtin_tensor");
        assert!(run.stderr.lines().count() < 25, "{}", run.stderr);
        assert!(!project.path("out/m").exists());

        project.edit("Build.toml", "to =", "until = 'convert'\nto =");
        project.build(&[]).ran_only(&["m:print"]);
    }
}

#[test]
fn each_contract_check_refuses_torch_c_ops_that_were_not_finalised() {
    for contract in ["linalg-on-tensors", "stablehlo", "tosa"] {
        let passes = format!(
            "{{ import = 'torch-func-backend-type-conversion', \
               torch = 'torch-verify-{contract}-backend-contract' }}"
        );
        let project = Project::new(&format!(
            "[lower.m]\nmodel = 'net.mlir'\nto = 'torch'\npasses = {passes}"
        ));
        project.write("net.mlir", UNFINISHED);
        project
            .try_build(&[])
            .exits(1)
            .says("backend contract")
            .says("1 x torch_c.from_builtin_tensor");
    }
}

#[test]
fn a_seed_is_left_where_no_global_can_hold_it() {
    let project = Project::new("[lower.m]\nmodel = 'net.mlir'\nto = 'tosa'");
    project.write(
        "net.mlir",
        "func.func @f() -> i64 {\n%0 = torch_c.get_next_seed : () -> i64\nreturn %0 : i64\n}",
    );
    project.try_build(&[]).exits(1).says("1 x torch_c.get_next_seed").says("only linalg can hold");
}

#[test]
fn an_onnx_op_that_is_left_is_traced_to_its_node() {
    let project = Project::new("[lower.m]\nmodel = 'net.onnx'\nto = 'stablehlo'");
    let graph = "g (float[1,1,4,4] x, float[1,5] box) => (float[1,1,2,2] y) {
        [pool] y = MaxRoiPool <pooled_shape = [2, 2]> (x, box) }";
    write_onnx(&project, "net.onnx", 18, graph);
    project.try_build(&[]).exits(1).says("MaxRoiPool node pool: MaxRoiPool is not supported");
    let body = "<body = turn (int64 i, bool on, float v) => (bool again, float w) {
        w = Add(v, v)  again = Less(w, x) }>";
    let graph = format!("g (float x, bool go) => (float y) {{ y = Loop(\"\", go, x) {body} }}");
    write_onnx(&project, "net.onnx", 18, &graph);
    project.try_build(&[]).exits(1).says("Loop node #0: its condition depends on the data");
    write_onnx(&project, "net.onnx", 18, "g (float[2] x) => (float[2] y) { y = acme.Twist(x) }");
    project
        .try_build(&[])
        .exits(1)
        .says("Twist node #0: acme.Twist is not one of ONNX's standard operators");
}

#[test]
fn onnx_mlirs_dialect_is_refused_with_a_pointer_to_the_onnx_file() {
    for kind in ["[lower.m]\nto = 'linalg'", "[c.m]"] {
        let project = Project::new(&format!("{kind}\nmodel = 'conv.mlir'"));
        project.write("conv.mlir", "func.func @f(%x: tensor<1xf32>) {\n%0 = \"onnx.Relu\"(%x) : (tensor<1xf32>) -> tensor<1xf32>\n}");
        project.try_build(&[]).exits(2).says("onnx-mlir's `onnx` dialect").says("the .onnx file");
    }
}

#[test]
fn damage_is_named() {
    let project = with_conv("[lower.m]\nmodel = 'conv.onnx'\nto = 'linalg'");
    let whole = std::fs::read(project.path("conv.onnx")).expect("the example's model");
    for (bytes, cause) in [
        (&whole[..whole.len() / 2], "it is cut short"),
        (&whole[3..], "it is damaged"),
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ] {
        project.write("conv.onnx", bytes);
        project.try_build(&[]).exits(1).says("`conv.onnx`").says(cause);
    }
    project.edit("Build.toml", "conv.onnx", "noise.mlir");
    project.edit("noise.mlir", "%low, %high", "%lo, %high");
    project.try_build(&[]).exits(1).says("noise.mlir:5:38: use of undeclared SSA value");
}

#[test]
fn mistakes_in_build_toml_are_named() {
    for (keys, status, message) in [
        ("input_shapes = { imag = [1] }", 2, "no input `imag`; it has `image` [batch, 3, 5, 5]"),
        ("input_shapes = [[1, 4, 5, 5]]", 2, "so it cannot be [1, 4, 5, 5]"),
        ("until = 'convert'", 2, "no stage `convert`"),
        ("passes = ['cse,cse']", 2, "is not one pass"),
        ("passes = ['no-such-pass']", 1, "has no pass `no-such-pass`"),
    ] {
        let project = with_conv(&format!("[lower.m]\nmodel = 'conv.onnx'\nto = 'torch'\n{keys}"));
        project.try_build(&[]).exits(status).says(message);
    }
    let project = with_conv("[c.m]\nmodel = 'conv.onnx'");
    project.try_build(&[]).exits(2).says("dynamic shapes").says("input_shapes");
}

#[test]
fn a_shape_for_an_input_that_is_no_tensor_is_refused() {
    let project =
        Project::new("[lower.m]\nmodel = 'net.onnx'\nto = 'linalg'\ninput_shapes = { x = [2] }");
    let graph = "g (optional(float[2]) x) => (bool y) { y = OptionalHasElement(x) }";
    write_onnx(&project, "net.onnx", 18, graph);
    let run = project.try_build(&[]).says("`x`").says("not a tensor");
    assert!(run.ran().is_empty() && !project.path("out/m").exists());
}

#[test]
fn a_pool_whose_meaning_is_disputed_is_refused() {
    let project = Project::new("[lower.m]\nmodel = 'net.onnx'\nto = 'linalg'");
    let pool = "AveragePool <kernel_shape = [2], dilations = [2], strides = [2], ceil_mode = 1, \
                count_include_pad = 1>";
    let graph = format!("g (float[1,1,6] x) => (float[1,1,3] y) {{ y = {pool} (x) }}");
    write_onnx(&project, "net.onnx", 19, &graph);
    project.try_build(&[]).exits(1).says("disagree on the last window");
}

#[test]
fn random_numbers_do_not_become_constants() {
    let run = example("lower").try_build(&["noise", "--set", "noise.to=tosa"]);
    run.exits(1).says("draws random numbers").says("1 x torch.aten.uniform");
}

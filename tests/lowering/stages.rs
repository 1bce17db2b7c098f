//! Each stage is a node whose IR can be had.

use std::collections::HashMap;
use std::process::Command;

use mlkiln_testkit::upstream::succeed;
use mlkiln_testkit::{Project, onnx};

use crate::models::{assert_in_order, example, with_conv};

const CONV: &str = "model = 'conv.onnx'\ninput_shapes = [1, 3, 5, 5]";

/// Each backend's name, its convolution, and its word in the name of torch-mlir's pipeline.
const BACKENDS: [(&str, &str, &str); 3] = [
    ("linalg", "linalg.conv", "linalg-on-tensors"),
    ("stablehlo", "stablehlo.convolution", "stablehlo"),
    ("tosa", "tosa.conv2d", "tosa"),
];

/// Compares the target `m` with what a backend's whole pipeline makes of its stage `torch`.
fn assert_same_as_torch_mlir_alone(project: &Project, pipeline: &str) {
    let mut whole = Command::new(onnx::torch_mlir().join("torch_mlir/_mlir_libs/torch-mlir-opt"));
    whole.arg(project.path("out/m/m.torch.mlir"));
    let theirs = succeed(whole.arg(format!("--torch-backend-to-{pipeline}-backend-pipeline")));
    assert_eq!(
        with_constants_inlined(&project.read("out/m/m.mlir")),
        with_constants_inlined(&theirs)
    );
}

/// The words of a module. Each run of the canonicaliser turns the order of TOSA's constants round.
fn with_constants_inlined(module: &str) -> Vec<&str> {
    let (constants, rest): (Vec<_>, Vec<_>) =
        module.lines().partition(|line| line.contains("tosa.const"));
    let constants: HashMap<_, _> =
        constants.iter().filter_map(|line| line.trim().split_once(" = ")).collect();
    let words = rest.into_iter().flat_map(|line| line.split([' ', ',']));
    words.map(|word| constants.get(word).copied().unwrap_or(word)).collect()
}

#[test]
fn the_example_lowers_to_three_backends_with_one_import_and_one_torch_stage() {
    let project = example("lower");
    let run = project.build(&[]);
    let count = |step: &str| {
        run.ran().iter().filter(|id| id.starts_with("conv") && id.ends_with(step)).count()
    };
    assert_eq!(
        [":import", ":torch", ":convert", ":finalize", ":verify"].map(count),
        [1, 1, 3, 3, 3]
    );
    project.build(&[]).ran_only(&[]);
}

#[test]
fn conv_becomes_linalgs_convolution_on_a_filled_empty_tensor() {
    let project = with_conv(&format!("[lower.conv]\n{CONV}\nto = 'linalg'"));
    project.build(&[]);
    let expected = [
        "arith.constant 0.0",
        "%0 = tensor.empty() : tensor<1x2x3x3xf32>",
        "%1 = linalg.fill",
        "outs(%0 ",
        "linalg.conv_2d_nchw_fchw",
        "outs(%1 ",
    ];
    assert_in_order(&project.read("out/conv/conv.mlir"), &expected);
}

#[test]
fn torch_c_ops_appear_and_are_finalised_away_as_in_torch_mlirs_own_pipelines() {
    for (to, op, pipeline) in BACKENDS {
        let emit = "emit = ['import', 'torch', 'convert', 'finalize']";
        let project = with_conv(&format!("[lower.m]\n{CONV}\nto = '{to}'\n{emit}"));
        project.build(&[]);
        let stage = |name: &str| project.read(format!("out/m/m.{name}.mlir"));
        assert!(stage("import").contains("torch.operator \"onnx.Conv\""));
        assert!(stage("torch").contains("torch.aten.convolution"));
        assert_in_order(
            &stage("convert"),
            &["torch_c.to_builtin_tensor", op, "torch_c.from_builtin_tensor"],
        );
        assert!(stage("finalize").contains(op) && !stage("finalize").contains("torch"));
        assert_same_as_torch_mlir_alone(&project, pipeline);
    }
}

#[test]
fn the_next_seed_becomes_a_global() {
    let project = with_conv(
        "[lower.noise]\nmodel = 'noise.mlir'\nto = 'linalg'
         [lower.before]\nmodel = 'noise.mlir'\nto = 'torch'\npasses = ['convert-torch-to-linalg']
         [lower.after]\nmodel = 'out/before/before.mlir'\nto = 'torch'
         passes = ['--convert-torch-conversion-to-mlprogram']",
    );
    project.build(&[]);
    assert!(project.read("out/before/before.mlir").contains("torch_c.get_next_seed"));
    for text in ["out/noise/noise.mlir", "out/after/after.mlir"].map(|file| project.read(file)) {
        let update =
            ["ml_program.global private mutable @global_seed", "global_load", "global_store"];
        assert_in_order(&text, &update);
        assert!(!text.contains("get_next_seed"));
    }
}

#[test]
fn the_quantisation_helpers_run_before_the_conversion() {
    let project = Project::new(
        "[lower.q]\nmodel = 'q.mlir'\nto = 'linalg'
         passes = ['torch-unpack-quant-tensor', 'torch-convert-custom-quant-op', 'cse']",
    );
    let types = "!torch.vtensor<[1,1,8],f16>, !torch.vtensor<[8,4],ui8>, \
                 !torch.vtensor<[8,4,1],f16>, !torch.vtensor<[8,4,1],f16>, !torch.int, !torch.int";
    project.write(
        "q.mlir",
        format!(
            "func.func @f(%x: !torch.vtensor<[1,1,8],f16>, %s: !torch.vtensor<[8,4,1],f16>) -> !torch.vtensor<[1,1,8],f16> {{
               %w = torch.vtensor.literal(dense<\"0x{}\"> : tensor<8x4xui8>) : !torch.vtensor<[8,4],ui8>
               %bits = torch.constant.int 4
               %group = torch.constant.int 2
               %y = torch.operator \"quant.matmul_rhs_group_quant\"(%x, %w, %s, %s, %bits, %group)
                   : ({types}) -> !torch.vtensor<[1,1,8],f16>
               return %y : !torch.vtensor<[1,1,8],f16>
             }}",
            "2143".repeat(16)
        ),
    );
    project.build(&[]);
    assert_in_order(&project.read("out/q/q.mlir"), &["xi4>", "linalg.generic", "linalg.generic"]);

    project.edit("Build.toml", ", 'cse'", ", 'strip-debuginfo'");
    project.build(&[]).ran_only(&["q:verify-passes", "q:print"]);
}

#[test]
fn passes_can_be_given_by_stage() {
    let passes = "until = 'convert'
        passes.convert = ['canonicalize{max-iterations=5}', 'torch-finalizing-backend-type-conversion']";
    let project = with_conv(&format!("[lower.m]\n{CONV}\nto = 'tosa'\n{passes}"));
    project.build(&[]).ran_only(&[
        "m:import",
        "m:torch",
        "m:convert",
        "m:convert-passes",
        "m:print",
    ]);
    assert!(!project.read("out/m/m.mlir").contains("torch_c"));
}

#[test]
fn dynamic_shapes_reach_each_backend_as_in_torch_mlirs_own_pipelines() {
    const TYPE: &str = "!torch.vtensor<[?,3],f32>";
    for (to, pipeline) in BACKENDS.map(|(to, _, pipeline)| (to, pipeline)) {
        let project =
            Project::new(&format!("[lower.m]\nmodel = 'net.mlir'\nto = '{to}'\nemit = 'torch'"));
        let product = format!("%z = torch.aten.mul.Tensor %x, %y : {TYPE}, {TYPE} -> {TYPE}");
        project.write(
            "net.mlir",
            format!("func.func @f(%x: {TYPE}, %y: {TYPE}) -> {TYPE} {{\n{product}\nreturn %z : {TYPE}\n}}"),
        );
        project.build(&[]);
        assert_same_as_torch_mlir_alone(&project, pipeline);
    }
}

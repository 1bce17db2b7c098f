//! The check that `[c]` makes of an ONNX model without being asked.

use mlkiln_testkit::Project;

use crate::models::{python, with_conv, write_onnx};

#[test]
fn wrong_c_is_not_delivered_unless_check_is_false() {
    // The fault: the C calls sinf, and gets cosf.
    let project = Project::new("[c.m]\nmodel = 'net.onnx'\nflags = ['-O0', '-include', 'fault.h']");
    project.write("fault.h", "#include <math.h>\n#define sinf cosf\n");
    write_onnx(&project, "net.onnx", 18, "g (float[9] x) => (float[9] y) { y = Sin(x) }");
    let run = project.try_build(&[]).exits(1).says("output 0 differs from onnxruntime's");
    run.says("the tolerance 1e-4").says("an error of").says("`check = false`");
    assert!(!project.path("out/m/m.c").exists());
    project.build(&["--set", "check=false"]);
    assert!(project.path("out/m/m.c").exists());
}

#[test]
fn ties_indices_short_floats_and_partial_operators_refuse_no_right_model() {
    let project = Project::new("[c.m]\nmodel = 'net.onnx'\nflags = ['-O0']");
    // Each row's sum is the same in both orders but for rounding, so each ArgMax is a tie.
    let graph = "g (float[64,300] x, int64[5] ids, float16[8,64] h, float[7] p)
        => (int64[64,1] best, float[5,300] rows, float16[8,64] soft, float[7] root) {
        one = Constant <value_ints = [1]> ()
        ones = Constant <value_ints = [300, 1]> ()
        w = ConstantOfShape <value = float[1] {1}> (ones)
        a = ReduceSum(x, one)
        b = MatMul(x, w)
        both = Concat <axis = 1> (a, b)
        best = ArgMax <axis = 1> (both)
        rows = Gather(x, ids)
        square = Mul(h, h)
        soft = Softmax(square)
        s = Sqrt(p)
        root = Relu(s) }";
    write_onnx(&project, "net.onnx", 18, graph);
    assert_eq!(project.build(&[]).node("m:check")["status"], "ran");
    project.build(&[]).ran_only(&[]);
    project.try_build(&["--set", "check={tolerance=1e-2}"]).exits(1).says("output 0 differs");
}

#[test]
fn a_model_that_onnxruntime_cannot_run_is_held_against_onnxs_evaluator() {
    let project = Project::new("[c.m]\nmodel = 'net.onnx'\nflags = ['-O0']");
    write_onnx(&project, "net.onnx", 18, "g (bfloat16[4] x) => (bfloat16[4] y) { y = Mul(x, x) }");
    assert_eq!(project.build(&[]).node("m:check")["status"], "ran");
}

#[test]
fn corals_c_is_checked_on_the_host_with_external_data() {
    let project =
        with_conv("[c.m]\nmodel = 'apart.onnx'\ninput_shapes = [1, 3, 5, 5]\nprofile = 'coral'");
    python(
        &project,
        "onnx.save(onnx.load('conv.onnx'), 'apart.onnx', save_as_external_data=True, size_threshold=0)",
    );
    let run = project.build(&[]);
    assert!(run.ran().contains(&"m/host:program") && run.ran().contains(&"m:check"));
    assert!(project.path("out/m/m.elf").exists());
}

#[test]
fn the_reference_does_not_saturate_behind_onnxruntimes_own_operators() {
    let project = Project::new("[c.m]\nmodel = 'net.onnx'\nflags = ['-O0']");
    // Two products of about 255 and 127 do not fit the 16 bits of onnxruntime's kernel for AVX2.
    let text = r#"<ir_version: 8, opset_import: ["": 18, "com.microsoft": 1]>
        g (uint8[4,8] x) => (uint8[4,2] y) <float one = {1}, float wide = {1024}, uint8 z = {0},
            int8 w_zero = {0}, uint8[1] most = {200}> {
        high = com.microsoft.QLinearAdd(x, one, z, most, one, z, one, z)
        shape = Constant <value_ints = [8, 2]> ()
        w = ConstantOfShape <value = int8[1] {127}> (shape)
        y = QLinearMatMul(high, one, z, w, one, w_zero, wide, z) }"#;
    python(&project, &format!("onnx.save(onnx.parser.parse_model({text:?}), 'net.onnx')"));
    assert_eq!(project.build(&[]).node("m:check")["status"], "ran");
}

#[test]
fn a_spectrum_whose_length_is_no_power_of_two_passes() {
    let project = Project::new("[c.m]\nmodel = 'net.onnx'\nflags = ['-O0']");
    let graph = "g (float[1,1200,1] x) => (float[1,6,201,2] y) <int64 hop = {160}, int64 n = {400}>
        { y = STFT(x, hop, , n) }";
    write_onnx(&project, "net.onnx", 17, graph);
    assert_eq!(project.build(&[]).node("m:check")["status"], "ran");
}

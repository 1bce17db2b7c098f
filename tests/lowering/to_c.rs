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
fn a_scan_with_a_batch_axis_is_refused() {
    let project = Project::new(CHECKED);
    let graph =
        "g (float[1,2] s, float[1,3,2] x) => (float[1,2] y) { y = Scan <num_scan_inputs = 1,
        body = turn (float[2] a, float[2] b) => (float[2] c) { c = Add(a, b) }> (\"\", s, x) }";
    write_onnx(&project, "net.onnx", 8, graph);
    project.try_build(&[]).exits(1).says("export it with opset 9");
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
fn a_nan_does_not_equal_itself_and_takes_a_trees_way_for_missing_values() {
    let project = Project::new(CHECKED);
    project.edit("Build.toml", "true", "{ inputs = ['x.npy'] }");
    python(&project, "np.save('x.npy', np.float32([[np.nan], [-1], [np.inf]]))");
    let tree = r#"y = ai.onnx.ml.TreeEnsembleRegressor <n_targets = 1, nodes_treeids = [0, 0, 0],
        nodes_nodeids = [0, 1, 2], nodes_featureids = [0, 0, 0], nodes_values = [0.0, 0.0, 0.0],
        nodes_modes = ["BRANCH_LT", "LEAF", "LEAF"], nodes_missing_value_tracks_true = [1, 0, 0],
        nodes_truenodeids = [1, 0, 0], nodes_falsenodeids = [2, 0, 0], target_treeids = [0, 0],
        target_nodeids = [1, 2], target_ids = [0, 0], target_weights = [10.0, 20.0]> (x)"#;
    let equal = "a = Neg(x)  b = Neg(x)  same = Equal(a, b)  y = Cast <to = 1> (same)";
    for nodes in ["same = Equal(x, x)  y = Cast <to = 1> (same)", equal, tree] {
        let graph = format!("g (float[3,1] x) => (float[3,1] y) {{ {nodes} }}");
        write_onnx(&project, "net.onnx", 18, &graph);
        let import = "m.opset_import.add(domain='ai.onnx.ml', version=3)";
        python(&project, &format!("m = onnx.load('net.onnx')\n{import}\nonnx.save(m, 'net.onnx')"));
        assert_eq!(project.build(&[]).node("m:check")["status"], "ran");
    }
}

#[test]
fn integers_of_every_type_are_right_all_over_their_range() {
    let types = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"];
    let target = |name| {
        let inputs = ["a", "b", "few", "few_wide"].map(|input| format!("{name}_{input}.npy"));
        format!("[c.m_{name}]\nmodel = '{name}.onnx'\nflags = ['-O0']\ncheck.inputs = {inputs:?}\n")
    };
    let project = Project::new(&types.map(target).concat());
    let mut write = onnx::python();
    write.arg(repository().join("tests/lowering/integers.py")).args(types);
    let counts = succeed(write.current_dir(&project.root));
    assert!(counts.lines().all(|count| count.parse::<u32>().unwrap() >= 80), "{counts}");
    let run = project.build(&["--keep-going"]);
    for name in types {
        assert_eq!(run.node(&format!("m_{name}:check"))["status"], "ran");
    }
}

#[test]
fn a_pool_gives_the_place_of_a_nan() {
    let project = Project::new("[c.m]\nmodel = 'net.onnx'\nflags = ['-O0']");
    let graph =
        "g (float[1,1,2,2] x) => (int64[1,1,1,1] y) { v, y = MaxPool <kernel_shape = [2, 2]> (x) }";
    write_onnx(&project, "net.onnx", 18, graph);
    python(&project, "np.save('x.npy', np.float32([[[[1, np.nan], [3, 2]]]]))");
    project.run(&["run", "m", "--input", "x.npy", "--output", "y.npy"]).ok();
    python(&project, "assert np.load('y.npy').item() == 1");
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

#[test]
fn ties_nans_gates_scatters_regions_and_signals_are_rewritten_to_onnxruntimes_values() {
    let mut run = onnx::python();
    run.arg(repository().join("tests/lowering/odd_ops.py"));
    let said = succeed(run.env("PYTHONPATH", repository().join("steps/import/src/python")));
    assert_eq!(said.trim(), "145 cases");
}

#[test]
fn question_marks_are_lengths_that_need_not_be_equal() {
    let project = Project::new(&format!("{CHECKED}\ninput_shapes = {{ x = [1, 4, 6] }}"));
    write_onnx(&project, "net.onnx", 18, "g (float[1,H,W] x) => (float[1,4,6] y) { y = Relu(x) }");
    let rename =
        "for axis in m.graph.input[0].type.tensor_type.shape.dim[1:]: axis.dim_param = '?'";
    python(&project, &format!("m = onnx.load('net.onnx')\n{rename}\nonnx.save(m, 'net.onnx')"));
    assert_eq!(project.build(&[]).node("m:check")["status"], "ran");
}

#[test]
fn fixed_inputs_and_output_names_cut_a_model_and_the_header_has_the_names_that_are_left() {
    let project = Project::new(CHECKED);
    let graph = "g (float[2,3] x, int64[2] shape, float[3] gain) => (int64[2,N] places) {
        scaled = Mul(x, gain)  \"a*/\\\"b\" = Reshape(scaled, shape)  [find] places = NonZero(\"a*/\\\"b\") }";
    write_onnx(&project, "net.onnx", 18, graph);
    python(&project, "np.save('gain.npy', [1, 2, 3.5])");
    let run = project.try_build(&[]).exits(1).says("NonZero node find: the size of its result");
    run.says("output_names");

    let cut = "output_names = ['a*/\"b']\nfixed_inputs = { shape = [3, -1], gain = 'gain.npy' }";
    project.write("Build.toml", format!("{CHECKED}\n{cut}"));
    assert_eq!(project.build(&[]).node("m:check")["status"], "ran");
    project.build(&[]).ran_only(&[]);
    let header = project.read("out/m/m.h");
    for part in ["M_INPUT_0_NAME \"x\"", "M_OUTPUT_0_NAME \"a*/\\042b\"", "6 /* tensor<3x2xf32>"] {
        assert!(header.contains(part) && !header.contains("INPUT_1"), "{header}");
    }

    project.edit("Build.toml", "[3, -1]", "[3, 0.5]");
    project.try_build(&[]).exits(1).says("`shape` holds int64");
    project.edit("Build.toml", "gain =", "gaim =");
    project.try_build(&[]).exits(2).says("no input `gaim`").says("gain");
}

#[test]
fn bytes_that_are_only_moved_or_joined_stay_bytes_and_keep_onnxruntimes_values() {
    let project = Project::new(&CHECKED.replace("true", "{ tolerance = 0.0 }"));
    for byte in ["int8", "uint8"] {
        let graph = format!(
            "g ({byte}[1,8,2,3] x, int64[3] ids) => ({byte}[4,3,3] same, {byte}[2,24] joined, float[1,2,4,6] y)
            <float s = {{0.3}}, float t = {{0.17}}, {byte} z = {{9}}, int64[3] shape = {{4, 4, 3}}> {{
            f = DequantizeLinear(x, s, z)  r = Reshape(f, shape)  p = Transpose<perm = [1, 0, 2]>(r)
            picked = Gather<axis = 1>(p, ids)  same = QuantizeLinear(picked, s, z)
            a, b = Split<axis = 1, num_outputs = 2>(f)  c = Flatten(a)  d = Flatten(b)  e = Neg(d)
            both = Concat<axis = 0>(c, e)  joined = QuantizeLinear(both, t, z)
            y = DepthToSpace<blocksize = 2>(f) }}"
        );
        write_onnx(&project, "net.onnx", 18, &graph);
        assert_eq!(project.build(&[]).node("m:check")["status"], "ran");
        let source = project.read("out/m/m.c");
        assert!(source.contains("/ 0.17f") && !source.contains("/ 0.3f"), "{source}");
    }
}

#[test]
fn a_quantised_keyword_spotter_keeps_its_bytes_in_each_format_and_runs_on_coral() {
    let project = Project::new(
        "[c.qdq]\nmodel = 'qdq.onnx'\nweights = 'blob'\nflags = ['-O0']
         [c.qlinear]\nmodel = 'qlinear.onnx'\nweights = 'blob'\nflags = ['-O0']
         [c.coral]\nmodel = 'qdq.onnx'\nprofile = 'coral'\nmemory = 'large'\ncheck = true",
    );
    let mut write = onnx::python();
    write.arg(repository().join("tests/lowering/keyword_spotter.py"));
    succeed(write.env("PYTHONPATH", repository().join("benches/c")).current_dir(&project.root));
    let run = project.build(&[]);
    let bytes = |file: &str| std::fs::metadata(project.path(file)).unwrap().len();
    for name in ["qdq", "qlinear", "coral"] {
        assert_eq!(run.node(&format!("{name}:check"))["status"], "ran");
        assert!(!project.read(format!("out/{name}/{name}.c")).contains("mk_product_f32"));
        assert!(bytes(&format!("out/{name}/{name}_weights.bin")) * 10 < bytes("float.onnx") * 3);
    }
}

//! What `[c]` cannot do is named, with its place, and never skipped.

use mlkiln_testkit::{Project, Run};

use crate::c_models::{layer, with_module};

fn refused(module: &str, keys: &str) -> Run {
    let project = with_module(module, keys);
    let run = project.try_build(&[]).exits(1);
    assert!(!project.path("out/m/m.c").exists());
    run
}

fn function(body: &str) -> String {
    format!("func.func @main(%x: tensor<2xf32>) {{\n{body}\nreturn\n}}")
}

#[test]
fn all_unsupported_ops_types_and_shapes_are_listed_at_once() {
    let module = r#"func.func @main(%x: tensor<?x4xf32>, %y: tensor<4xcomplex<f32>>) {
  %0 = stablehlo.fft %y, type = FFT, length = [4] : tensor<4xcomplex<f32>>
  %1 = "acme.twist"(%x) : (tensor<4xf32>) -> tensor<4xf8E5M2>
  %2 = stablehlo.custom_call @lapack(%x) : (tensor<4xf32>) -> !stablehlo.token
  return
}"#;
    let run = refused(module, "").says("the module has 7 problems");
    [
        "m.mlir:1:21: dynamic shape `tensor<?x4xf32>`",
        "m.mlir:1:42: unsupported element type `complex<f32>` (2 times)",
        "m.mlir:2:8: unsupported op `stablehlo.fft`",
        "m.mlir:3:8: unsupported op `acme.twist`",
        "m.mlir:3:46: unsupported element type `f8E5M2`",
        "m.mlir:4:8: unsupported op `stablehlo.custom_call @lapack`",
        "m.mlir:4:63: unsupported type `!stablehlo.token`",
    ]
    .into_iter()
    .fold(run, Run::says);
}

#[test]
fn a_module_that_breaks_the_rules_is_refused_at_its_line() {
    for (body, message) in [
        ("%0 = stablehlo.abs %y : tensor<2xf32>", "2:6: stablehlo.abs: %y is not defined"),
        ("%0 = stablehlo.abs %x : tensor<3xf32>", "are (tensor<2xf32>), not (tensor<3xf32>)"),
        ("%0 = stablehlo.not %x : tensor<2xf32>", "it is not defined for `f32`"),
        ("%0 = stablehlo.slice %x [1:3] : (tensor<2xf32>) -> tensor<2xf32>", "1:3 is outside"),
        ("%0 = stablehlo.constant dense<[1, 2]> : tensor<3xi8>", "2:31: expected 3 items"),
        ("%0 = stablehlo.constant dense<256> : tensor<ui8>", "expected a value of type `ui8`"),
        (
            "%0 = stablehlo.constant dense_resource<__elided__> : tensor<2xf32>",
            "is not in the file",
        ),
        ("call @main(%x) : (tensor<2xf32>) -> ()", "recursive"),
        (
            "%0 = stablehlo.dot_general %x, %x, contracting_dims = [0, 0] x [] : tensor<f32>",
            "two lists of one length",
        ),
    ] {
        refused(&function(body), "").says(message);
    }
    refused("func.func @main() {\n  return", "").says("m.mlir:2:9: expected an operation");
    refused("", "").says("no public function");
}

#[test]
fn absurd_sizes_and_nesting_are_refused() {
    let doubling: String = (0..40)
        .map(|n| {
            format!(
                "func.func @f{n}() {{ {} return }}\n",
                format!("call @f{}() : () -> ()\n", n + 1).repeat(2)
            )
        })
        .collect();
    for (module, message) in [
        (function("%0 = stablehlo.iota dim = 0 : tensor<99999999999999999999x9xf32>"), "elements"),
        (
            function(&format!("%0 = stablehlo.iota dim = 0 : tensor<{}f32>", "1x".repeat(99_999))),
            "16 dimensions",
        ),
        (
            function(&format!("%0 = stablehlo.abs %x {{a = {}", "[".repeat(99_999))),
            "nested more than",
        ),
        (function(&format!("%0 = stablehlo.constant dense<{}", "[".repeat(99_999))), "is closed"),
        ("module {".repeat(99_999), "nested more than"),
        (doubling + "func.func @f40() { return }", "operations with calls inlined"),
    ] {
        refused(&module, "entry = 'f0'").says(message);
    }
}

#[test]
fn one_of_several_functions_must_be_chosen() {
    let module = "func.func @a() { return }\nfunc.func @b() { return }";
    refused(module, "").says("choose one of @a, @b with `entry`");
    refused(module, "entry = 'c'").says("no function `c`");
    with_module(module, "entry = 'b'").build(&[]).ran_only(&["m:source"]);
}

#[test]
fn a_model_that_cannot_fit_coral_fails_before_any_compiler_is_needed() {
    let keys = "profile = 'coral'\nbuild = 'source'";
    let run = refused(&layer(1.0), keys).says("does not fit the Coral NPU");
    run.says("the constants alone take 25600 bytes, but the code memory has 8192");
    with_module(&layer(1.0), &format!("{keys}\nmemory = 'large'")).build(&[]);

    let identity = |ty: &str| format!("func.func @main(%x: {ty}) -> {ty} {{ return %x : {ty} }}");
    refused(&identity("tensor<5000xf16>"), keys).says("inputs and outputs take 40000");
    refused(&identity("tensor<2xf64>"), keys).says("f64, which the Coral NPU lacks");
}

#[test]
fn settings_that_cannot_work_are_refused_before_anything_runs() {
    for (keys, message) in [
        ("memory = 'large'", "is for the Coral NPU"),
        ("build = 'elf'", "is for the Coral NPU"),
        ("check = { tolerance = -1.0 }", "not negative"),
        ("check = { seed = 1 }", "`seed` is for an ONNX model"),
        ("check = { inputs = ['absent.npy'] }", "absent.npy"),
    ] {
        with_module(&function(""), keys).run(&["build"]).exits(2).says(message);
    }
    let run =
        with_module(&function(""), "build = 'object'\ncompiler = 'absent-cc'").run(&["build"]);
    assert_ne!(run.says("the C compiler `absent-cc` was not found").status, 0);
}

/// Writes a sparse file of a terabyte that begins with `start`. No test could wait for it to be read.
fn write_huge(project: &Project, name: &str, start: &[u8]) {
    project.write(name, start);
    let file = std::fs::File::options().write(true).open(project.path(name));
    file.and_then(|file| file.set_len(1 << 40)).expect("the file system has sparse files");
}

#[test]
fn a_huge_file_of_junk_named_as_a_model_is_refused_unread() {
    let cases: [(&str, &[u8], &str); 6] = [
        ("junk.onnx", b"\x08\x09", "over 2 GB"),
        ("junk.mlir", b"", "is not MLIR"),
        ("junk.mlir", b"module {", "is not MLIR"),
        ("junk.pt2", b"", "no whole zip archive"),
        ("junk.pt2", b"PK\x03\x04", "no whole zip archive"),
        ("junk", b"\x89PNG", "is not MLIR"),
    ];
    for (name, start, why) in cases {
        for target in ["[c.m]", "[lower.m]\nto = 'linalg'"] {
            let project = Project::new(&format!("{target}\nmodel = '{name}'"));
            write_huge(&project, name, start);
            assert_ne!(project.run(&["build"]).says(name).says(why).status, 0);
        }
    }
    let project = Project::new("[c.m]\nmodel = 'table.mlir'");
    project.write("table.mlir", "name,value\n".repeat(200_000));
    project.run(&["build"]).exits(2).says("is not MLIR");
}

#[test]
fn an_array_that_claims_a_huge_shape_is_refused_unread() {
    let project = with_module(&function(""), "check = { inputs = ['huge.npy'] }");
    let header = "{'descr': '<f4', 'fortran_order': False, 'shape': (274877906944,), }\n";
    let start = [b"\x93NUMPY\x01\x00", &[header.len() as u8, 0][..], header.as_bytes()].concat();
    write_huge(&project, "huge.npy", &start);
    project.run(&["build"]).exits(2).says("cannot read huge.npy: its shape is too large");
    let error = mlkiln_c::npy::read_file(&project.path("huge.npy")).unwrap_err();
    assert_eq!(error.to_string(), "its shape is too large");
}

//! C for the Coral NPU, built with the chip's flags and run under qemu-riscv32.

use std::fs;
use std::process::Command;

use mlkiln_c::{Element, Number, Options, Profile, Tensor, Trial, Type, npy};
use mlkiln_testkit::upstream::succeed;
use mlkiln_testkit::{Project, repository};
use serde_json::Value;

use crate::c_product_cases;
use crate::exports::{assert_checks_pass, exported};

fn copy(project: &Project, folder: &str, file: &str) {
    project.write(file, fs::read(repository().join(folder).join(file)).expect("it can be read"));
}

fn gray() -> Project {
    let project = Project::new(
        "[c.gray]\nmodel = 'gray.mlir'\nprofile = 'coral'
        check = { inputs = ['image.npy'], expected = ['gray.npy'], tolerance = 1e-6 }",
    );
    for file in ["gray.mlir", "image.npy", "gray.npy"] {
        copy(&project, "examples/c", file);
    }
    project
}

#[test]
fn colour_to_grey_gives_numpys_values_and_an_elf_file_for_the_chips_memories() {
    let project = gray();
    let nodes = ["gray:source", "gray:object", "gray:elf", "gray:program", "gray:check"];
    project.build(&[]).ran_only(&nodes);
    project.build(&[]).ran_only(&[]);

    let elf = project.path("out/gray/gray.elf");
    let symbols = succeed(Command::new("riscv64-unknown-elf-nm").arg(elf));
    let address = |symbol: &str| {
        let line = symbols.lines().find(|line| line.ends_with(symbol)).expect(symbol);
        u32::from_str_radix(&line[..8], 16).unwrap()
    };
    assert!(address(" T _start") == 0 && address(" T main") < 0x2000);
    for tensor in [" D input_0", " D output_0"] {
        assert!((0x1_0000..0x1_8000).contains(&address(tensor)));
    }
    let report: Value = serde_json::from_str(&project.read("out/gray/gray.memory.json")).unwrap();
    // The inputs, the outputs and `_ret`.
    assert_eq!(report["data"], (48 + 16 + 1) * 4);
    assert!(report["stack"].as_u64().unwrap() <= 128);

    project.edit("gray.mlir", "0.587", "0.588");
    project.try_build(&[]).exits(1).says("output 0 differs from gray.npy");
}

#[test]
fn f16_is_held_as_f32() {
    let project = gray();
    project.edit("gray.mlir", "xf32", "xf16");
    // Only the three weights are rounded to f16.
    project.edit("Build.toml", "1e-6", "3e-4");
    assert_checks_pass(&project, 1);
    assert!(project.read("out/gray/gray.h").contains("extern float input_0[48];"));
    project.run(&["run", "gray", "-i", "image.npy"]).ok().says("output 0: tensor<1x1x4x4xf32>");
}

#[test]
fn a_small_cnn_fits_the_default_chip_and_matches_jax() {
    let keys = "profile = 'coral'\nmatrix.weights = ['inline', 'blob']";
    assert_checks_pass(&exported(&["small_cnn"], keys), 2);
}

#[test]
fn the_families_of_ops_pass_and_code_that_does_not_fit_fails_the_build() {
    // Not `precisions` and `special`, which need f64 and a C library.
    let families = [
        "control",
        "floats",
        "functions",
        "indexing",
        "integers",
        "products",
        "reductions",
        "shapes",
    ];
    let files = families.map(|family| format!("{family}.mlir"));
    let project = Project::new(&format!(
        "[c.m]\nprofile = 'coral'\ncheck = true\nmemory = 'large'\nflags = ['-Wextra']
        matrix.model = {files:?}"
    ));
    files.iter().for_each(|file| copy(&project, "tests/e2e/c_ops", file));
    assert_checks_pass(&project, families.len());

    project
        .write("Build.toml", "[c.m]\nmodel = 'functions.mlir'\nprofile = 'coral'\nflags = ['-O0']");
    let run = project.try_build(&[]).exits(1).says("code and constants take");
    assert_eq!(run.says("the code memory has 8192").with_status("failed"), ["m:elf"]);
    assert!(!project.path("out/m/m.elf").exists());
}

#[test]
fn products_of_bytes_are_exact_on_the_vector_unit() {
    let options = Options { fold: Some(true), ..Options::new("m", Profile::Coral) };
    let folder = tempfile::tempdir().unwrap();
    let trial =
        Trial::compile(c_product_cases::module(1, 8), &options, &["-Wextra"], folder.path());
    trial.unwrap().run(&[]).unwrap();
    let source = fs::read_to_string(folder.path().join("m.c")).unwrap();
    assert!(source.contains("vwmacc.vx") && source.contains("vwmacc.vv"));
}

#[test]
fn an_int8_convolution_takes_under_a_quarter_of_the_scalar_codes_instructions() {
    let project = Project::new("");
    let types = ["tensor<1x6x6x8xi8>", "tensor<3x3x8x16xi8>", "tensor<1x6x6x16xi32>"];
    let [image, kernel, sums] = types;
    let weights: String = (0..3 * 3 * 8 * 16).map(|at| format!("{:02X}", at * 37 % 256)).collect();
    project.write(
        "m.mlir",
        format!(
            "func.func @main(%x: {image}) -> {sums} {{
              %w = stablehlo.constant dense<\"0x{weights}\"> : {kernel}
              %y = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {{pad = [[1, 1], [1, 1]]}}
                  {{batch_group_count = 1 : i64, feature_group_count = 1 : i64}} : ({image}, {kernel}) -> {sums}
              return %y : {sums}
            }}"
        ),
    );
    let mut pixel = |at: usize| Number::Integer(at as i128 * 91);
    project.write(
        "x.npy",
        npy::write(&Tensor::from_fn(Type::new(Element::I8, [1, 6, 6, 8]), &mut pixel)),
    );
    let [vector, scalar] = ["[]", "['-U__riscv_vector']"].map(|flags| {
        // qemu logs a line for each instruction.
        let log = project.outside("trace");
        let runner =
            format!("['qemu-riscv32', '-singlestep', '-d', 'nochain,exec', '-D', {log:?}]");
        let keys = format!("profile = 'coral'\nflags = {flags}\nrunner = {runner}");
        project.write("Build.toml", format!("[c.m]\nmodel = 'm.mlir'\n{keys}"));
        project.run(&["run", "m", "-i", "x.npy", "-o", "y.npy"]).ok();
        let instructions = fs::read_to_string(&log).unwrap().lines().count();
        fs::remove_file(log).unwrap();
        (instructions, fs::read(project.path("y.npy")).unwrap())
    });
    assert!(vector.1 == scalar.1);
    assert!(4 * vector.0 <= scalar.0, "{} instructions against {}", vector.0, scalar.0);
}

#[test]
fn the_start_up_code_keeps_mains_result_and_traps_unless_it_is_zero() {
    let project = gray();
    project.build(&[]);
    let mut list = Command::new("riscv64-unknown-elf-objdump");
    let code = succeed(list.arg("--disassemble=_start").arg(project.path("out/gray/gray.elf")));
    let after_main = code.split_once("<main>").unwrap().1;
    for step in ["<_ret>", "sw\ta0,0(t0)", "beqz\ta0", "ebreak"] {
        assert!(after_main.contains(step), "{step} is not in:\n{code}");
    }
}

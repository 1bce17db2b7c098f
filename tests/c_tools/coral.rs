//! C for the Coral NPU, built with the chip's flags and run under qemu-riscv32.

use std::fs;
use std::process::Command;

use mlkiln_testkit::upstream::succeed;
use mlkiln_testkit::{Project, repository};
use serde_json::Value;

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
fn a_flag_that_a_script_behind_the_chips_compiler_gains_recompiles() {
    let project = gray();
    project.edit("Build.toml", "profile", "compiler = './wrap'\nbuild = 'object'\nprofile");
    project.write_script("wrap", "exec \"${0%/*}/inner\" \"$@\"");
    let object_with = |flag: &str| {
        project.write_script("inner", &format!("riscv64-unknown-elf-gcc \"$@\" {flag}"));
        assert!(project.build(&[]).ran().contains(&"gray:object"));
        project.build(&[]).ran_only(&[]);
        fs::read(project.path("out/gray/gray.o")).unwrap()
    };
    assert_ne!(object_with(""), object_with("-O0"));
}

#[test]
fn c_from_a_cross_compiler_is_checked_on_the_host() {
    let project = gray();
    project.edit("Build.toml", "'coral'", "'portable'\ncompiler = 'riscv64-unknown-elf-gcc'");
    let run = project.build(&[]);
    assert!(run.ran().contains(&"gray/host:program") && run.ran().contains(&"gray:check"));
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

//! Modules, arrays and programs for the tests of `[c]`.

use std::fs;
use std::process::Command;

use mlkiln_c::{Element, Number, Tensor, Type, npy};
use mlkiln_testkit::upstream::succeed;
use mlkiln_testkit::{Project, files_below, repository};

/// Any warning, stray access or undefined behaviour is a failure.
pub const STRICT: [&str; 7] = [
    "-O1",
    "-Wall",
    "-Wextra",
    "-Werror",
    "-pedantic",
    "-fsanitize=address,undefined,float-cast-overflow",
    "-fno-sanitize-recover=all",
];

/// The example `c`, with no toolchain to be had.
pub fn example() -> Project {
    let project = Project::new("");
    let files = repository().join("examples/c").read_dir().expect("the example exists");
    for file in files.flatten().filter(|file| file.path().is_file()) {
        project.write(file.file_name(), fs::read(file.path()).expect("it can be read"));
    }
    let toolchains = project.outside("toolchains");
    project.with_env("MLKILN_TOOLCHAIN_DIR", toolchains)
}

/// The example's files, with `module` as m.mlir and these keys in `[c.m]`.
pub fn with_module(module: &str, keys: &str) -> Project {
    let project = example();
    project.write("m.mlir", module);
    project.write("Build.toml", format!("[c.m]\nmodel = 'm.mlir'\n{keys}"));
    project
}

/// The name and the text of the self-checking module of each family of ops.
pub fn families() -> Vec<(String, String)> {
    let mut files = files_below(&repository().join("tests/e2e/c_ops"));
    files.sort();
    let read = |path: std::path::PathBuf| {
        let name = path.file_stem().expect("a file").display().to_string();
        (name, fs::read_to_string(path).expect("it can be read"))
    };
    files.into_iter().map(read).collect()
}

pub fn array(shape: &[usize], value: impl Fn(usize) -> f64) -> Tensor {
    Tensor::from_fn(Type::new(Element::F32, shape), &mut |index| Number::Float(value(index)))
}

/// The width of [`layer`], whose weights are then too large for the source.
pub const WIDTH: usize = 80;

/// `x * W`, where `W[row, column] = scale * column`.
pub fn layer(scale: f64) -> String {
    let weights = array(&[WIDTH, WIDTH], |index| scale * (index % WIDTH) as f64);
    let hex: String = weights.bytes().iter().map(|byte| format!("{byte:02X}")).collect();
    let (row, matrix) = (format!("tensor<1x{WIDTH}xf32>"), weights.ty());
    format!(
        "func.func @main(%x: {row}) -> {row} {{
          %w = stablehlo.constant dense<\"0x{hex}\"> : {matrix}
          %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : ({row}, {matrix}) -> {row}
          return %y : {row}
        }}"
    )
}

/// Writes [`layer`] as m.mlir, ones as x.npy, and what it makes of them as y.npy.
pub fn write_layer(project: &Project, scale: f64) {
    project.write("m.mlir", layer(scale));
    project.write("x.npy", npy::write(&array(&[1, WIDTH], |_| 1.0)));
    project.write("y.npy", npy::write(&array(&[1, WIDTH], |at| scale * (WIDTH * at) as f64)));
}

/// Runs a shell command in the project, which must succeed, and gives what it printed.
pub fn shell(project: &Project, command: &str) -> String {
    succeed(Command::new("sh").args(["-c", command]).current_dir(&project.root))
}

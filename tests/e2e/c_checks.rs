//! Running generated C: `check`, and `mlkiln run`.

use std::fs;

use mlkiln_c::{Element, compare, npy};
use mlkiln_testkit::Project;

use crate::c_models::{array, with_module};

const TWICE: &str = "func.func @main(%x: tensor<3xf32>) -> (tensor<3xf32>, tensor<3xi32>) {
  %y = stablehlo.add %x, %x : tensor<3xf32>
  %z = stablehlo.convert %x : (tensor<3xf32>) -> tensor<3xi32>
  return %y, %z : tensor<3xf32>, tensor<3xi32>
}";

fn write(project: &Project, file: &str, values: &[f64]) {
    project.write(file, npy::write(&array(&[values.len()], |at| values[at])));
}

fn twice(keys: &str) -> Project {
    let project = with_module(TWICE, keys);
    write(&project, "x.npy", &[0.5, -1.0, 500.0]);
    write(&project, "y.npy", &[1.0, -2.0, 1000.0]);
    write(&project, "z.npy", &[0.0, -1.0, 500.0]);
    project
}

#[test]
fn a_value_outside_the_tolerance_fails_and_nothing_is_delivered() {
    let project = twice("check = { inputs = ['x.npy'], expected = ['y.npy', 'z.npy'] }");
    for wrong in [1000.11, f64::NAN, f64::INFINITY] {
        write(&project, "y.npy", &[1.0, -2.0, wrong]);
        let run = project.try_build(&[]).exits(1).says("output 0 differs from y.npy");
        run.says("1 of 3 values").says("at [2], is 1000.0");
        assert!(!project.path("out/m/m.c").exists());
    }
    write(&project, "y.npy", &[1.0, -2.0, 1000.09]);
    project.build(&[]).ran_only(&["m:check"]);
    write(&project, "z.npy", &[1.0, -1.0, 500.0]);
    project.try_build(&[]).exits(1).says("output 1 differs from z.npy");
}

#[test]
fn arrays_that_do_not_fit_the_model_are_named() {
    let project = twice("");
    write(&project, "short.npy", &[1.0]);
    project.write("cut.npy", &fs::read(project.path("x.npy")).unwrap()[..130]);
    for (check, message) in [
        ("true", "there is nothing to check"),
        ("{ inputs = ['x.npy'] }", "there is nothing to check"),
        ("{ inputs = ['x.npy'], expected = ['y.npy'] }", "2 outputs, but `expected` names 1"),
        ("{ expected = ['y.npy', 'z.npy'] }", "takes 1 inputs (tensor<3xf32>), but 0"),
        (
            "{ inputs = ['short.npy'], expected = ['y.npy', 'z.npy'] }",
            "short.npy holds tensor<1xf32>",
        ),
        ("{ inputs = ['x.npy'], expected = ['short.npy', 'z.npy'] }", "tensor<1xf32> is expected"),
        ("{ inputs = ['cut.npy'], expected = ['y.npy', 'z.npy'] }", "cannot read cut.npy"),
        ("{ inputs = ['m.mlir'], expected = ['y.npy', 'z.npy'] }", "not a .npy file"),
    ] {
        project.write("Build.toml", format!("[c.m]\nmodel = 'm.mlir'\ncheck = {check}"));
        project.try_build(&[]).exits(1).says(message);
    }
}

#[test]
fn each_of_a_modules_own_checks_passes_at_its_limit_and_fails_beyond() {
    let project = with_module("", "check = true\nflags = ['-O0']");
    for (check, passes, fails) in [
        ("expect_eq", "1.0", "0x3F800001"),
        ("expect_close", "0x3F800003", "0x3F800004"),
        ("expect_close", "1.0", "0x7FC00000"),
        ("expect_almost_eq", "1.0009", "1.0011"),
    ] {
        let module = format!(
            "func.func @main() {{
              %got = stablehlo.constant dense<[2.0, 1.0]> : tensor<2xf32>
              %near = stablehlo.constant dense<[2.0, {passes}]> : tensor<2xf32>
              %far = stablehlo.constant dense<[2.0, {fails}]> : tensor<2xf32>
              stablehlo.custom_call @check.{check}(%got, %near) : (tensor<2xf32>, tensor<2xf32>) -> ()
              stablehlo.custom_call @check.{check}(%got, %far) : (tensor<2xf32>, tensor<2xf32>) -> ()
              return
            }}"
        );
        project.write("m.mlir", module);
        project.try_build(&[]).exits(1).says(&format!("check.{check} on line 6 failed"));
    }
}

#[test]
fn run_writes_or_prints_each_output_and_times_repeats() {
    let project = twice("");
    let run =
        project.run(&["run", "m", "--input", "x.npy", "--output", "got.npy", "--repeat", "3"]);
    run.ok().says("output 1: tensor<3xi32> [0, -1, 500]").says("3 runs: median ");
    let read = |file| npy::read(&fs::read(project.path(file)).unwrap()).unwrap();
    assert_eq!(read("got.npy").ty().element, Element::F32);
    assert_eq!(compare(&read("got.npy"), &read("y.npy"), 0.0).unwrap(), 0.0);

    // It shares its nodes with a check.
    let check = "check = { inputs = ['x.npy'], expected = ['y.npy', 'z.npy'] }";
    project.write("Build.toml", format!("[c.m]\nmodel = 'm.mlir'\n{check}"));
    project.build(&[]).ran_only(&["m:check"]);
}

#[test]
fn run_refuses_a_wrong_command_line() {
    let project = twice("[task.t]\nrun = ':'");
    for (arguments, message) in [
        ("t", "[c.NAME] or [cnn.NAME] targets can be run"),
        ("m", "give one --input for each"),
        ("m -i absent.npy", "cannot read absent.npy"),
        ("m -i x.npy -o a -o b -o c", "2 outputs, but 3 are named"),
    ] {
        let arguments = Vec::from_iter(["run"].into_iter().chain(arguments.split(' ')));
        project.run(&arguments).exits(2).says(message);
    }
}

#[test]
fn run_takes_the_shapes_that_eval_does_and_tells_of_a_nan() {
    let project = with_module(&TWICE.replace("<3x", "<4x1x3x"), "flags = ['-O0']");
    let run = |shape: &[usize], first: f64| {
        project.write("x.npy", npy::write(&array(shape, |at| first + at as f64)));
        project.run(&["run", "m", "-i", "x.npy"])
    };
    for shape in [&[4, 3][..], &[1, 4, 3, 1]] {
        assert!(!run(shape, 0.0).ok().says("[0, 1, 2, 3, 4, 5, 6, 7,").stderr.contains("NaN"));
    }
    run(&[3], 0.0).ok().says("[0, 1, 2, 0, 1, 2, 0, 1,");
    run(&[2, 1, 3], 0.0).ok().says("[0, 1, 2, 3, 4, 5, 0, 1,");
    for shape in [&[12][..], &[3, 4], &[3, 1, 3], &[8, 1, 3], &[0, 1, 3]] {
        run(shape, 0.0).exits(2).says("but input 0 is tensor<4x1x3xf32>");
    }
    run(&[3], f64::NAN).ok().says("x.npy holds 3 NaNs");
}

//! What generated C promises to the programs that include it.

use std::fmt::Write;

use mlkiln_c::{compare, npy};

use crate::c_models::{STRICT, array, example, families, layer, shell, with_module};

#[test]
fn two_models_link_into_one_program_and_c_plus_plus_can_call_them() {
    let project = example();
    project.write("one.mlir", layer(1.0));
    project.write("two.mlir", layer(2.0));
    project.write("Build.toml", "[c.one]\nmodel = 'one.mlir'\n[c.two]\nmodel = 'two.mlir'");
    project.build(&[]);
    project.write(
        "main.cc",
        r#"#include <stdio.h>
        #include "out/one/one.h"
        #include "out/two/two.h"
        static_assert(sizeof(one_arena) == ONE_ARENA_BYTES, "the header has the arena's size");
        int main() {
          static one_arena first;
          static two_arena second;
          float x[ONE_INPUT_0_COUNT] = {1}, y[ONE_OUTPUT_0_COUNT], z[TWO_OUTPUT_0_COUNT];
          if (one_run(&first, x, y) || two_run(&second, x, z)) return 1;
          printf("%g %g", y[79], z[79]);
        }"#,
    );
    let build = "cc -std=c99 -Wall -Wextra -Werror -Wa,-Iout/one,-Iout/two -c out/*/*.c out/*/*.S";
    assert_eq!(shell(&project, &format!("{build} && c++ main.cc *.o && ./a.out")), "79 158");
}

#[test]
fn it_calls_no_allocator_keeps_no_state_and_has_small_frames() {
    let project = example();
    let mut build_toml = String::new();
    for (name, module) in families() {
        project.write(format!("{name}.mlir"), module);
        // Unoptimised, the widest tile keeps its 1.5 KiB of sums on the stack.
        let flags = "['-O0', '-Wvla', '-Walloca', '-Wstack-usage=2048', '-Werror']";
        let keys = format!("model = '{name}.mlir'\nbuild = 'object'\nflags = {flags}");
        writeln!(build_toml, "[c.{name}]\n{keys}").unwrap();
    }
    project.write("Build.toml", build_toml);
    project.build(&[]);
    let symbols = shell(&project, "nm out/*/*.o");
    assert!(symbols.contains(" T products_run") && symbols.contains(" U sinf"), "{symbols}");
    for unwanted in ["alloc", "free", "memalign", "mmap", " b ", " B ", " D "] {
        assert!(!symbols.contains(unwanted), "{unwanted:?} is in:\n{symbols}");
    }
}

#[test]
fn chains_are_fused_constants_are_folded_and_buffers_are_reused() {
    let ty = "tensor<16x16xf32>";
    let mut module = format!(
        "func.func @main(%x0: {ty}) -> {ty} {{
        %nine = stablehlo.constant dense<9.0> : {ty}
        %three = stablehlo.sqrt %nine : {ty}\n"
    );
    for (last, next) in (0..10).zip(1..) {
        let product = format!("stablehlo.dot %x{last}, %x0 : ({ty}, {ty}) -> {ty}");
        writeln!(module, "%p{next} = {product}\n%t{next} = stablehlo.tanh %p{next} : {ty}")
            .unwrap();
        writeln!(module, "%x{next} = stablehlo.multiply %t{next}, %three : {ty}").unwrap();
    }
    let project = with_module(&format!("{module}return %x10 : {ty} }}"), "profile = 'portable'");
    project.build(&[]);
    let source = project.read("out/m/m.c");
    assert!(source.contains("/* multiply, tanh */") && source.contains("* 3.0f"), "{source}");
    assert!(!source.contains("sqrt"), "{source}");
    assert!(project.read("out/m/m.h").contains("#define M_ARENA_BYTES 2048\n"));
}

#[test]
fn every_vector_width_multiplies_matrices_that_fill_no_tile() {
    // More depth than one block, and rows and columns left over.
    let (rows, depth, columns) = (7, 801, 67);
    let left = array(&[rows, depth], |at| (at % 7) as f64 - 3.0);
    let right = array(&[depth, columns], |at| (at % 11) as f64 - 5.0);
    let expected = array(&[rows, columns], |at| {
        let (row, column) = (at / columns, at % columns);
        let term =
            |d| left.get(row * depth + d).to_f64() * right.get(d * columns + column).to_f64();
        (0..depth).map(term).sum()
    });
    let [a, b, c] = [&left, &right, &expected].map(|tensor| tensor.ty());
    let module = format!(
        "func.func @main(%a: {a}, %b: {b}) -> {c} {{
          %c = stablehlo.dot %a, %b : ({a}, {b}) -> {c}
          return %c : {c}
        }}"
    );
    for bits in [128, 256, 512] {
        let limit = format!("-DMLKILN_MAX_VECTOR_BITS={bits}");
        let project =
            with_module(&module, &format!("flags = {:?}", [&STRICT[..], &[&limit]].concat()));
        project.write("a.npy", npy::write(&left));
        project.write("b.npy", npy::write(&right));
        project.run(&["run", "m", "-i", "a.npy", "-i", "b.npy", "-o", "c.npy"]).ok();
        let got = npy::read(&std::fs::read(project.path("c.npy")).unwrap()).unwrap();
        compare(&got, &expected, 0.0).unwrap();
    }
}

#[test]
fn names_in_a_module_never_reach_the_c() {
    let module = r#"module @"*/ INJECTED" {
      func.func @"\22); INJECTED(); /*"(%INJECTED: tensor<2xf32> {jax.arg_info = "*/ INJECTED"}) -> tensor<2xf32> {
        %int = stablehlo.abs %INJECTED : tensor<2xf32> loc("*/\0A#include <INJECTED>")
        return %int : tensor<2xf32>
      }
    }"#;
    let project = with_module(module, "build = 'object'");
    project.build(&[]);
    assert!(!(project.read("out/m/m.c") + &project.read("out/m/m.h")).contains("INJECTED"));
}

#[test]
fn any_name_of_a_target_gives_c_that_compiles_or_is_refused() {
    let project = example();
    let build = |name: &str| {
        let check = "check = { inputs = ['image.npy'], expected = ['gray.npy'] }";
        let keys = format!("model = 'gray.mlir'\nweights = 'blob'\nbuild = 'library'\n{check}");
        project.write("Build.toml", format!("[c.{name:?}]\n{keys}"));
        project.try_build(&[])
    };
    for name in ["9 lives; $(x) `y` #é", "mk_exp", "@list", "stdio", "model", "$SYMBOL", "double"]
    {
        assert_eq!(build(name).ok().node(&format!("{name}:check"))["status"], "ran");
    }
    build("a\"b").exits(1).says("cannot be the name of a C file");
}

//! What a program that embeds a model needs: its own names, a shared library, and other machines.

use mlkiln_testkit::Project;

use crate::c_models::{example, shell, write_layer};

const CHECK: &str = "check = { inputs = ['x.npy'], expected = ['y.npy'] }";

fn with_layer(build_toml: &str) -> Project {
    let project = example();
    write_layer(&project, 1.0);
    project.write("Build.toml", build_toml);
    project
}

#[test]
fn a_shared_library_has_the_model_and_its_weights_under_the_chosen_prefix() {
    let keys = "model = 'm.mlir'\nbuild = 'shared'\nsymbol_prefix = 'acme'";
    let project = with_layer(&format!("[c.m]\n{keys}\n{CHECK}"));
    project.build(&[]);
    project.write(
        "main.c",
        r#"#include <stdio.h>
        #include "out/m/m.h"
        int main(void) {
          static acme_arena arena;
          float x[ACME_INPUT_0_COUNT] = {1}, y[ACME_OUTPUT_0_COUNT];
          return acme_run(&arena, x, y) || !printf("%g", y[79]);
        }"#,
    );
    assert_eq!(shell(&project, "cc main.c out/m/libm.so && LD_LIBRARY_PATH=out/m ./a.out"), "79");
    assert!(project.path("out/m/m_weights.bin").exists());
}

#[test]
fn targets_whose_symbols_collide_are_refused_until_one_has_a_prefix() {
    let project = with_layer("[c.a-b]\nmodel = 'm.mlir'\n[c.a_b]\nmodel = 'm.mlir'");
    project.try_build(&["a-b"]).exits(2).says("`a-b` and `a_b` collide").says("symbol_prefix");
    project.try_build(&["--set", "a_b.symbol_prefix=A_B"]).exits(2).says("collide");
    project.try_build(&["--set", "a_b.symbol_prefix=x;y"]).exits(2).says("cannot start the names");
    project.build(&["--set", "a_b.symbol_prefix=other_"]);
    assert!(project.read("out/a_b/a_b.h").contains("int other_run("));
}

#[test]
fn the_check_and_run_go_through_the_runner_and_its_script_is_in_the_key() {
    let keys = "model = 'm.mlir'\nflags = ['-O0']\nrunner = 'sh through.sh'";
    let project = with_layer(&format!("[c.m]\n{keys}\n{CHECK}"));
    project.write("through.sh", "exec \"$@\"");
    project.build(&[]);
    project.write("through.sh", "echo no such board >&2; exit 3");
    project.try_build(&[]).exits(1).says("no such board").ran_only(&[]);
    project.run(&["run", "m", "-i", "x.npy"]).exits(1).says("no such board");
    project
        .try_build(&["--set", "runner=qemu-nothing"])
        .exits(2)
        .says("`qemu-nothing` was not found");
}

#[test]
fn two_checkouts_share_an_object_whose_flags_lead_into_the_project() {
    let keys = "model = 'm.mlir'\nbuild = 'object'\nflags = ['-O0', '-Iinclude', '-include', 'include/own.h']";
    let [first, second] = [0, 1].map(|_| with_layer(&format!("[c.m]\n{keys}")));
    let cache = first.outside("shared-cache");
    let [first, second] =
        [first, second].map(|project| project.with_env("MLKILN_CACHE_DIR", &cache));
    for project in [&first, &second] {
        project.write("include/own.h", "#define OWN 1\n");
    }
    first.build(&[]);
    second.build(&[]).ran_only(&[]);
    second.write("include/own.h", "#define OWN 2\n");
    second.build(&[]).ran_only(&["m:object", "m:weights"]);
}

#[test]
fn portable_bytecode_is_refused_with_the_tool_that_reads_it() {
    let project = with_layer("[c.m]\nmodel = 'm.mlir'");
    project.write("m.mlir", b"ML\xefR\x0dStableHLO_v1.9.3\0\x01");
    project.try_build(&[]).exits(1).says("`stablehlo-translate --deserialize`");
    project.write("m.mlir", b"ML\xefR\x0dMLIR20.0.0git\0\x01");
    project.try_build(&[]).exits(1).says("`stablehlo-opt`");
}

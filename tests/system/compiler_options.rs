//! No other user can give the TPU compiler options.

use std::fs;

use mlkiln_testkit::checkpoint::Model;
use mlkiln_testkit::{Project, Running, through};

#[test]
fn the_real_compiler_looks_for_options_only_in_its_own_folder() {
    let project = Project::new("[llm.m]\nmodel = 'model'\nseq_length = 128\nquantize = 'bf16'");
    Model::tiny("llama").write(project.path("model"));
    project.run(&["toolchain", "install"]).ok();
    let build = project.command(&["build", "m/embedding:bmodel"]);
    let trace = project.outside("trace");
    let strace = ["strace", "-f", "-e", "trace=%file", "-o", trace.to_str().unwrap()];
    Running::start(through(&strace, &build), None).finish().ok();
    let trace = fs::read_to_string(trace).unwrap();
    let calls: Vec<_> = trace.lines().filter(|call| call.contains("/debug_cmd")).collect();
    assert!(!calls.is_empty(), "the compiler did not run");
    assert!(calls.iter().all(|call| call.contains("\".////debug_cmd\"")), "{calls:#?}");
}

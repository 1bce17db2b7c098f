//! Two cold builds give the same bytes, on every chip. The e2e suite holds it for bm1684x.

use std::fs;

use mlkiln_testkit::Project;
use mlkiln_testkit::checkpoint::Model;

fn cold_builds_are_equal(chip: &str) {
    let build = |jobs: &str| {
        let project = Project::new(&format!(
            "[llm.m]\nmodel = 'model'\nseq_length = 128\nquantize = 'w4bf16'\nchip = '{chip}'\n\
             runtime = 'own'\n\
             [llm.m.variant.plain]\n[llm.m.variant.flexible]\ndynamic = true\ndo_sample = true\n"
        ));
        // At four bits the compiler cannot spread a narrower model over the eight cores of bm1690.
        Model { layers: 1, hidden: 512, ffn: 1024, heads: 8, kv_heads: 8, ..Model::tiny("qwen3") }
            .write(project.path("model"));
        project.build(&["-j", jobs]);
        ["m.plain", "m.flexible"]
            .map(|name| fs::read(project.path(format!("out/{name}/{name}.bmodel"))).unwrap())
    };
    for (first, second) in build("1").into_iter().zip(build("2")) {
        let differing = first.iter().zip(&second).filter(|(a, b)| a != b).count();
        assert!(first == second, "{differing} bytes differ");
    }
}

#[test]
fn on_bm1684x() {
    cold_builds_are_equal("bm1684x");
}

#[test]
fn on_bm1688() {
    cold_builds_are_equal("bm1688");
}

#[test]
fn on_cv186x() {
    cold_builds_are_equal("cv186x");
}

#[test]
fn on_bm1684x2() {
    cold_builds_are_equal("bm1684x2");
}

#[test]
fn on_bm1690() {
    cold_builds_are_equal("bm1690");
}

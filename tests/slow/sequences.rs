//! After any sequence of edits, failures and clean-ups, a bmodel is a clean build's.

use std::fs;

use fastrand::Rng;
use mlkiln_testkit::checkpoint::{Model, edit_tensor};
use mlkiln_testkit::upstream::assert_same_model;
use mlkiln_testkit::{Project, disturb};

const TENSORS: [&str; 4] = [
    "model.embed_tokens.weight",
    "model.layers.0.self_attn.q_proj.weight",
    "model.layers.1.mlp.down_proj.weight",
    "model.norm.weight",
];

fn build_toml(rng: &mut Rng) -> String {
    let (quantize, group, symmetric) =
        (["w4bf16", "w8bf16"][rng.usize(..2)], [32, 64][rng.usize(..2)], rng.bool());
    format!(
        "[llm.m]\nmodel = '../model'\nseq_length = 128\nquantize = '{quantize}'\nq_group_size = {group}\nsymmetric = {symmetric}"
    )
}

#[test]
fn the_incremental_bmodel_is_the_clean_one() {
    for seed in 0..2 {
        let mut rng = Rng::with_seed(seed);
        let project = Project::new(&build_toml(&mut rng));
        let weights = project.outside("model/model.safetensors");
        Model { tied: seed == 0, ..Model::tiny("llama") }.write(project.outside("model"));
        project.build(&[]);
        for _ in 0..10 {
            match rng.u8(..6) {
                0 => project.write("Build.toml", build_toml(&mut rng)),
                1 => drop(project.try_build(&["--no-link", "--timeout", "20ms"])),
                2 => {
                    let whole = fs::read(&weights).unwrap();
                    fs::write(&weights, &whole[..whole.len() / 2]).unwrap();
                    assert_ne!(project.try_build(&[]).status, 0);
                    fs::write(&weights, whole).unwrap();
                }
                3 => edit_tensor(&weights, TENSORS[rng.usize(..4)]),
                _ => println!("{}", disturb(&project, &mut rng)),
            }
            if rng.bool() {
                project.build(&[]);
            }
        }
        project.build(&[]);
        let mut clean = project.sibling("clean", &project.read("Build.toml"));
        clean.cache = project.outside("clean cache");
        clean.build(&["--no-link"]);
        assert_same_model(&project.path("out/m/m.bmodel"), &clean.path("out/m/m.bmodel"));
    }
}

//! `mlkiln verify` passes good pieces, and finds and evicts bad ones.

use std::fs;

use mlkiln_cache::{CacheKey, Store};
use mlkiln_testkit::checkpoint::Model;
use mlkiln_testkit::upstream::{command, environment, succeed, tiny};
use mlkiln_testkit::{Project, Run, repository};
use serde_json::Value;

fn project(keys: &str) -> Project {
    let project = Project::new(&format!("[llm.m]\nmodel = \"model\"\nseq_length = 32\n{keys}"));
    Model { layers: 3, ..Model::tiny("qwen3") }.write(project.path("model"));
    project.with_env("MLKILN_PYTHON", environment())
}

fn key(build: &Run, id: &str) -> CacheKey {
    serde_json::from_value(build.node(id)["key"].clone()).expect("a node has a key")
}

fn pieces(run: &Run) -> Vec<Value> {
    run.json()["pieces"].as_array().expect("a list of pieces").clone()
}

fn cosine(piece: &Value) -> f64 {
    piece["cosine"].as_f64().unwrap_or_else(|| panic!("no cosine in {piece}"))
}

#[test]
fn the_first_and_last_piece_of_each_kind_agree_with_the_reference_and_the_compiler() {
    let project = project("quantize = \"w8bf16\"\nchip = \"bm1688\"\n");
    let found = pieces(&project.run(&["verify", "m", "--json"]).ok());
    let mut names: Vec<_> = found.iter().filter_map(|piece| piece["piece"].as_str()).collect();
    names.sort_unstable();
    let blocks = ["block_0", "block_2", "block_cache_0", "block_cache_2"];
    assert_eq!(names, [&blocks[..], &["embedding", "embedding_cache", "lm_head"]].concat());
    for piece in &found {
        assert!(cosine(piece) > 0.999 && piece["same_as_recompiled"] == true, "{piece}");
    }
    let again = project.run(&["verify", "m/block_0"]).ok().says("m/block_0  0.999");
    assert!(!again.stderr.contains("Emulated"), "a pass is cached:\n{}", again.stderr);

    // Eight bits do not give this cosine, and the fault is then not the linker's.
    let strict = project.run(&["verify", "m/block_cache_0", "--min-cosine", "0.999999", "--json"]);
    let strict = strict.exits(1).says("may need more bits");
    assert_eq!(pieces(&strict)[0]["same_as_recompiled"], true);
    project.run(&["verify", "m/blok_1"]).exits(2).says("did you mean `block_1`");
}

#[test]
fn a_piece_linked_from_the_wrong_weights_is_found_and_eviction_heals_it() {
    let project = project("quantize = \"bf16\"\n");
    let build = project.build(&[]);
    let model = || fs::read(project.path("out/m/m.bmodel")).expect("the bmodel");
    let good = model();

    // The cache now says that the packed weights of layer 1 are those of layer 0.
    let store = Store::open(&project.cache).expect("the cache");
    // Two pieces share that node, and either may have named it.
    let weights = |layer: u32| {
        let id = build.ran().into_iter().find(|id| id.ends_with(&format!("_{layer}:weights")));
        key(&build, id.expect("the weights were packed"))
    };
    let other = store.local_record(weights(0)).expect("a result");
    store.put_local_record(weights(1), &other).expect("it is stored");
    for id in ["m/block_1:bmodel", "m/block_cache_1:bmodel"] {
        assert!(store.evict(key(&build, id)).expect("it is evicted"));
    }
    project.build(&[]);
    assert!(model() != good);

    let run = project.run(&["verify", "m/block_cache_0", "m/block_cache_1", "--json"]).exits(1);
    let [sound, bad] = &pieces(&run.says("--evict"))[..] else { panic!("two pieces") };
    assert!(sound["ok"] == true && cosine(sound) > 0.999, "{sound}");
    assert!(bad["ok"] == false && cosine(bad) < 0.5, "{bad}");
    assert!(bad["differences"].to_string().contains("binary_coeff"), "{bad}");
    project.build(&[]).ran_only(&[]);

    let run = project.run(&["verify", "m/block_cache_1", "--no-emulator", "--evict", "--json"]);
    let evicted = run.exits(1).json()["evicted"].to_string();
    for id in ["m/block_cache_1:bmodel", "m/block_1:bmodel", "1:weights", ":template"] {
        assert!(evicted.contains(id), "{id} is not in {evicted}");
    }
    assert!(!evicted.contains("lm_head") && !evicted.contains("_2:"), "{evicted}");
    project.build(&[]);
    assert!(model() == good);
    project.run(&["verify", "m/block*_1", "--no-emulator"]).ok();
}

#[test]
fn a_head_that_gives_the_wrong_token_is_found() {
    let project = project("quantize = \"bf16\"\n");
    let build = project.build(&["m/lm_head"]);
    let store = Store::open(&project.cache).expect("the cache");
    let stale = store.local_record(key(&build, "m/lm_head:bmodel")).expect("a result");
    Model { layers: 3, seed: 99, ..Model::tiny("qwen3") }.write(project.path("model"));
    let build = project.build(&["m/lm_head"]);
    store.put_local_record(key(&build, "m/lm_head:bmodel"), &stale).expect("it is stored");

    let run = project.run(&["verify", "m/lm_head", "--json"]).exits(1);
    assert!(cosine(&pieces(&run)[0]) < 0.9, "{}", run.stdout);
}

#[test]
fn pieces_that_the_emulator_would_get_wrong_unaided_pass() {
    let variants = "quantize = \"bf16\"\n[llm.m.variant.fused]\nchip = \"bm1690\"\n\
                    [llm.m.variant.history]\nuse_history_kv = true\ndo_sample = true\n";
    let words = ["m.fused/block_0", "m.history/block_kv_0", "m.history/sample_head"];
    let run = project(variants).run(&[&["verify", "--json"], &words[..]].concat()).ok();
    assert_eq!(pieces(&run).iter().filter(|piece| cosine(piece) > 0.999).count(), 3);
}

#[test]
fn bridged_pieces_are_verified_like_native_ones() {
    let keys =
        "seq_length = 128\nquantize = \"bf16\"\nmax_pixels = [128, 128]\nfrontend = \"upstream\"\n";
    let project = Project::new(&format!("[llm.m]\nmodel = \"qwen3_vl\"\n{keys}"))
        .with_env("MLKILN_PYTHON", environment());
    let make = repository().join("tools/make_tiny.py");
    succeed(command("python").arg(make).arg(&project.root).arg("qwen3_vl"));
    let run = project.run(&["verify", "m/vit", "m/block_cache_1", "--json"]).ok();
    assert_eq!(pieces(&run).iter().filter(|piece| cosine(piece) > 0.99).count(), 2);
}

/// Its blocks have transposes, and its tower is dynamic.
#[test]
fn cold_builds_of_a_dynamic_vision_model_give_the_same_bytes() {
    let build = || {
        let model = tiny("qwen3_vl");
        let keys = "seq_length = 128\nquantize = 'w4bf16'\nmax_pixels = '128,128'\ndynamic = true";
        let project = Project::new(&format!("[llm.m]\nmodel = {model:?}\n{keys}"));
        project.build(&[]);
        fs::read(project.path("out/m/m.bmodel")).unwrap()
    };
    assert!(build() == build(), "the bmodels differ");
}

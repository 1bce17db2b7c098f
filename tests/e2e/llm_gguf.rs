//! A GGUF file gives the model that it was made from, with no Python. tests/upstream/gguf.rs holds
//! the quantised types and the tokenizer against llama.cpp itself.

use std::fs;

use half::f16;
use mlkiln_testkit::Project;
use mlkiln_testkit::checkpoint::Model;
use mlkiln_testkit::gguf::{Gguf, Tensor};
use mlkiln_testkit::upstream::assert_same_model;
use serde_json::{Value, json};

const BUILD: &str = "[llm.m]\nmodel = 'm.gguf'\nseq_length = 64\nquantize = 'w4bf16'\n";
const TWIN: &str = "[llm.m.variant.twin]\nmodel = 'model'\n";

fn llama() -> Model {
    Model { layers: 1, ..Model::tiny("llama") }
}

fn project(gguf: &Gguf, keys: &str) -> Project {
    let project = Project::new(&format!("{BUILD}{keys}")).with_env("MLKILN_PYTHON", "/nonexistent");
    project.write("m.gguf", gguf.bytes());
    project
}

/// Random blocks of the type `kind` for a tensor, whose float16 factors are at `factors`.
fn randomise(
    gguf: &mut Gguf,
    name: &str,
    (kind, values, size, factors): (u32, usize, usize, &[usize]),
) {
    let tensor = gguf.tensors.get_mut(name).unwrap();
    tensor.kind = kind;
    tensor.bytes = vec![0; tensor.shape.iter().product::<usize>() / values * size];
    fastrand::Rng::with_seed(1).fill(&mut tensor.bytes);
    for block in tensor.bytes.chunks_mut(size) {
        factors
            .iter()
            .for_each(|&at| block[at..at + 2].copy_from_slice(&f16::from_f32(2e-4).to_le_bytes()));
    }
}

#[test]
fn a_file_with_any_rope_gives_the_bmodel_of_its_checkpoint() {
    let plain = Gguf::of(&llama());
    let scaled = |kind: &str| {
        plain
            .clone()
            .with(".rope.scaling.type", json!(kind))
            .with(".rope.scaling.factor", json!(4.0))
    };
    let divisors = [[1_f32; 16], [8.0; 16]].concat();
    let mut divided = plain.clone();
    let bytes = divisors.iter().flat_map(|divisor| divisor.to_le_bytes()).collect();
    divided.tensors.insert("rope_freqs.weight".into(), Tensor { shape: vec![32], kind: 0, bytes });
    let project = project(&plain, TWIN);
    for (gguf, rope) in [
        (&plain, json!({})),
        (&scaled("none"), json!({})),
        (&plain.clone().with(".rope.freq_base", json!(5e5)), json!({"rope_theta": 5e5})),
        (&scaled("linear"), json!({"rope_type": "linear", "factor": 4})),
        (
            &scaled("yarn").with(".rope.scaling.original_context_length", json!(256)),
            json!({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 256}),
        ),
        // Wavelengths from 628 on, which are the second half, are divided by 8.
        (
            &divided,
            json!({"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 1.1,
                   "original_max_position_embeddings": 600}),
        ),
    ] {
        project.write("m.gguf", gguf.bytes());
        let mut checkpoint = llama().checkpoint();
        checkpoint.config["rope_parameters"] = rope;
        checkpoint.write(project.path("model"));
        project.build(&["m", "m.twin"]);
        assert_same_model(
            &project.path("out/m/m.bmodel"),
            &project.path("out/m.twin/m.twin.bmodel"),
        );
    }

    // config/ describes the same model, so it builds with the checkpoint's weights.
    fs::copy(project.path("out/m/config/config.json"), project.path("model/config.json")).unwrap();
    project.build(&["m.twin"]);
    assert_same_model(&project.path("out/m/m.bmodel"), &project.path("out/m.twin/m.twin.bmodel"));
    let tokenizer: Value =
        serde_json::from_str(&project.read("out/m/config/tokenizer.json")).unwrap();
    assert_eq!(tokenizer["model"]["vocab"]["t511"], 511);
    assert_eq!(project.read("out/m/config/chat_template.jinja"), "{{ messages }}");
}

#[test]
fn blocks_that_the_chip_holds_are_moved_and_the_build_names_the_others() {
    let mut gguf = Gguf::of(&llama());
    for matrix in ["attn_q", "attn_k", "attn_output", "ffn_gate"] {
        randomise(&mut gguf, &format!("blk.0.{matrix}.weight"), (2, 32, 18, &[0]));
    }
    randomise(&mut gguf, "blk.0.ffn_up.weight", (8, 32, 34, &[0]));
    randomise(&mut gguf, "blk.0.attn_v.weight", (14, 256, 210, &[208]));
    randomise(&mut gguf, "blk.0.ffn_down.weight", (12, 256, 144, &[0, 2]));
    let project = project(&gguf, "only_mlir = true");
    let built_in = |mode: &str, bits: u8, moved: usize| {
        let run = project.build(&["--set", &format!("quantize={mode}")]);
        let [top, lowered] =
            ["", "_tpu"].map(|end| project.read(format!("out/m/mlir/block_0/block_0{end}.mlir")));
        assert_eq!(top.matches("top.A16MatMul").count(), moved);
        assert_eq!(lowered.matches(&format!("weight_bits = {bits} ")).count(), 7, "{lowered}");
        run
    };
    built_in("w4bf16", 4, 4).says("3 matrices are quantised again").says("Q8_0: ffn_up of blk 0");
    built_in("w8f16", 8, 5).says("2 matrices").says("Q4_K: ffn_down of").says("Q6_K: attn_v of");
    built_in("auto", 4, 4);
    assert!(!project.build(&["--set", "quantize=bf16"]).stderr.contains("again"));
    project.run(&["plan", "--set", "q_group_size=64"]).exits(2).says("remove `q_group_size`");
}

#[test]
fn a_split_model_is_the_same_model_from_any_of_its_parts() {
    let whole = Gguf::of(&Model { tied: true, ..Model::tiny("qwen2") });
    let project = project(&whole, "");
    let modules = ["m/block_1:mlir", "m/embedding:mlir"];
    project.build(&modules);
    for (number, start) in ["none", "blk.0", "other"].into_iter().enumerate() {
        let mut part = if number == 0 {
            whole.clone()
        } else {
            Gguf { tensors: whole.tensors.clone(), ..Gguf::default() }
        };
        part.tensors
            .retain(|name, _| start == if name.starts_with("blk.0") { "blk.0" } else { "other" });
        let part = part.with("split.no", json!(number)).with("split.count", json!(3));
        project.write(format!("m-0000{}-of-00003.gguf", number + 1), part.bytes());
    }
    project.edit("Build.toml", "m.gguf", "m-00002-of-00003.gguf");
    project.build(&modules).ran_only(&[]);
    fs::rename(project.path("m-00003-of-00003.gguf"), project.path("last.gguf")).unwrap();
    project.run(&["plan"]).exits(1).says("m-00003-of-00003.gguf").says("is missing");
    project.run(&["inspect", "last.gguf"]).exits(1).says("part 3 of 3");
    project.run(&["inspect", "."]).exits(2).says("only in GGUF files");
}

#[test]
fn what_is_not_read_natively_is_bridged_or_named() {
    let plain = Gguf::of(&llama());
    let mut odd = plain.clone();
    randomise(&mut odd, "blk.0.attn_q.weight", (20, 32, 18, &[0]));
    project(&odd, "").run(&["inspect", "m.gguf"]).ok().says("bridged").says("IQ4_NL");
    let yarn = odd.with(".rope.scaling.type", json!("yarn"));
    project(&yarn, "").run(&["plan"]).exits(1).says("`rope.scaling.type` is yarn");
    for (key, value, cause) in [
        (".expert_count", json!(8), "`expert_count`"),
        (".feed_forward_length", json!([512, 256]), "must be one number"),
        (".block_count", json!(2), "lacks the tensor"),
    ] {
        project(&plain.clone().with(key, value), "").run(&["plan"]).exits(1).says(cause);
    }
    let unknown = plain.with("tokenizer.ggml.pre", json!("next-year"));
    project(&unknown, "").run(&["plan"]).ok().says("has no tokenizer").says("\"next-year\"");
}

#[test]
fn no_mutation_of_a_header_crashes_a_build() {
    let small =
        Model { hidden: 32, ffn: 32, heads: 2, kv_heads: 1, head_dim: 16, vocab: 8, ..llama() };
    let mut gguf = Gguf::of(&small).with("tokenizer.ggml.model", json!("llama"));
    randomise(&mut gguf, "blk.0.attn_q.weight", (2, 32, 18, &[0]));
    randomise(&mut gguf, "token_embd.weight", (8, 32, 34, &[0]));
    let project = project(&gguf, "embedding_disk = true\nruntime = 'own'");
    let whole = gguf.bytes();
    let header =
        whole.len() - gguf.tensors.values().map(|tensor| tensor.bytes.len()).sum::<usize>();
    // Numbers start at a byte that is followed by zeros.
    let numbers: Vec<_> = (8..header).filter(|&at| whole[at + 1] == 0).collect();
    let cases = std::env::var("MLKILN_FUZZ_CASES").map_or(80, |cases| cases.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(1);
    let mut built = 0;
    for case in 0..cases {
        let mut bytes = whole.clone();
        let at =
            if random.bool() { random.usize(..header) } else { *random.choice(&numbers).unwrap() };
        bytes[at] = random.choice([0, 1, 2, 8, 12, 64, 0x7f, 0xff]).unwrap();
        project.write("m.gguf", if case == 0 { &whole } else { &bytes });
        let run = project.try_build(&["m:config", "m/embedding:bin"]);
        assert!(
            (0..=2).contains(&run.status) && !run.stderr.contains("panic"),
            "{case}: {}",
            run.stderr
        );
        built += usize::from(run.status == 0);
    }
    assert!((2..cases).contains(&built), "{built}");
}

//! `calibration_text` gives better codes in the same bmodel, as nodes that are shared and resumed.

use std::fs;

use mlkiln_testkit::checkpoint::{Fill, Format, Model};
use mlkiln_testkit::gguf::Gguf;
use mlkiln_testkit::upstream::assert_same_model;
use mlkiln_testkit::{Damage, Project, Run, files_below, tokenizer};
use serde_json::json;

const BMODEL: &str = "out/m/m.bmodel";
const W4: &str = "quantize = 'w4bf16'";
const CALIBRATED: &str = "calibration_text = 'samples.txt'\ncalibration_tokens = 1024";

/// About so many bytes of words from a small vocabulary. Each byte is a token.
fn prose(seed: u64, bytes: usize) -> String {
    const WORDS: [&str; 12] = [
        "the", "kiln", "fires", "each", "piece", "once", "and", "keeps", "it", "for", "all",
        "chips.",
    ];
    let mut random = fastrand::Rng::with_seed(seed);
    (0..bytes / 4).map(|_| WORDS[random.usize(..WORDS.len())]).collect::<Vec<_>>().join(" ")
}

fn small(family: &'static str) -> Model {
    Model { hidden: 128, ffn: 256, heads: 2, kv_heads: 1, ..Model::tiny(family) }
}

fn project(model: &Model, keys: &str) -> Project {
    let project = Project::new(&format!("[llm.m]\nmodel = 'model'\nseq_length = 64\n{keys}\n"));
    model.write(project.path("model"));
    tokenizer::write(project.path("model"));
    project.write("samples.txt", prose(1, 4000));
    project.write("unseen.txt", prose(2, 256));
    project
}

/// The KL of the target `m` on `text`, with its weights read back from the bmodel.
fn kl(project: &Project, text: &str) -> f64 {
    let run = project.run(&["eval", "m", "--text", text, "--tokens", "256", "--json"]).ok();
    run.json()["targets"]["m"]["kl"].as_f64().unwrap()
}

fn calibrations(run: &Run) -> Vec<&str> {
    run.ran().into_iter().filter(|id| id.ends_with(":calibrate")).collect()
}

fn bmodel(project: &Project) -> Vec<u8> {
    fs::read(project.path(BMODEL)).unwrap()
}

#[test]
fn each_mode_gets_closer_to_the_checkpoint_with_the_same_templates_and_size() {
    let f16 = Model { dtype: "float16", tied: true, ..small("qwen3") };
    for (model, keys) in [
        (small("llama"), W4),
        (small("qwen2"), "quantize = 'w8bf16'\nq_group_size = 0"),
        (f16, "quantize = 'w4f16'\nsymmetric = true\nq_group_size = 32\nchip = 'bm1688'"),
    ] {
        let head = if model.tied { "quantize_pieces = { lm_head = 'w4f16' }" } else { "" };
        let project = project(&Model { layers: 1, ..model }, &format!("{keys}\n{head}\n# later"));
        project.build(&[]);
        let (plain, size) = (kl(&project, "unseen.txt"), bmodel(&project).len());

        project.edit("Build.toml", "# later", CALIBRATED);
        let run = project.build(&[]);
        assert!(run.ran().iter().all(|id| run.node(id)["method"] != "compiled"), "{keys}");
        assert_eq!(bmodel(&project).len(), size, "{keys}");
        let calibrated = kl(&project, "unseen.txt");
        assert!(calibrated < 0.5 * plain, "{keys}: {calibrated} against {plain}");
    }
}

#[test]
fn an_adapter_and_a_float_gguf_file_are_calibrated_and_a_quantised_file_is_not() {
    let model = Model { layers: 1, ..small("llama") };
    let project = project(&model, &format!("{W4}\nadapter = 'lora'\n# later"));
    let mut adapter = model.checkpoint();
    adapter.tensors.clear();
    adapter.config =
        json!({"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["o_proj"]});
    for (part, shape) in [("A", [4, model.hidden]), ("B", [model.hidden, 4])] {
        let name = format!("base_model.model.model.layers.0.self_attn.o_proj.lora_{part}.weight");
        adapter.add(&name, "BF16", &shape, Fill::Around(0.0, 0.1));
    }
    adapter.write(project.path("saved"));
    for file in ["config.json", "model.safetensors"] {
        let bytes = fs::read(project.path("saved").join(file)).unwrap();
        project.write(format!("lora/adapter_{file}"), bytes);
    }
    let plain = kl(&project, "unseen.txt");
    project.edit("Build.toml", "# later", CALIBRATED);
    assert!(kl(&project, "unseen.txt") < 0.5 * plain);

    let spell = |id: usize| match id {
        32 => "Ġ".to_owned(),
        33..127 => char::from(id as u8).to_string(),
        _ => format!("t{id}"),
    };
    let tokens: Vec<_> = (0..model.vocab).map(spell).collect();
    let gguf = Gguf::of(&model).with("tokenizer.ggml.tokens", json!(tokens));
    let mut gguf = gguf.with("tokenizer.ggml.pre", json!("gpt-2"));
    project.write("m.gguf", gguf.bytes());
    project.edit("Build.toml", "adapter = 'lora'", "");
    project.edit("Build.toml", "'model'", "'m.gguf'");
    assert!(kl(&project, "unseen.txt") < 0.5 * plain);

    // Q8_0 has 34 bytes for 32 values.
    let matrix = gguf.tensors.get_mut("blk.0.attn_q.weight").unwrap();
    (matrix.kind, matrix.bytes) = (8, vec![1; model.hidden * model.hidden / 32 * 34]);
    project.write("m.gguf", gguf.bytes());
    project.run(&["plan"]).exits(2).says("already quantised");
}

#[test]
fn the_compiler_finds_the_codes_that_were_linked() {
    let keys = format!("{W4}\n{CALIBRATED}\nquantize_pieces = {{ lm_head = 'w8bf16' }}");
    let project = project(&Model { layers: 1, ..small("llama") }, &keys);
    project.run(&["verify", "--no-emulator", "m/lm_head", "m/block_cache_0"]).ok();
    let linked = project.outside("linked.bmodel");
    fs::write(&linked, bmodel(&project)).unwrap();
    let run = project.build(&["--no-link"]);
    assert!(calibrations(&run).is_empty() && run.node("m/block_0:bmodel")["method"] == "compiled");
    assert_same_model(&project.path(BMODEL), &linked);
}

#[test]
fn only_what_a_change_reaches_is_calibrated_again() {
    let project = project(&small("llama"), &format!("{W4}\n{CALIBRATED}"));
    let all = ["m/block_0:calibrate", "m/block_1:calibrate", "m/embedding:calibrate"];
    assert_eq!(calibrations(&project.build(&[])), all);
    project.build(&[]).ran_only(&[]);

    let elsewhere = project.build(&["--set", "chip=bm1688", "--set", "seq_length=32"]);
    assert!(calibrations(&elsewhere).is_empty() && elsewhere.ran().contains(&"m/block_1:bmodel"));
    let last = project.build(&["--set", "quantize_pieces.block_1=w8bf16"]);
    assert_eq!(calibrations(&last), ["m/block_1:calibrate"]);

    project.write("samples.txt", prose(3, 4000));
    project.run(&["explain"]).ok().says("calibration_text changed");
    assert_eq!(calibrations(&project.build(&[])), all);
}

#[test]
fn a_calibration_is_resumed_shared_and_healed_with_the_same_bytes_for_any_number_of_jobs() {
    let project = project(&small("llama"), &format!("{W4}\n{CALIBRATED}"));
    let remote = format!("--remote-cache=file://{}", project.outside("shared").display());
    project.build(&["m/block_0", "-j1"]);
    assert_eq!(calibrations(&project.build(&["-j1"])), ["m/block_1:calibrate"]);
    let first = bmodel(&project);

    fs::remove_dir_all(&project.cache).unwrap();
    assert_eq!(calibrations(&project.build(&["-j4", &remote])).len(), 3);
    assert!(bmodel(&project) == first);

    // Another machine links another chip from the codes in the shared cache.
    fs::remove_dir_all(&project.cache).unwrap();
    let other_chip = ["--set", "chip=cv186x", "m/block_cache_1"];
    assert!(calibrations(&project.build(&[&other_chip[..], &[&remote]].concat())).is_empty());

    // Here the results are known, but every file of theirs is damaged.
    files_below(&project.cache.join("v1/blobs"))
        .iter()
        .for_each(|blob| Damage::Altered.apply(blob));
    project.build(&[]);
    assert!(bmodel(&project) == first);
}

#[test]
fn repeated_text_and_dead_channels_are_no_worse_than_plain_rounding() {
    let model = Model { layers: 1, ..small("llama") };
    let project = project(&model, &format!("{W4}\n# later"));
    let mut checkpoint = model.checkpoint();
    let gain = "model.layers.0.post_attention_layernorm.weight";
    let mut bytes = checkpoint.bytes(gain);
    bytes[..200].fill(0);
    checkpoint.add(gain, "BF16", &[model.hidden], Fill::Bytes(bytes));
    checkpoint.write(project.path("model"));
    tokenizer::write(project.path("model"));
    project.write("samples.txt", "a".repeat(2000));
    let plain = kl(&project, "samples.txt");

    project.edit("Build.toml", "# later", CALIBRATED);
    project.build(&[]).says("tokens that do not repeat");
    assert!(kl(&project, "samples.txt") < plain);

    // With more windows the general text joins in, which must not cost the user's own its lead.
    project.edit("Build.toml", "= 1024", "= 16384");
    project.write("samples.txt", "a".repeat(300));
    assert!(kl(&project, "samples.txt") < plain);
}

#[test]
fn a_text_of_one_kind_is_joined_by_general_text_which_serves_the_others() {
    let project = project(&Model { layers: 1, ..small("llama") }, &format!("{W4}\n{CALIBRATED}"));
    project.write("samples.txt", "0123456789".repeat(100));
    // Either takes three windows of the digits. Only the second has room for more.
    let alone = kl(&project, "unseen.txt");
    project.edit("Build.toml", "= 1024", "= 8192");
    let joined = kl(&project, "unseen.txt");
    assert!(joined < 0.6 * alone, "{joined} against {alone}");
}

#[test]
fn what_cannot_be_calibrated_is_refused_with_the_cause() {
    let (float, keys) = (small("llama"), format!("{W4}\n{CALIBRATED}"));
    let gptq = Model { format: Format::Gptq { bits: 4 }, ..float.clone() };
    for (model, keys, message) in [
        (&gptq, CALIBRATED.to_owned(), "already quantised, so it cannot be calibrated"),
        (&float, format!("{W4}\ncalibration_tokens = 512"), "add `calibration_text`"),
        (&float, keys.replace("1024", "3"), "calibration_tokens"),
        (&float, keys.replace("samples", "absent"), "absent.txt"),
        (&float, format!("{keys}\nfrontend = 'upstream'"), "needs the Rust front end"),
    ] {
        project(model, &keys).run(&["plan"]).exits(2).says(message);
    }
    let unquantised = project(&float, &keys.replace("w4bf16", "bf16"));
    unquantised.run(&["plan"]).ok().says("has nothing to calibrate");

    let project = project(&float, &keys);
    project.write("samples.txt", "Too short.");
    project.try_build(&["m/block_0"]).exits(1).says("samples.txt has 11 tokens, and at least 256");
}

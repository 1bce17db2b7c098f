//! `eval` reads the weights back on every chip and in every mode, and agrees with transformers on a
//! real model.

use mlkiln_testkit::checkpoint::{Fill, Format, Model};
use mlkiln_testkit::judge::{assert_close, by_transformers, manual};
use mlkiln_testkit::llama_cpp::smollm2;
use mlkiln_testkit::upstream::{environment, tiny};
use mlkiln_testkit::{Project, tokenizer};
use serde_json::{Value, json};

fn one_layer(family: &'static str) -> Model {
    Model { layers: 1, ..Model::tiny(family) }
}

/// At four bits the compiler cannot spread a narrower model over bm1690's eight cores.
fn wide(model: Model) -> Model {
    Model { hidden: 512, ffn: 1024, heads: 8, kv_heads: 8, ..model }
}

fn project() -> Project {
    let project = Project::new("");
    project.write("text.txt", manual());
    project
}

/// The KL of the model in the folder `model`, built with these keys.
fn kl_of_folder(project: &Project, keys: &str) -> f64 {
    tokenizer::write(project.path("model"));
    let common = "model = 'model'\nseq_length = 16\neval = { text = 'text.txt', tokens = 256 }";
    project.write("Build.toml", format!("[llm.m]\n{common}\n{keys}"));
    let kl = project.run(&["eval", "--json"]).ok().json()["targets"]["m"]["kl"].as_f64().unwrap();
    println!("{kl:.7} {}", keys.replace('\n', ", "));
    kl
}

fn kl(project: &Project, model: &Model, keys: &str) -> f64 {
    model.write(project.path("model"));
    kl_of_folder(project, keys)
}

/// Any misplaced scale or code gives a KL of tenths. Rounding gives about these.
fn assert_rounded(kl: f64, bits: u32) {
    let range = if bits == 4 { 2e-3..0.04 } else { 5e-6..3e-4 };
    assert!(range.contains(&kl), "{kl} at {bits} bits");
}

#[test]
fn a_mode_has_the_same_figures_on_every_chip() {
    let project = project();
    let model = one_layer("qwen2");
    for (bits, mode) in [
        (4, "quantize = 'w4bf16'"),
        (4, "quantize = 'w4bf16'\nq_group_size = 128\nsymmetric = true"),
        (8, "quantize = 'w8bf16'\nq_group_size = 0"),
    ] {
        let chips = ["bm1684x", "bm1688", "cv186x", "bm1684x2"];
        let found = chips.map(|chip| kl(&project, &model, &format!("chip = '{chip}'\n{mode}")));
        assert_rounded(found[0], bits);
        assert!(found.iter().all(|kl| *kl == found[0]), "{mode}: {found:?}");
    }
    // This chip leaves its fused MLP in 16 bits.
    assert_rounded(
        kl(&project, &wide(one_layer("qwen3")), "chip = 'bm1690'\nquantize = 'w4bf16'"),
        4,
    );
}

#[test]
fn settings_that_change_no_weight_change_no_figure() {
    let project = project();
    let model = Model { dtype: "float16", tied: true, ..one_layer("qwen3") };
    let plain = kl(&project, &model, "quantize = 'w8f16'");
    assert_rounded(plain, 8);
    for keys in [
        "link = false",
        "dynamic = true\ndo_sample = true",
        "embedding_disk = true\nlora_max_rank = 8\nruntime = 'own'",
        "num_device = 2\nruntime = 'own'",
        "num_device = 3\ndistribute_strategy = 'pp'\nruntime = 'own'",
    ] {
        assert_eq!(kl(&project, &model, &format!("quantize = 'w8f16'\n{keys}")), plain, "{keys}");
    }
}

#[test]
fn a_pre_quantised_checkpoint_is_read_back_as_it_is() {
    let project = project();
    let narrow = Model { dtype: "float16", ..one_layer("qwen2") };
    for (model, format, chip) in [
        (&narrow, Format::Awq, "bm1688"),
        (&narrow, Format::Gptq { bits: 8 }, "bm1684x"),
        (&narrow, Format::Compressed { bits: 4, symmetric: false }, "bm1684x2"),
        (&wide(narrow.clone()), Format::Gptq { bits: 4 }, "bm1690"),
    ] {
        let found = kl(&project, &Model { format, ..model.clone() }, &format!("chip = '{chip}'"));
        assert!(found < 1e-5, "{format:?}: {found}");
    }

    let mut act_order = Model { format: Format::Gptq { bits: 4 }, ..narrow.clone() }.checkpoint();
    act_order.config["quantization_config"]["desc_act"] = json!(true);
    for (_, tensor) in act_order.tensors.iter_mut().filter(|(name, _)| name.ends_with("g_idx")) {
        let groups = (0..tensor.shape[0]).map(|input| (input % (tensor.shape[0] / 64)) as i32);
        tensor.fill = Fill::Bytes(groups.flat_map(i32::to_le_bytes).collect());
    }
    act_order.write(project.path("model"));
    assert!(kl_of_folder(&project, "") < 1e-5);
    narrow.write(project.path("other"));
    assert!(kl_of_folder(&project, "reference = 'other'") > 0.1);
}

#[test]
fn a_quantised_head_is_read_back_whatever_its_vocabulary() {
    let project = project();
    for (vocab, chip) in [(512, "bm1684x"), (501, "bm1684x"), (501, "bm1688")] {
        let keys = format!(
            "chip = '{chip}'\nquantize = 'bf16'\nquantize_pieces = {{ lm_head = 'w8bf16' }}"
        );
        assert_rounded(kl(&project, &Model { vocab, ..one_layer("llama") }, &keys), 8);
    }
}

#[test]
fn smollm2_has_the_figures_and_the_answers_of_transformers() {
    const PROMPTS: [&str; 2] =
        ["What is the capital of France?", "Write 3 lines on café au lait ☕."];
    let model = smollm2();
    let project = project();
    project.write(
        "Build.toml",
        format!(
            "[llm.m]\nmodel = {model:?}\nseq_length = 256\nquantize = 'bf16'\n\
             eval = {{ text = 'text.txt', tokens = 1024 }}\n\
             [llm.m.variant.w4]\nquantize = 'w4bf16'\n[llm.m.variant.w8]\nquantize = 'w8bf16'\n"
        ),
    );
    let measure = |bits| json!({"model": model, "text": "text.txt", "tokens": 1024, "window": 256, "bits": bits});
    let ask = |prompt| json!({"model": model, "prompt": prompt, "max_tokens": 64});
    let questions: Vec<Value> = [4, 8].map(measure).into_iter().chain(PROMPTS.map(ask)).collect();
    let expected = by_transformers(&project.root, &questions);

    let found = &project.run(&["eval", "--json"]).ok().json()["targets"];
    assert!(found["m"]["kl"].as_f64().unwrap() < 0.002);
    assert_close(&found["m.w4"], &expected[0], 0.02);
    assert_close(&found["m.w8"], &expected[1], 0.02);
    for (prompt, expected) in PROMPTS.iter().zip(&expected[2..]) {
        let answer = project.run(&["run", "m", "--prompt", prompt, "--max-tokens", "64", "--json"]);
        assert_eq!(answer.ok().json(), *expected);
    }
}

#[test]
fn a_family_that_cannot_be_interpreted_is_refused_with_its_op() {
    let model = tiny("gemma3");
    let project =
        Project::new(&format!("[llm.m]\nmodel = {model:?}\nseq_length = 32\nquantize = 'bf16'"));
    let project = project.with_env("MLKILN_PYTHON", environment());
    project.write("text.txt", manual());
    project
        .run(&["eval", "--text", "text.txt"])
        .exits(2)
        .says("cannot interpret m")
        .says("has the op top.");
}

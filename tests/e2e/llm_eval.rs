//! `eval`, gates and `run` for a language model. tests/upstream holds their results against transformers.

use std::fs;

use mlkiln_cache::{CacheKey, Store};
use mlkiln_testkit::checkpoint::Model;
use mlkiln_testkit::{Project, Run, tokenizer};
use serde_json::{Value, json};

const TEXT: &str = "The kiln is fired at dawn, and by noon the glaze has run.\n\
    Nobody opens its door before the third day, when the pots have stopped singing.\n";

/// The target `m` with these keys, and the variant `m.small` with four bits.
fn project(keys: &str) -> Project {
    let project = Project::new(&format!(
        "[llm.m]\nmodel = 'model'\nseq_length = 32\nquantize = 'bf16'\n{keys}\n\
         [llm.m.variant.small]\nquantize = 'w4bf16'\n"
    ));
    Model::tiny("llama").write(project.path("model"));
    tokenizer::write(project.path("model"));
    project.write("text.txt", TEXT);
    project
}

fn run(project: &Project, line: &str) -> Run {
    project.run(&line.split(' ').collect::<Vec<_>>())
}

fn figures(run: &Run, target: &str) -> Value {
    run.json()["targets"][target].clone()
}

fn kl(run: &Run, target: &str) -> f64 {
    figures(run, target)["kl"].as_f64().unwrap()
}

/// The steps share one project, since its compiles are most of the time.
#[test]
fn a_built_model_is_measured_gated_and_run() {
    let project = project("eval = { text = 'text.txt', tokens = 100 }");
    variants_share_their_reference(&project);
    a_text_gives_the_same_figures_however_it_is_saved(&project);
    an_answer_ends_at_its_limit_or_at_an_end_token(&project);
    a_gate_stops_the_delivery_of_a_model_that_misses_it(&project);
    a_layer_with_other_weights_in_the_bmodel_is_caught(&project);
}

fn variants_share_their_reference(project: &Project) {
    let first = run(project, "eval m --json").ok().says("m/lm_head:reference");
    assert!(kl(&first, "m") < 1e-4 && project.path("out/m/m.bmodel").exists());
    // Three whole windows, and one of four tokens.
    assert_eq!(figures(&first, "m")["tokens"], 3 * 31 + 3);

    let second = run(project, "eval m.small --json --layers").ok().says("m.small:eval");
    assert!(!second.stderr.contains(":reference"), "{}", second.stderr);
    let [plain, small] = [figures(&first, "m"), figures(&second, "m.small")];
    assert_eq!(plain["reference_perplexity"], small["reference_perplexity"]);
    assert!(kl(&second, "m.small") > 1e-3 && small["top1"].as_f64() < plain["top1"].as_f64());
    let layers = small["layers"].as_array().unwrap();
    assert_eq!(layers[0], json!({"name": "embedding", "error": 0.0}));
    assert!(layers[2]["name"] == "block_1" && layers[2]["error"].as_f64() > Some(0.01));
    assert!(!run(project, "eval").ok().stderr.contains(":eval"));
}

fn a_text_gives_the_same_figures_however_it_is_saved(project: &Project) {
    let windows = format!("\u{feff}{}", TEXT.replace('\n', "\r\n"));
    project
        .write("wide.txt", windows.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    project.write("lines.JSONL", format!("\r\n{}\r\n", json!({"text": TEXT})));
    for file in ["wide.txt", "lines.JSONL"] {
        let again = run(project, &format!("eval m --text {file}")).ok().says("m:text");
        assert!(!again.stderr.contains(":eval"), "{file}: {}", again.stderr);
    }
    // The template writes `<s>user: `, 40 letters and `</s>`, and the tokenizer adds no second `<s>`.
    project.write(
        "chat.jsonl",
        json!({"messages": [{"role": "user", "content": &TEXT[..40]}]}).to_string(),
    );
    let chat = run(project, "eval m --text chat.jsonl --json").ok();
    assert_eq!(figures(&chat, "m")["tokens"], 48 - 2);
}

fn an_answer_ends_at_its_limit_or_at_an_end_token(project: &Project) {
    let whole =
        run(project, "run m --prompt Hi --json").ok().says("seq_length = 32 is full").json();
    let tokens = whole["tokens"].as_array().unwrap();
    assert_eq!(tokens.len(), 32 - "user: Hiassistant:".len() - 2);
    let streamed = run(project, "run m --prompt Hi").ok().stdout;
    assert_eq!(streamed, format!("{}\n", whole["text"].as_str().unwrap()));
    let short = run(project, "run m --prompt Hi --json --max-tokens 3").ok().json();
    assert_eq!(short["tokens"], json!(tokens[..3]));

    project.write("model/generation_config.json", json!({"eos_token_id": [tokens[4]]}).to_string());
    let end = tokens.iter().position(|token| *token == tokens[4]).unwrap();
    assert_eq!(
        run(project, "run m --prompt Hi --json").ok().json()["tokens"],
        json!(tokens[..=end])
    );
    fs::remove_file(project.path("model/generation_config.json")).unwrap();
}

fn a_gate_stops_the_delivery_of_a_model_that_misses_it(project: &Project) {
    let manifest = || project.read("out/m.small/mlkiln-manifest.json");
    let before = manifest();
    project.edit("Build.toml", "tokens = 100", "tokens = 100, max_kl = 0.001");
    project
        .try_build(&["m.small"])
        .exits(1)
        .says("above `eval.max_kl` = 0.001")
        .says("`calibration_text`");
    assert_eq!(manifest(), before);
    let measured = run(project, "eval m.small --json").ok();

    project.edit("Build.toml", "max_kl = 0.001", "max_kl = 5, min_top1 = 0.1");
    project.build(&["m.small"]).ran_only(&["m.small:gate"]);
    let manifest: Value = serde_json::from_str(&manifest()).unwrap();
    assert_eq!(manifest["provenance"]["eval"]["kl"], kl(&measured, "m.small"));
    project.build(&["m.small"]).ran_only(&[]);
}

fn a_layer_with_other_weights_in_the_bmodel_is_caught(project: &Project) {
    project.edit("Build.toml", "max_kl = 5", "max_kl = 0.002");
    let build = project.build(&["m"]);
    let key = |id| serde_json::from_value::<CacheKey>(build.node(id)["key"].clone()).unwrap();
    let store = Store::open(&project.cache).unwrap();

    // The cache now holds block_1 with the rows of one matrix in reverse order.
    let mut record = store.local_record(key("m/block_1:bmodel")).unwrap();
    let matrix = Model::tiny("llama").checkpoint().bytes("model.layers.1.mlp.up_proj.weight");
    let first_column: Vec<_> = matrix.chunks(2 * 256).flat_map(|row| &row[..2]).copied().collect();
    let mut scrambled = 0;
    for blob in &mut record.outputs.values_mut().next().unwrap().sections {
        let mut bytes = store.read(*blob).unwrap();
        let is_matrix = |at: &usize| {
            [&matrix, &first_column].iter().any(|start| bytes[*at..].starts_with(start))
        };
        if let Some(at) = (0..bytes.len()).step_by(4096).find(is_matrix) {
            bytes[at..at + matrix.len()].as_chunks_mut::<1024>().0.reverse();
            *blob = store.put(&bytes).unwrap();
            scrambled += 1;
        }
    }
    assert_eq!(scrambled, 1);
    store.put_local_record(key("m/block_1:bmodel"), &record).unwrap();

    let caught = run(project, "eval m --json --layers").ok();
    let error = |layer: usize| figures(&caught, "m")["layers"][layer]["error"].as_f64().unwrap();
    assert!(kl(&caught, "m") > 0.02 && error(1) < 0.01 && error(2) > 0.1, "{}", caught.stdout);
    project.try_build(&["m"]).exits(1).says("above `eval.max_kl`");
}

#[test]
fn a_text_that_is_of_no_use_is_refused_before_any_compile() {
    let project = project("");
    run(&project, "eval m").exits(2).says("no text to measure m on");
    run(&project, "eval m --text absent.txt").exits(2).says("cannot read the text absent.txt");
    for (file, bytes, message) in [
        ("a.txt", &b" \n"[..], "a.txt: it is empty"),
        ("a.txt", b"Hello", "too short to measure on: it has 6 of at least 32 tokens"),
        ("a.txt", b"one\ncaf\xe9", "line 2 is not UTF-8"),
        ("a.jsonl", b"{\"text\": \"a\"}\n\n{\"text\": ", "line 3 is not JSON"),
        ("a.jsonl", b"{\"prompt\": \"a\"}", "line 1 has no `text` or `messages`"),
        ("a.jsonl", b"{\"messages\": [{\"from\": \"human\"}]}", "line 1 lack a `role`"),
    ] {
        project.write(file, bytes);
        let refused = run(&project, &format!("eval m --text {file}")).exits(1).says(message);
        assert!(!refused.stderr.contains(":template"), "{}", refused.stderr);
    }
}

#[test]
fn a_prompt_needs_a_tokenizer_a_template_and_room() {
    let project = project("max_input_length = 24");
    run(&project, "run m").exits(2).says("add --prompt");
    run(&project, "run m --prompt Greetings").exits(2).says("27 tokens, and max_input_length = 24");
    fs::remove_file(project.path("model/chat_template.jinja")).unwrap();
    run(&project, "run m --prompt Hi").exits(2).says("has no chat template").says("--raw");
    project.write("model/tokenizer.json", "{}");
    run(&project, "run m --prompt Hi --raw").exits(1).says("model/tokenizer.json is no tokenizer");
    fs::remove_file(project.path("model/tokenizer.json")).unwrap();
    for line in ["run m --prompt Hi --raw", "eval m --text text.txt"] {
        run(&project, line).exits(2).says("model has no tokenizer.json");
    }
}

#[test]
fn settings_that_cannot_be_measured_are_refused() {
    for (keys, message) in [
        ("eval = { max_kl = 0.1 }", "no text to measure m on"),
        ("eval = { text = 'text.txt', min_top1 = 90 }", "such as 0.9 for 90%"),
        ("eval = { text = 'text.txt', max_kl = 1 }\nonly_mlir = true", "m has no bmodel"),
        (
            "eval = { text = 'text.txt', max_kl = 1 }\nreference = 'deep'",
            "`reference` has 3 layers",
        ),
    ] {
        let project = project(keys);
        Model { layers: 3, ..Model::tiny("llama") }.write(project.path("deep"));
        project.try_build(&["m"]).exits(2).says(message);
    }
}

//! Seeded random checkpoints and adapters give the numbers that transformers and PEFT give.

use mlkiln_testkit::{Project, llama_cpp, tokenizer, upstream};
use serde_json::Value;

const TEXT: &str =
    "The kiln is fired at dawn, and by noon the glaze has run. Nobody opens its door.";
/// How far two perplexities may differ, as a share: in float32, and with the bmodel's 16-bit weights.
const EXACT: f64 = 5e-5;
const ROUNDED: f64 = 1e-2;

#[test]
fn drawn_models_have_the_perplexity_that_transformers_and_peft_give() {
    let count = std::env::var("MLKILN_TEST_CASES").unwrap_or("6".to_owned());
    let project = Project::new("").with_env("MLKILN_PYTHON", "/nonexistent");
    project.write("text.txt", TEXT);
    std::fs::create_dir(project.path("tokenizer")).unwrap();
    tokenizer::write(project.path("tokenizer"));
    let mut python = llama_cpp::python();
    python.args(["-c", include_str!("draw.py"), &count]).current_dir(&project.root);
    let cases: Vec<Value> = serde_json::from_str(&upstream::succeed(&mut python)).unwrap();

    let mut tables = String::new();
    for (at, case) in cases.iter().enumerate() {
        let mode = if case["dtype"] == "float16" { "f16" } else { "bf16" };
        let adapter =
            if case["adapter"].is_null() { "false".into() } else { format!("'{at}/adapter'") };
        tables += &format!(
            "[llm.m{at}]\nmodel = '{at}/model'\nadapter = {adapter}\nseq_length = 32\nquantize = '{mode}'\n\
             runtime = 'own'\neval = {{ text = 'text.txt', tokens = 64 }}\n"
        );
    }
    project.write("Build.toml", tables);
    let errors = |figures: &Value, at: usize| {
        ["reference_perplexity", "perplexity"].map(|name| {
            let ours = figures["targets"][format!("m{at}")][name].as_f64().unwrap();
            (ours / cases[at]["perplexity"].as_f64().unwrap() - 1.0).abs()
        })
    };
    let figures = project.run(&["eval", "--json"]).ok().json();
    for (at, case) in cases.iter().enumerate() {
        let [exact, rounded] = errors(&figures, at);
        assert!(
            exact < EXACT && rounded < ROUNDED,
            "case {at} is off by {exact} and {rounded}: {case}"
        );
    }

    // The check fails for a model whose rope factor is dropped.
    project.edit("0/model/config.json", "\"linear\"", "\"default\"");
    let [exact, _] = errors(&project.run(&["eval", "m0", "--json"]).ok().json(), 0);
    assert!(exact > 10.0 * EXACT, "{exact}");
}

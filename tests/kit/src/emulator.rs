//! Holds estimates and answers against Sophgo's runtime on the emulator.

use serde_json::Value;

use crate::checkpoint::Model;
use crate::{Project, tokenizer};

/// With the start token it has 13 tokens, so an answer of six passes a cache of 16.
const PROMPT: &str = "Hello, world";

/// Asserts that each of the project's `count` targets has an estimate within 2% of its bmodel's
/// size, and within 5% of what Sophgo's runtime allocates for it on the emulator.
pub fn assert_estimates_are_near(project: &Project, count: usize) {
    let estimated = project.run(&["estimate", "--json"]).ok().json();
    let measured = project.run(&["estimate", "--emulator", "--json"]).ok().json();
    let targets = measured["targets"].as_object().expect("the answer has targets");
    assert_eq!(targets.len(), count);
    for (name, figures) in targets {
        for (field, tolerance) in [("bmodel_bytes", 0.02), ("device_bytes", 0.05)] {
            let [expected, found] = [&estimated["targets"][name], figures]
                .map(|figures| figures[field].as_f64().expect("a size is a number"));
            let error = expected / found - 1.0;
            println!(
                "{name}: {field} is {found}, and its estimate is off by {:+.1}%",
                100.0 * error
            );
            assert!(error.abs() < tolerance, "{name}: {field} is {found}, not {expected}");
        }
    }
}

/// Asserts that `model`, built with `keys` and a `seq_length` of 32, gives the same six tokens on the
/// emulator as in the interpreter.
pub fn assert_same_tokens(model: &Model, keys: &str) {
    let project = Project::new(&format!("[llm.m]\nmodel = 'model'\nseq_length = 32\n{keys}\n"));
    model.write(project.path("model"));
    tokenizer::write(project.path("model"));
    let tokens = |prompt: &str, flags: &[&str]| -> Value {
        let arguments = ["run", "m", "--raw", "--json", "--max-tokens", "6", "--prompt", prompt];
        project.run(&[&arguments[..], flags].concat()).ok().json()["tokens"].clone()
    };
    let interpreted = tokens(PROMPT, &[]);
    assert_eq!(interpreted.as_array().map(Vec::len), Some(6), "{keys}");
    // The answer depends on the prompt's start, so a wrong cache would show.
    assert_ne!(tokens(&PROMPT.replace("Hello", "Salut"), &[]), interpreted, "{keys}");
    assert_eq!(tokens(PROMPT, &["--emulator"]), interpreted, "{keys}");
}

//! transformers as the judge of `mlkiln eval` and `mlkiln run`.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::repository;
use crate::upstream::{command, succeed};

/// Some pages of prose that every checkout has.
pub fn manual() -> String {
    let read = |page| fs::read_to_string(repository().join("docs").join(page)).expect(page);
    ["architecture.md", "linking.md"].map(read).concat()
}

/// The answers of tests/kit/src/judge.py to `questions`, whose paths start from `folder`.
pub fn by_transformers(folder: &Path, questions: &[Value]) -> Vec<Value> {
    let mut python = command("python");
    python.arg(repository().join("tests/kit/src/judge.py")).arg(json!(questions).to_string());
    let printed = succeed(python.current_dir(folder));
    let last = printed.lines().last().expect("it prints its answers");
    serde_json::from_str(last).expect("its answers are JSON")
}

/// Asserts that each figure of `eval` is within this `share` of the `expected` one.
#[track_caller]
pub fn assert_close(found: &Value, expected: &Value, share: f64) {
    assert_eq!(found["tokens"], expected["tokens"]);
    for name in ["kl", "top1", "perplexity", "reference_perplexity"] {
        let [ours, theirs] = [found, expected].map(|figures| figures[name].as_f64().expect(name));
        assert!(
            (ours / theirs - 1.0).abs() < share,
            "{name} is {ours}, but {theirs} in transformers"
        );
    }
}

//! `eval` and `run` agree with transformers.

use mlkiln_testkit::checkpoint::Model;
use mlkiln_testkit::judge::{assert_close, by_transformers, manual};
use mlkiln_testkit::{Project, tokenizer};
use serde_json::json;

const PROMPT: &str = "Why is a kiln hot?";

#[test]
fn figures_and_answers_are_those_of_transformers() {
    let project = Project::new(
        "[defaults.llm]\nseq_length = 64\nmax_input_length = 48\n\
         eval = { text = 'text.txt', tokens = 300 }\n\
         [llm.biased]\nmodel = 'qwen2'\nquantize = 'w4bf16'\n\
         [llm.normed]\nmodel = 'qwen3'\nquantize = 'bf16'\n",
    );
    project.write("text.txt", manual());
    for family in ["qwen2", "qwen3"] {
        Model { tied: family == "qwen2", ..Model::tiny(family) }.write(project.path(family));
        tokenizer::write(project.path(family));
    }
    let measure =
        json!({"model": "qwen2", "text": "text.txt", "tokens": 300, "window": 48, "bits": 4});
    let ask = json!({"model": "qwen3", "prompt": PROMPT, "max_tokens": 24});
    let expected = by_transformers(&project.root, &[measure, ask]);

    let found = project.run(&["eval", "biased", "--json"]).ok().json();
    assert_close(&found["targets"]["biased"], &expected[0], 0.005);
    let answer =
        project.run(&["run", "normed", "--prompt", PROMPT, "--max-tokens", "24", "--json"]);
    assert_eq!(answer.ok().json(), expected[1]);
}

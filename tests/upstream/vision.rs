//! Qwen's vision models are the same as upstream's, and compute what transformers computes.

use mlkiln_testkit::checkpoint::vision::VisionModel;
use mlkiln_testkit::checkpoint::{Format, Model};
use mlkiln_testkit::judge::{assert_close, by_transformers, manual};
use mlkiln_testkit::{Project, tokenizer};
use serde_json::json;

use crate::llm::same_as_upstream;

fn packed(family: &str, format: Format) -> VisionModel {
    let tiny = VisionModel::tiny(family);
    VisionModel { language: Model { format, layers: 1, ..tiny.language }, ..tiny }
}

/// With 1,280 patches in float16, a correctly rounded sine would give other rotary tables.
#[test]
fn qwen2_5_vl_from_awq_with_sampling() {
    same_as_upstream(
        packed("qwen2_5_vl", Format::Awq).checkpoint(),
        json!({"seq_length": 128, "max_input_length": 64, "max_pixels": "448,560", "do_sample": true}),
    );
}

#[test]
fn qwen3_vl_from_gptq_with_a_history_on_bm1688() {
    same_as_upstream(
        packed("qwen3_vl", Format::Gptq { bits: 4 }).checkpoint(),
        json!({"seq_length": 128, "max_pixels": "128,128", "chip": "bm1688", "use_history_kv": true, "chunk_length": 64}),
    );
}

#[test]
fn the_language_halves_measure_as_in_transformers() {
    let project = Project::new(
        "[defaults.llm]\nseq_length = 64\nmax_input_length = 48\neval = { text = 'text.txt', tokens = 2000 }\n\
         [llm.qwen2_5_vl]\nmodel = 'qwen2_5_vl'\nquantize = 'w4bf16'\nmax_pixels = [56, 56]\n\
         [llm.qwen3_vl]\nmodel = 'qwen3_vl'\nquantize = 'w4bf16'\nmax_pixels = [64, 64]\n",
    );
    project.write("text.txt", manual());
    let families = ["qwen2_5_vl", "qwen3_vl"];
    for family in families {
        let mut checkpoint = VisionModel::tiny(family).checkpoint();
        // What is left out has the family's own default.
        let nested = checkpoint.config.get("text_config").is_some();
        let language =
            if nested { &mut checkpoint.config["text_config"] } else { &mut checkpoint.config };
        language
            .as_object_mut()
            .unwrap()
            .retain(|key, _| key != "rope_theta" && key != "rms_norm_eps");
        checkpoint.write(project.path(family));
        tokenizer::write(project.path(family));
    }
    let measure = |model| json!({"model": model, "text": "text.txt", "tokens": 2000, "window": 48, "bits": 4});
    let expected = by_transformers(&project.root, &families.map(measure));
    let found = project.run(&["eval", "--json"]).ok().json();
    for (family, expected) in families.iter().zip(&expected) {
        assert_close(&found["targets"][family], expected, 0.005);
    }
}

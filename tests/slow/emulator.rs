//! Estimates and answers against the emulator, over chips, modes, lengths and shapes.

use mlkiln_testkit::checkpoint::Model;
use mlkiln_testkit::{Project, emulator};

const CHIPS: &[&str] = &["bm1684x", "bm1688", "cv186x", "bm1684x2"];

#[test]
fn static_nets_give_the_same_tokens_on_bm1684x() {
    let model = Model { dtype: "float16", ..Model::tiny("qwen3") };
    emulator::assert_same_tokens(&model, "quantize = 'w4f16'\nmax_input_length = 16");
}

#[test]
fn a_prompt_in_chunks_gives_the_same_tokens_on_bm1684x() {
    let model = Model { dtype: "float16", ..Model::tiny("qwen3") };
    emulator::assert_same_tokens(&model, "quantize = 'f16'\nuse_history_kv = true");
}

#[test]
fn bf16_gives_the_same_tokens_on_cv186x() {
    let model = Model { layers: 1, ..Model::tiny("llama") };
    emulator::assert_same_tokens(&model, "quantize = 'w4bf16'\nchip = 'cv186x'");
}

#[test]
fn sizes_and_memory_are_near_over_chips_modes_and_lengths() {
    let tiny = Model { layers: 4, ..Model::tiny("qwen2") };
    let smollm2 =
        Model { layers: 8, hidden: 576, ffn: 1536, heads: 9, kv_heads: 3, ..tiny.clone() };
    let qwen3 =
        Model { hidden: 1024, ffn: 3072, heads: 16, kv_heads: 8, head_dim: 128, ..tiny.clone() };
    let models =
        [("tiny", tiny), ("smollm2", smollm2), ("qwen3", Model { family: "qwen3", ..qwen3 })];
    let settings = [
        "seq_length = 256\nquantize = 'bf16'",
        "seq_length = 2048\nquantize = 'w4bf16'",
        "seq_length = 1024\nquantize = 'w8bf16'\ndynamic = true\nchunk_length = 256\ndo_sample = true",
    ];
    let project = Project::new("");
    let mut targets = Vec::new();
    for (name, model) in models {
        model.write(project.path(name));
        for chip in if name == "tiny" { CHIPS } else { &CHIPS[..2] } {
            for (number, keys) in settings.iter().enumerate() {
                targets.push(format!(
                    "[llm.{name}-{chip}-{number}]\nmodel = '{name}'\nchip = '{chip}'\n{keys}\n"
                ));
            }
        }
    }
    project.write("Build.toml", targets.concat());
    emulator::assert_estimates_are_near(&project, targets.len());
}

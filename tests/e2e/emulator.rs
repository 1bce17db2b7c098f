//! `mlkiln run --emulator`: the bmodel's own commands give the tokens that the interpreter gives.

use mlkiln_testkit::checkpoint::Model;
use mlkiln_testkit::emulator::assert_same_tokens;
use mlkiln_testkit::{Project, tokenizer};

/// float16 rounds less than bfloat16, so it seldom swaps two close candidates.
fn model() -> Model {
    Model { dtype: "float16", ..Model::tiny("qwen3") }
}

#[test]
fn static_nets_give_the_same_tokens_on_two_cores() {
    assert_same_tokens(&model(), "quantize = 'w4f16'\nchip = 'bm1688'\nmax_input_length = 16");
}

#[test]
fn a_net_ends_on_all_four_cores_before_the_next_starts() {
    assert_same_tokens(&model(), "quantize = 'w4f16'\nchip = 'bm1684x2'");
}

#[test]
fn a_prompt_in_chunks_with_the_embedding_on_disk_gives_the_same_tokens() {
    let keys = "quantize = 'w8f16'\nchip = 'bm1688'\nuse_history_kv = true\ndo_sample = true\n\
                embedding_disk = true\nruntime = 'own'";
    assert_same_tokens(&model(), keys);
}

#[test]
fn dynamic_nets_and_decode_stages_give_the_same_tokens_on_bm1684x() {
    // This chip's emulator is the slowest, so it gets one layer.
    let model = Model { layers: 1, ..Model::tiny("llama") };
    assert_same_tokens(&model, "quantize = 'bf16'\ndynamic = true\nchunk_length = 16");
}

#[test]
fn what_the_emulator_cannot_run_is_refused_before_any_compile() {
    for (keys, cause) in
        [("chip = 'bm1690'", "a runtime of its own"), ("num_device = 2", "a single device")]
    {
        let target = "[llm.m]\nmodel = 'model'\nseq_length = 32\nquantize = 'f16'\nruntime = 'own'";
        let project = Project::new(&format!("{target}\n{keys}"));
        model().write(project.path("model"));
        tokenizer::write(project.path("model"));
        let run = project.run(&["run", "m", "--prompt", "a", "--raw", "--emulator"]).says(cause);
        assert!(run.status != 0 && !run.stderr.contains("Compil"), "{}", run.stderr);
    }
}

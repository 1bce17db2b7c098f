//! Checkpoints in their published layouts. tests/slow has all families, on the emulator too.

use mlkiln_testkit::published::Published;

#[test]
fn gemma_and_chatglm_give_the_numbers_of_transformers_or_are_refused_by_name() {
    let built = ["gemma3", "gemma3_text_spoiled", "gemma4", "chatglm"];
    let refused = ["gemma3_window", "gemma4_31b", "chatglm2_32k", "qwen3_moe_in_4_bits"];
    Published::write(&[built, refused].concat()).build();
}

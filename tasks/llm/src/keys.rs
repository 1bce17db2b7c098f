//! The keys of `[llm.NAME]`: `llm_convert.py`'s long flags with its defaults, then mlkiln's own.

use mlkiln_plan::Fallback::{Integer, Text, True};
use mlkiln_plan::{Setting, Type};

/// Far above any length that fits a device.
const MAX_TOKENS: u64 = 1 << 22;
const LENGTH: Type = Type::Integer(0, MAX_TOKENS);
const CHIPS: Type = Type::Choice(&["bm1684x", "bm1688", "cv186x", "bm1690", "bm1684x2"]);
const MODES: Type =
    Type::Choice(&["auto", "bf16", "w8bf16", "w4bf16", "f16", "w8f16", "w4f16", "f32"]);
const PIECE_MODES: Type =
    Type::Map(&Type::Choice(&["bf16", "w8bf16", "w4bf16", "f16", "w8f16", "w4f16"]));

/// Far above the tokens that a measurement needs.
pub const MAX_EVAL_TOKENS: u64 = 1 << 24;
const EVAL: Type = Type::Table(&[
    Setting::new(
        "text",
        Type::Path,
        "A plain text, or .jsonl with `text` or `messages` in each line.",
    ),
    Setting::new(
        "tokens",
        Type::Integer(2, MAX_EVAL_TOKENS),
        "How many of its first tokens to use.",
    )
    .or(Integer(2048)),
    Setting::new(
        "max_kl",
        Type::Float,
        "Deliver only a model whose KL from the checkpoint is at most this.",
    ),
    Setting::new(
        "min_top1",
        Type::Float,
        "Deliver only a model that prefers the checkpoint's token at least this often.",
    ),
]);

const fn flag(name: &'static str, about: &'static str) -> Setting {
    Setting::new(name, Type::Flag, about)
}

const fn refused(name: &'static str, advice: &'static str) -> Setting {
    Setting::new(name, Type::Refused(advice), advice)
}

pub const KEYS: &[Setting] = &[
    Setting::new("model", Type::Path, "A folder in the Hugging Face layout or a .gguf file: local, another target's output, or hf:ORG/NAME[/PATH][@REV].").required(),
    Setting::new("seq_length", Type::Integer(1, MAX_TOKENS), "The most tokens of a conversation.").required(),
    Setting::new("quantize", MODES, "The number formats; auto follows a pre-quantised checkpoint.").or(Text("auto")),
    Setting::new("q_group_size", Type::Integer(0, 1 << 24), "How many inputs share a scale; 0 for a whole row.").or(Integer(64)),
    flag("symmetric", "Quantise around zero."),
    Setting::new("chip", CHIPS, "The processor.").or(Text("bm1684x")),
    Setting::new("num_core", Type::Integer(0, 64), "How many of the chip's cores to use; 0 for all.").or(Integer(0)),
    Setting::new("num_device", Type::Integer(1, 1024), "How many devices run the model.").or(Integer(1)),
    Setting::new("distribute_strategy", Type::Choice(&["tp", "pp"]), "Put every net on all devices (tp), or give each device some layers (pp).").or(Text("tp")),
    Setting::new("max_input_length", LENGTH, "The most tokens of a prompt; 0 for seq_length.").or(Integer(0)),
    flag("dynamic", "Let a short prompt take less time than the longest."),
    flag("use_history_kv", "Add nets that read a prompt in chunks, after cached tokens. Implies dynamic."),
    Setting::new("chunk_length", LENGTH, "The shortest decode stage, and the chunk of use_history_kv; 0 for none, or for seq_length / 4 with use_history_kv.").or(Integer(0)),
    flag("do_sample", "Make lm_head give logits, and add greedy_head and sample_head."),
    flag("embedding_disk", "Leave the embedding to the host, as config/embedding.bin."),
    Setting::new("lora_max_rank", Type::Integer(0, 4096), "Make room for LoRA adapters up to this rank; 0 for none.").or(Integer(0)),
    Setting::new("batch", Type::Integer(1, 4096), "How many conversations are decoded at once.").or(Integer(1)),
    Setting::new("max_pixels", Type::Pair, "The largest image of a vision model, as width and height."),
    Setting::new("audio_length", LENGTH, "The length of an audio model's input; 0 for the family's default.").or(Integer(0)),
    Setting::new("mmproj", Type::Path, "The vision half of a GGUF model, if it is not the only mmproj*.gguf beside it."),
    flag("only_mlir", "Deliver the MLIR of the ends and of the first layer, and no bmodel."),
    flag("rvti", "Accepted as llm_convert.py accepts it; it changes no language model."),
    flag("gen_test_input", "Accepted; `mlkiln verify` is what runs pieces on the emulator."),
    Setting::new("processor", CHIPS, "Another name for chip."),
    flag("use_block_with_kv", "Another name for use_history_kv."),
    Setting::new("calibration_text", Type::Path, "A plain or .jsonl text like the model's prompts and answers, on which better codes are chosen."),
    Setting::new("calibration_tokens", Type::Integer(128, 1 << 20), "How many tokens to calibrate on, in windows spread over all of calibration_text.").or(Integer(16_384)),
    Setting::new("quantize_pieces", PIECE_MODES, "Another mode for lm_head or for some layers, by name or pattern."),
    flag("link", "Link weights into compiled templates; false compiles every piece.").or(True),
    Setting::new("allow_unread", Type::List(&Type::Text), "Tensors that may go unused, where * stands for any text."),
    Setting::new("adapter", Type::Either(&[Type::Path, Type::Flag]), "A PEFT adapter's folder, which is merged into the weights; false leaves out one that lies in the model's folder."),
    Setting::new("frontend", Type::Choice(&["auto", "native", "upstream"]), "Which converter writes the MLIR: the Rust one, upstream's, or the first that can.").or(Text("auto")),
    Setting::new("eval", EVAL, "The text that `mlkiln eval` measures on, and limits that `build` then holds the model to."),
    Setting::new("reference", Type::Path, "The float checkpoint to measure a pre-quantised or GGUF model against."),
    flag("trust_remote_code", "Let upstream's converter run code that is shipped in the checkpoint."),
    mlkiln_tpu::device::MAX_DEVICE_MEMORY,
    Setting::new("runtime", Type::Choice(crate::runtime::programs::NAMES), "The demo program of Sophgo's that must be able to run the model, or own for any other program."),
    refused("dynamic_vit", "it is deprecated: a vision tower is always dynamic now, so remove it"),
    refused("input_length_list", "it is deprecated: write `dynamic = true`, which serves every input length"),
    refused("max_prefill_kv_length", "tpu_mlir has dropped it: write `use_history_kv = true`, whose history is as long as `seq_length`, and give a prompt's chunks with `chunk_length`"),
    refused("share_prompt", "tpu_mlir has dropped it: write `use_history_kv = true`, with which the runtime can keep a prompt's keys and values"),
    refused("qwen_asr", "tpu_mlir has dropped it: the family is read from config.json, so remove it"),
    refused("model_path", "write `model`"),
    refused("out_dir", "outputs go to out/NAME/ beside Build.toml"),
    refused("again", "every build resumes where the last one stopped, so remove it"),
    refused("dry_run", "run `mlkiln explain` to see what a build would do"),
    refused("debug", "write `only_mlir = true` to see the MLIR; a failed piece keeps its log"),
];

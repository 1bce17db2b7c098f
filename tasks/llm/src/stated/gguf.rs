//! The keys of a GGUF file's metadata that describe its language model, without their leading
//! `ARCHITECTURE.`.

use anyhow::{Result, ensure};
use mlkiln_gguf::Header;
use serde_json::{Map, Value};

use super::table::Table;
use super::table::Treatment::{CarriedOut, Harmless, Only};

const METADATA: Table = Table {
    rows: &[
        (
            CarriedOut,
            "block_count embedding_length feed_forward_length vocab_size attention.head_count
             attention.head_count_kv attention.key_length attention.value_length
             attention.layer_norm_rms_epsilon attention.sliding_window rope.dimension_count
             rope.dimension_sections rope.freq_base rope.scale_linear rope.scaling.factor
             context_length rope.scaling.original_context_length",
        ),
        (Harmless, "rope.scaling.finetuned"),
        (Only(&["none", "linear", "yarn"]), "rope.scaling.type"),
        (Only(&["32"]), "rope.scaling.yarn_beta_fast"),
        (Only(&["1"]), "rope.scaling.yarn_beta_slow"),
        (Only(&["10000"]), "rope.freq_base_swa"),
        (Only(&["true"]), "attention.causal"),
        (Only(&["0"]), "attention.max_alibi_bias attention.clamp_kqv attention.scale"),
        (Only(&["1"]), "rope.scaling.attn_factor embedding_scale residual_scale logit_scale"),
    ],
    is_unknown_refused: |key| key.starts_with("rope."),
};

/// The architectures whose converters rotate every value of a head.
const WHOLLY_ROTATED: &[&str] = &["llama", "qwen2", "qwen3"];
/// The number of key and value heads that upstream takes if the file states none.
const ASSUMED_KV_HEADS: u64 = 8;

/// How many tokens some layer looks back, if that is limited. Of the architectures that can be
/// converted, llama.cpp gives only gemma's a window.
pub fn window(header: &Header) -> Option<u64> {
    let architecture = Some(header.architecture()).filter(|name| name.starts_with("gemma"))?;
    header.get(&format!("{architecture}.attention.sliding_window"))?.parse().ok()
}

/// Checks the metadata of a model that will run on up to `seq_length` tokens, through the Rust front
/// end or the bridge.
pub fn check(header: &Header, seq_length: u64, is_native: bool) -> Result<()> {
    let architecture = header.architecture();
    let own = |(key, values): (&String, &Vec<String>)| {
        let key = key.strip_prefix(architecture)?.strip_prefix('.')?;
        Some((key.to_owned(), Value::from(values.join(","))))
    };
    let stated: Map<_, _> = header.metadata.iter().filter_map(own).collect();
    METADATA.check(&stated)?;

    let number = |key: &str| stated.get(key)?.as_str()?.parse::<u64>().ok();
    let heads = number("attention.head_count");
    ensure!(
        is_native || stated.get("rope.scaling.type").is_none_or(|kind| kind != "yarn"),
        "`rope.scaling.type` is yarn, which only the Rust front end carries out; use a file that it reads"
    );
    ensure!(
        !WHOLLY_ROTATED.contains(&architecture) || number("expert_count") <= Some(0),
        "`expert_count` is not supported for the architecture {architecture}; use a model without experts"
    );
    ensure!(
        is_native
            || stated.contains_key("attention.head_count_kv")
            || heads.is_none_or(|heads| heads == ASSUMED_KV_HEADS),
        "`attention.head_count_kv` is missing; convert the model again with llama.cpp"
    );
    let head_dim =
        number("attention.key_length").or_else(|| number("embedding_length")?.checked_div(heads?));
    if let (Some(rotated), Some(head_dim)) = (number("rope.dimension_count"), head_dim) {
        ensure!(
            rotated == head_dim || !WHOLLY_ROTATED.contains(&architecture),
            "`rope.dimension_count` is {rotated}, and only the {head_dim} of a whole head is supported"
        );
    }
    if let Some(window) = window(header) {
        ensure!(
            !(1..seq_length).contains(&window),
            "`attention.sliding_window` is {window}, and the compiler has no sliding window; use a \
             seq_length of at most {window}"
        );
    }
    Ok(())
}

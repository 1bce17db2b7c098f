//! The model families that the Rust front end knows, as a table of weight roles.

/// Where a family keeps each of its weights. Paths leave out the final `.weight` or `.bias`.
#[derive(Debug)]
pub struct Family {
    /// `model_type` in config.json.
    pub model_type: &'static str,
    pub embedding: &'static str,
    pub lm_head: &'static str,
    pub final_norm: &'static str,
    /// The start of the layers' paths. A layer's weight is at `LAYERS.N.ROLE`.
    pub layers: &'static str,
    pub attention_norm: &'static str,
    pub query: &'static str,
    pub key: &'static str,
    pub value: &'static str,
    pub output: &'static str,
    /// Norms over each query head and each key head.
    pub head_norms: Option<[&'static str; 2]>,
    pub mlp_norm: &'static str,
    pub gate: &'static str,
    pub up: &'static str,
    pub down: &'static str,
    /// Whether query, key and value have a bias whatever config.json says.
    pub always_biased: bool,
    /// Which of `attention_bias` and `mlp_bias` the family's class reads.
    pub bias_keys: &'static [&'static str],
    /// `max_position_embeddings`, if config.json has none.
    pub default_context: u64,
    /// `head_dim`, if config.json has none and it is not a head's share of the hidden state.
    pub default_head_dim: Option<u64>,
    /// Which layers attend through `sliding_window`.
    pub windowed: Windowed,
}

/// Which of a family's layers attend through a sliding window.
#[derive(Clone, Copy, Debug)]
pub enum Windowed {
    Never,
    Always,
    /// With `use_sliding_window`, those that `layer_types` or `max_window_layers` picks.
    IfAsked,
}

const LLAMA: Family = Family {
    model_type: "llama",
    embedding: "model.embed_tokens",
    lm_head: "lm_head",
    final_norm: "model.norm",
    layers: "model.layers",
    attention_norm: "input_layernorm",
    query: "self_attn.q_proj",
    key: "self_attn.k_proj",
    value: "self_attn.v_proj",
    output: "self_attn.o_proj",
    head_norms: None,
    mlp_norm: "post_attention_layernorm",
    gate: "mlp.gate_proj",
    up: "mlp.up_proj",
    down: "mlp.down_proj",
    always_biased: false,
    bias_keys: &["attention_bias", "mlp_bias"],
    default_context: 2048,
    default_head_dim: None,
    windowed: Windowed::Never,
};

const QWEN: Family = Family { default_context: 32_768, windowed: Windowed::IfAsked, ..LLAMA };

/// Every family of the Rust front end.
pub const FAMILIES: &[Family] = &[
    LLAMA,
    Family {
        model_type: "mistral",
        default_context: 131_072,
        bias_keys: &[],
        windowed: Windowed::Always,
        ..LLAMA
    },
    Family { model_type: "qwen2", always_biased: true, bias_keys: &[], ..QWEN },
    Family {
        model_type: "qwen3",
        head_norms: Some(["self_attn.q_norm", "self_attn.k_norm"]),
        default_head_dim: Some(128),
        bias_keys: &["attention_bias"],
        ..QWEN
    },
];

impl Family {
    /// The row for a `model_type`.
    pub fn find(model_type: &str) -> Option<&'static Self> {
        FAMILIES.iter().find(|family| family.model_type == model_type)
    }
}

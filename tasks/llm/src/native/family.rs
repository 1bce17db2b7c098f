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
    /// The vision tower, if the family has one.
    pub vision: Option<&'static Vision>,
}

/// What a family with a vision tower has besides.
#[derive(Debug)]
pub struct Vision {
    pub design: Design,
    /// The start of the tower's paths.
    pub path: &'static str,
    /// transformers' defaults for the language half, as a JSON object.
    pub language_defaults: &'static str,
    /// transformers' defaults for `vision_config`, as a JSON object.
    pub tower_defaults: &'static str,
    /// `mrope_section`, if config.json has none.
    pub default_sections: [u64; 3],
}

/// How a vision model is built.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Design {
    /// RMS norms, a gated MLP and attention in windows. The rotary frequencies are shared out in runs.
    Qwen2_5,
    /// Layer norms, learnt positions and a deepstack. The rotary frequencies are shared out in turn.
    Qwen3,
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
    vision: None,
};

const QWEN: Family = Family { default_context: 32_768, ..LLAMA };

const QWEN2: Family = Family { model_type: "qwen2", always_biased: true, bias_keys: &[], ..QWEN };

const QWEN3: Family = Family {
    model_type: "qwen3",
    head_norms: Some(["self_attn.q_norm", "self_attn.k_norm"]),
    default_head_dim: Some(128),
    bias_keys: &["attention_bias"],
    ..QWEN
};

const QWEN2_5_VISION: Vision = Vision {
    design: Design::Qwen2_5,
    path: "visual",
    language_defaults: r#"{
        "vocab_size": 152064, "hidden_size": 8192, "intermediate_size": 29568, "num_hidden_layers": 80,
        "num_attention_heads": 64, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
        "max_window_layers": 80
    }"#,
    tower_defaults: r#"{
        "depth": 32, "hidden_size": 3584, "intermediate_size": 3420, "num_heads": 16, "hidden_act": "silu",
        "in_channels": 3, "patch_size": 14, "temporal_patch_size": 2, "spatial_merge_size": 2,
        "fullatt_block_indexes": [7, 15, 23, 31]
    }"#,
    default_sections: [16, 24, 24],
};

const QWEN3_VISION: Vision = Vision {
    design: Design::Qwen3,
    path: "model.visual",
    language_defaults: r#"{
        "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 32, "rope_theta": 5e5
    }"#,
    tower_defaults: r#"{
        "depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16,
        "hidden_act": "gelu_pytorch_tanh", "in_channels": 3, "patch_size": 16, "temporal_patch_size": 2,
        "spatial_merge_size": 2, "num_position_embeddings": 2304, "deepstack_visual_indexes": [8, 16, 24]
    }"#,
    default_sections: [24, 20, 20],
};

/// Every family of the Rust front end.
pub const FAMILIES: &[Family] = &[
    LLAMA,
    Family { model_type: "mistral", default_context: 131_072, bias_keys: &[], ..LLAMA },
    QWEN2,
    QWEN3,
    Family { model_type: "qwen2_5_vl", vision: Some(&QWEN2_5_VISION), ..QWEN2 },
    Family {
        model_type: "qwen3_vl",
        embedding: "model.language_model.embed_tokens",
        final_norm: "model.language_model.norm",
        layers: "model.language_model.layers",
        default_context: 128_000,
        vision: Some(&QWEN3_VISION),
        ..QWEN3
    },
];

impl Family {
    /// The row for a `model_type`.
    pub fn find(model_type: &str) -> Option<&'static Self> {
        FAMILIES.iter().find(|family| family.model_type == model_type)
    }
}

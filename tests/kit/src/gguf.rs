//! GGUF files of the seeded random checkpoints, laid out as llama.cpp lays them out.

use std::collections::BTreeMap;

use half::bf16;
use serde_json::{Value, json};

use crate::checkpoint::Model;

/// How the names of transformers become llama.cpp's, in this order.
const RENAMED: &[(&str, &str)] = &[
    ("model.embed_tokens", "token_embd"),
    ("lm_head", "output"),
    ("model.norm", "output_norm"),
    ("model.layers", "blk"),
    ("post_attention_layernorm", "ffn_norm"),
    ("input_layernorm", "attn_norm"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.", "attn_"),
    ("mlp.", "ffn_"),
    ("_proj", ""),
];

/// The contents of a file, to be changed freely before it is written.
#[derive(Clone, Default)]
pub struct Gguf {
    /// Whole numbers are written in 32 bits, and others as float32.
    pub metadata: BTreeMap<String, Value>,
    /// The tensors by name.
    pub tensors: BTreeMap<String, Tensor>,
}

/// One tensor of a [`Gguf`].
#[derive(Clone)]
pub struct Tensor {
    /// The dimensions, with the length of a row last.
    pub shape: Vec<usize>,
    /// The number of its type: 0 for float32.
    pub kind: u32,
    /// The stored bytes.
    pub bytes: Vec<u8>,
}

impl Gguf {
    /// A bfloat16 `model` in float32.
    pub fn of(model: &Model) -> Self {
        let checkpoint = model.checkpoint();
        let mut gguf = Self::default();
        for (name, tensor) in &checkpoint.tensors {
            let halves = checkpoint.bytes(name);
            let values =
                halves.as_chunks().0.iter().map(|half| bf16::from_le_bytes(*half).to_f32());
            let mut bytes: Vec<u8> = values.flat_map(f32::to_le_bytes).collect();
            if model.family == "llama" && (name.contains("q_proj") || name.contains("k_proj")) {
                let rows: Vec<_> = bytes.chunks(bytes.len() / tensor.shape[0]).collect();
                let head = model.head_dim;
                let row = |at: usize| rows[at / head * head + at % head / 2 + at % 2 * head / 2];
                bytes = (0..rows.len()).map(row).collect::<Vec<_>>().concat();
            }
            let name = RENAMED.iter().fold(name.clone(), |name, (from, to)| name.replace(from, to));
            gguf.tensors.insert(name, Tensor { shape: tensor.shape.clone(), kind: 0, bytes });
        }
        let tokens: Vec<_> = (0..model.vocab).map(|id| format!("t{id}")).collect();
        for (key, value) in [
            ("general.architecture", json!(model.family)),
            (".block_count", json!(model.layers)),
            (".context_length", json!(1024)),
            (".embedding_length", json!(model.hidden)),
            (".feed_forward_length", json!(model.ffn)),
            (".attention.head_count", json!(model.heads)),
            (".attention.head_count_kv", json!(model.kv_heads)),
            (".attention.key_length", json!(model.head_dim)),
            (".attention.layer_norm_rms_epsilon", json!(1e-6)),
            ("tokenizer.ggml.model", json!("gpt2")),
            ("tokenizer.ggml.tokens", json!(tokens)),
            ("tokenizer.ggml.merges", json!(["t 1"])),
            ("tokenizer.ggml.eos_token_id", json!(2)),
            ("tokenizer.chat_template", json!("{{ messages }}")),
        ] {
            gguf = gguf.with(key, value);
        }
        gguf
    }

    /// The file with this key. One that starts with a dot follows the architecture's name.
    pub fn with(mut self, key: &str, value: Value) -> Self {
        let architecture = self.metadata.get("general.architecture").and_then(Value::as_str);
        let start = architecture.filter(|_| key.starts_with('.')).unwrap_or_default();
        self.metadata.insert(format!("{start}{key}"), value);
        self
    }

    /// The file's bytes.
    pub fn bytes(&self) -> Vec<u8> {
        let long = |number: usize| (number as u64).to_le_bytes();
        let mut head =
            [&b"GGUF\x03\0\0\0"[..], &long(self.tensors.len()), &long(self.metadata.len())]
                .concat();
        for (key, value) in &self.metadata {
            let (kind, bytes) = encode(value);
            head.extend([encode(&json!(key)).1, kind.to_le_bytes().into(), bytes].concat());
        }
        let mut body = Vec::new();
        for (name, Tensor { shape, kind, bytes }) in &self.tensors {
            head.extend(encode(&json!(name)).1);
            head.extend((shape.len() as u32).to_le_bytes());
            head.extend(shape.iter().rev().flat_map(|&size| long(size)));
            head.extend(kind.to_le_bytes().into_iter().chain(long(body.len())));
            body.extend_from_slice(bytes);
            body.resize(body.len().next_multiple_of(32), 0);
        }
        head.resize(head.len().next_multiple_of(32), 0);
        [head, body].concat()
    }
}

/// The number of a value's type, and its bytes.
fn encode(value: &Value) -> (u32, Vec<u8>) {
    let counted = |count: usize, bytes: &[u8]| [&(count as u64).to_le_bytes(), bytes].concat();
    match value {
        Value::String(text) => (8, counted(text.len(), text.as_bytes())),
        Value::Bool(truth) => (7, vec![u8::from(*truth)]),
        Value::Array(items) => {
            let bytes: Vec<_> = items.iter().flat_map(|item| encode(item).1).collect();
            (9, [encode(&items[0]).0.to_le_bytes().into(), counted(items.len(), &bytes)].concat())
        }
        _ => match value.as_u64() {
            Some(whole) => (4, (whole as u32).to_le_bytes().into()),
            None => (6, (value.as_f64().expect("a number") as f32).to_le_bytes().into()),
        },
    }
}

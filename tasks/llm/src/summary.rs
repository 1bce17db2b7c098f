//! What a model says about itself, without Python and without a look at its weights.

use anyhow::{Context, Result};
use mlkiln_checkpoint::json;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::gguf::Gguf;
use crate::{native, stated};

/// The GGUF architectures that are not spelled as their `model_type`.
const ARCHITECTURES: &[(&str, &str)] = &[
    ("qwen3vl", "qwen3_vl"),
    ("qwen2vl", "qwen2_vl"),
    ("qwen2_5vl", "qwen2_5_vl"),
    ("llama3", "llama"),
    ("qwen35", "qwen3_5"),
];

/// A model in a few words. What it does not state is none.
#[derive(Debug, Serialize)]
pub struct Summary {
    /// The model's `model_type`.
    pub family: String,
    /// The type of its float weights.
    pub dtype: Option<String>,
    /// How its matrices are stored, if not as floats.
    pub quantisation: Option<Quantisation>,
    /// The number of blocks.
    pub layers: Option<u64>,
    /// The width of the hidden state.
    pub hidden: Option<u64>,
    /// The number of tokens.
    pub vocab: Option<u64>,
    /// The most tokens that it was trained for.
    pub context: Option<u64>,
    /// How many tokens a layer with a sliding window looks back.
    #[serde(skip)]
    pub window: Option<u64>,
    /// Whether its MLPs are mixtures of experts.
    #[serde(skip)]
    pub has_experts: bool,
}

/// The storage of a pre-quantised model.
#[derive(Debug, Serialize)]
pub struct Quantisation {
    /// `quant_method`, or the commonest type of a GGUF file.
    pub method: String,
    /// The bits of a weight.
    pub bits: Option<u64>,
    /// How many inputs share a scale.
    pub group_size: Option<u64>,
}

impl Summary {
    pub fn of_config(config: &Map<String, Value>) -> Result<Self> {
        let levels: Vec<_> = native::levels(config).collect();
        let find = |keys: &[&str]| {
            let mut values =
                levels.iter().rev().flat_map(|level| keys.iter().filter_map(|key| level.get(*key)));
            values.find(|value| !value.is_null())
        };
        let count = |value: &Value| u64::try_from(json::whole(value)?).ok();
        let number = |keys| count(find(keys)?);
        let quantisation = find(&["quantization_config"]).map(|stated| {
            let group = &stated["config_groups"]["group_0"]["weights"];
            Quantisation {
                method: stated["quant_method"].as_str().unwrap_or("unknown").to_owned(),
                bits: count(&stated["bits"]).or(count(&group["num_bits"])),
                group_size: count(&stated["group_size"]).or(count(&group["group_size"])),
            }
        });
        let family = config.get("model_type").and_then(Value::as_str);
        Ok(Self {
            family: family.context("`model_type` is missing")?.to_owned(),
            dtype: find(&["dtype", "torch_dtype"]).and_then(Value::as_str).map(str::to_owned),
            quantisation,
            layers: number(&["num_hidden_layers", "num_layers", "n_layers"]),
            hidden: number(&["hidden_size", "dim"]),
            vocab: number(&["vocab_size", "padded_vocab_size"]),
            context: number(&["max_position_embeddings", "seq_length"]),
            // A malformed window is refused where the model is checked.
            window: stated::window::of(config).ok().flatten(),
            has_experts: number(&["num_experts", "num_local_experts"]) > Some(1),
        })
    }

    pub fn of_gguf(gguf: &Gguf) -> Self {
        let header = &gguf.header;
        let architecture = header.architecture();
        let spelled = ARCHITECTURES.iter().find(|row| row.0 == architecture).map(|row| row.1);
        let number = |key| header.get(&format!("{architecture}.{key}"))?.parse().ok();
        let commonest = mlkiln_gguf::model::commonest_type(header);
        let bits = commonest.split_once('Q').and_then(|(_, rest)| rest.get(..1)?.parse().ok());
        Self {
            family: if gguf.is_internvl() {
                "internvl_chat"
            } else {
                spelled.unwrap_or(architecture)
            }
            .to_owned(),
            dtype: (commonest == "BF16").then(|| "bfloat16".to_owned()),
            quantisation: bits.map(|bits| Quantisation {
                method: commonest.to_owned(),
                bits: Some(bits),
                group_size: None,
            }),
            layers: number("block_count"),
            hidden: number("embedding_length"),
            vocab: number("vocab_size"),
            context: number("context_length"),
            window: stated::gguf::window(header),
            has_experts: number("expert_count") > Some(1),
        }
    }

    /// The modes that fit a model in the Hugging Face layout, if config.json says enough. A quantised
    /// one has just one.
    pub fn modes(&self) -> Option<Vec<String>> {
        let method = self.quantisation.as_ref().map(|stated| stated.method.as_str());
        let halves: &[&str] = match (method, self.dtype.as_deref()) {
            (Some("awq"), _) => &["f16"],
            (Some("auto-round"), _) | (Some(_), None | Some("float32")) => return None,
            (_, Some("bfloat16")) => &["bf16"],
            (_, Some("float16")) => &["f16"],
            _ => &["bf16", "f16"],
        };
        let widths = match &self.quantisation {
            None => vec![String::new(), "w8".to_owned(), "w4".to_owned()],
            Some(_) if method == Some("fp8") => vec![String::new()],
            Some(stated) => vec![format!("w{}", stated.bits?)],
        };
        Some(
            halves
                .iter()
                .flat_map(|half| widths.iter().map(move |width| format!("{width}{half}")))
                .collect(),
        )
    }

    /// A `quantize` that fits the model: `auto` if it decides that itself, else four bits. Experts in
    /// floats cannot be quantised.
    pub fn suggested_mode(&self, is_gguf: bool) -> String {
        // Only bfloat16 has the range of float32.
        let is_wide = matches!(self.dtype.as_deref(), Some("bfloat16" | "float32"));
        let half = if is_wide { "bf16" } else { "f16" };
        match &self.quantisation {
            Some(_) if !is_gguf => "auto".to_owned(),
            Some(Quantisation { bits: Some(5..), .. }) => format!("w8{half}"),
            None if self.has_experts => half.to_owned(),
            _ => format!("w4{half}"),
        }
    }
}

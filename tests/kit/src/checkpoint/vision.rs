//! Seeded random checkpoints of Qwen's vision models, with the keys and names of the published ones.

use serde_json::{Value, json};

use super::{Checkpoint, Fill, Model};

/// The start of the tower's names in a published Qwen2.5-VL, and in a Qwen3-VL.
const TOWERS: [&str; 2] = ["visual", "model.visual"];

/// What to generate. Start from one of the constructors and change fields.
#[derive(Clone, Debug)]
pub struct VisionModel {
    /// The language half. Its family is `qwen2` for a Qwen2.5-VL, and `qwen3` for a Qwen3-VL.
    pub language: Model,
    /// The number of the tower's blocks.
    pub depth: usize,
    /// The width of the tower's hidden state.
    pub hidden: usize,
    /// The width inside the tower's MLP.
    pub ffn: usize,
    /// The tower's heads.
    pub heads: usize,
    /// `fullatt_block_indexes`, or `deepstack_visual_indexes`.
    pub special_layers: Vec<usize>,
    /// The rows of a Qwen3-VL's table of positions.
    pub learnt_positions: usize,
}

impl VisionModel {
    /// A `qwen2_5_vl` or a `qwen3_vl` with two small layers in each half. As in the published towers,
    /// neither a head nor the MLP is a multiple of 64 wide.
    pub fn tiny(family: &str) -> Self {
        let (language, hidden, layer) =
            if family == "qwen3_vl" { ("qwen3", 144, 0) } else { ("qwen2", 160, 1) };
        Self {
            language: Model::tiny(language),
            depth: 2,
            hidden,
            ffn: 220,
            heads: 2,
            special_layers: vec![layer],
            learnt_positions: 64,
        }
    }

    /// The shape of Qwen2.5-VL-3B-Instruct.
    pub fn qwen2_5_vl_3b() -> Self {
        let language = Model { layers: 36, ffn: 11008, kv_heads: 2, ..published("qwen2") };
        let special_layers = vec![7, 15, 23, 31];
        Self {
            language,
            depth: 32,
            hidden: 1280,
            ffn: 3420,
            heads: 16,
            special_layers,
            learnt_positions: 0,
        }
    }

    /// The shape of Qwen3-VL-2B-Instruct.
    pub fn qwen3_vl_2b() -> Self {
        let language = Model { layers: 28, ffn: 6144, kv_heads: 8, ..published("qwen3") };
        let special_layers = vec![5, 11, 17];
        Self {
            language,
            depth: 24,
            hidden: 1024,
            ffn: 4096,
            heads: 16,
            special_layers,
            learnt_positions: 2304,
        }
    }

    /// The checkpoint, not yet written. The tower is in floats whatever the format.
    pub fn checkpoint(&self) -> Checkpoint {
        let mut out = self.language.checkpoint();
        out.config = self.config(out.config.take());
        if self.is_qwen3() {
            rename(&mut out, "model.", "model.language_model.");
        }
        let mut tower = Tower { model: self, out: &mut out };
        let (hidden, joined, side) = (self.hidden, 4 * self.hidden, self.patch_size());
        tower.add("patch_embed.proj.weight", &[hidden, 3, 2, side, side], 0.0);
        for layer in 0..self.depth {
            let at = |module: &str| format!("blocks.{layer}.{module}");
            tower.norm(&at("norm1"), hidden);
            tower.norm(&at("norm2"), hidden);
            tower.linear(&at("attn.qkv"), 3 * hidden, hidden);
            tower.linear(&at("attn.proj"), hidden, hidden);
            let (widening, narrowing): (&[_], _) = match self.is_qwen3() {
                true => (&["mlp.linear_fc1"], "mlp.linear_fc2"),
                false => (&["mlp.gate_proj", "mlp.up_proj"], "mlp.down_proj"),
            };
            widening.iter().for_each(|module| tower.linear(&at(module), self.ffn, hidden));
            tower.linear(&at(narrowing), hidden, self.ffn);
        }
        if !self.is_qwen3() {
            tower.merger("merger", ["ln_q", "mlp.0", "mlp.2"], hidden);
            return out;
        }
        tower.add("patch_embed.proj.bias", &[hidden], 0.0);
        tower.add("pos_embed.weight", &[self.learnt_positions, hidden], 0.0);
        let modules = ["norm", "linear_fc1", "linear_fc2"];
        tower.merger("merger", modules, hidden);
        for index in 0..self.special_layers.len() {
            tower.merger(&format!("deepstack_merger_list.{index}"), modules, joined);
        }
        out
    }

    fn is_qwen3(&self) -> bool {
        self.language.family == "qwen3"
    }

    fn patch_size(&self) -> usize {
        if self.is_qwen3() { 16 } else { 14 }
    }

    /// A Qwen2.5-VL has the keys of its `language` half at the top, and a Qwen3-VL in `text_config`.
    fn config(&self, mut language: Value) -> Value {
        let keys = language.as_object_mut().expect("a configuration is an object");
        keys.retain(|key, _| !["architectures", "rope_parameters"].contains(&key.as_str()));
        let pairs = self.language.head_dim / 2;
        let mut tower = json!({
            "depth": self.depth, "hidden_size": self.hidden, "intermediate_size": self.ffn,
            "num_heads": self.heads, "out_hidden_size": self.language.hidden,
            "patch_size": self.patch_size(), "spatial_merge_size": 2, "temporal_patch_size": 2,
        });
        if !self.is_qwen3() {
            keys.retain(|key, _| !["dtype", "head_dim"].contains(&key.as_str()));
            let own = json!({
                "hidden_act": "silu", "in_chans": 3, "spatial_patch_size": 14, "window_size": 112,
                "fullatt_block_indexes": self.special_layers, "tokens_per_second": 2,
            });
            extend(&mut tower, own);
            let whole = json!({
                "architectures": ["Qwen2_5_VLForConditionalGeneration"], "model_type": "qwen2_5_vl",
                "torch_dtype": self.language.dtype, "rope_theta": 1e6, "vision_config": tower,
                "rope_scaling": {"type": "mrope", "mrope_section": [pairs / 4, pairs * 3 / 8, pairs * 3 / 8]},
                "sliding_window": 32768, "use_sliding_window": false, "max_window_layers": 70,
            });
            extend(&mut language, whole);
            return language;
        }
        let packing = keys.remove("quantization_config");
        let own = json!({
            "model_type": "qwen3_vl", "hidden_act": "gelu_pytorch_tanh", "in_channels": 3,
            "deepstack_visual_indexes": self.special_layers, "num_position_embeddings": self.learnt_positions,
        });
        extend(&mut tower, own);
        let sections = [pairs * 3 / 8, pairs * 5 / 16, pairs * 5 / 16];
        let own = json!({
            "model_type": "qwen3_vl_text", "attention_bias": false, "rope_theta": 5_000_000,
            "rope_scaling": {"mrope_interleaved": true, "mrope_section": sections, "rope_type": "default"},
        });
        extend(&mut language, own);
        let mut whole = json!({
            "architectures": ["Qwen3VLForConditionalGeneration"], "model_type": "qwen3_vl",
            "text_config": language, "vision_config": tower, "tie_word_embeddings": self.language.tied,
        });
        if let Some(packing) = packing {
            whole["quantization_config"] = packing;
        }
        whole
    }
}

/// What the language halves of Qwen2.5-VL-3B and Qwen3-VL-2B have in common.
fn published(family: &'static str) -> Model {
    Model {
        hidden: 2048,
        heads: 16,
        head_dim: 128,
        vocab: 151_936,
        tied: true,
        ..Model::tiny(family)
    }
}

fn extend(object: &mut Value, more: Value) {
    more.as_object().into_iter().flatten().for_each(|(key, value)| object[key] = value.clone());
}

/// Gives the tensors whose names start with `from` names that start with `to`. Their values stay.
pub fn rename(checkpoint: &mut Checkpoint, from: &str, to: &str) {
    let renamed =
        |name: String| name.strip_prefix(from).map_or(name.clone(), |rest| format!("{to}{rest}"));
    let tensors = std::mem::take(&mut checkpoint.tensors);
    checkpoint.tensors =
        tensors.into_iter().map(|(name, tensor)| (renamed(name), tensor)).collect();
}

/// Adds the tensors of a model's tower to its checkpoint.
struct Tower<'a> {
    model: &'a VisionModel,
    out: &'a mut Checkpoint,
}

impl Tower<'_> {
    fn add(&mut self, name: &str, shape: &[usize], mean: f32) {
        let name = format!("{}.{name}", TOWERS[usize::from(self.model.is_qwen3())]);
        self.out.add(&name, self.model.language.float(), shape, Fill::Around(mean, 0.05));
    }

    fn norm(&mut self, module: &str, width: usize) {
        self.add(&format!("{module}.weight"), &[width], 1.0);
        if self.model.is_qwen3() {
            self.add(&format!("{module}.bias"), &[width], 0.0);
        }
    }

    fn linear(&mut self, module: &str, outputs: usize, inputs: usize) {
        self.add(&format!("{module}.weight"), &[outputs, inputs], 0.0);
        self.add(&format!("{module}.bias"), &[outputs], 0.0);
    }

    fn merger(&mut self, path: &str, [norm, first, second]: [&str; 3], normed: usize) {
        let joined = 4 * self.model.hidden;
        self.norm(&format!("{path}.{norm}"), normed);
        self.linear(&format!("{path}.{first}"), joined, joined);
        self.linear(&format!("{path}.{second}"), self.model.language.hidden, joined);
    }
}

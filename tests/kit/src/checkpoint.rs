//! Seeded random checkpoints, as transformers would save them.
//!
//! A tensor's values depend on its name and the seed alone, so two layers never share bytes and a
//! checkpoint is the same on every machine. Values are made as they are written: a large checkpoint
//! takes the memory of one tensor.

pub mod vision;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufWriter, Read, Seek, SeekFrom, Write};
use std::path::Path;

use half::{bf16, f16};
use serde_json::{Map, Value, json};

/// How the matrices of the blocks are stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    /// In the checkpoint's float type.
    Float,
    /// GPTQ, without reordering.
    Gptq {
        /// 4 or 8.
        bits: usize,
    },
    /// AWQ's `gemm` version.
    Awq,
    /// AutoRound, packed as GPTQ.
    AutoRound,
    /// compressed-tensors, `pack-quantized`.
    Compressed {
        /// 4 or 8.
        bits: usize,
        /// Whether zero points are left out.
        symmetric: bool,
    },
}

/// What to generate. Start from [`Model::tiny`] and change fields.
#[derive(Clone, Debug)]
pub struct Model {
    /// `llama`, `qwen2` or `qwen3`.
    pub family: &'static str,
    /// `bfloat16` or `float16`.
    pub dtype: &'static str,
    /// How matrices are stored.
    pub format: Format,
    /// Inputs that share a scale, in a quantised format.
    pub group: usize,
    /// Whether lm_head is the embedding.
    pub tied: bool,
    /// The number of blocks.
    pub layers: usize,
    /// The width of the hidden state.
    pub hidden: usize,
    /// The width inside the MLP.
    pub ffn: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// The width of a head.
    pub head_dim: usize,
    /// The number of tokens.
    pub vocab: usize,
    /// Another seed changes every weight.
    pub seed: u64,
}

/// A configuration and its tensors, to be changed freely before they are written.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    /// The contents of `config.json`.
    pub config: Value,
    /// The tensors by name.
    pub tensors: BTreeMap<String, Tensor>,
    seed: u64,
}

/// One tensor of a [`Checkpoint`].
#[derive(Clone, Debug)]
pub struct Tensor {
    /// `BF16`, `F16`, `F32`, `I32` or `I64`.
    pub dtype: &'static str,
    /// The tensor's dimensions.
    pub shape: Vec<usize>,
    /// Where its values come from.
    pub fill: Fill,
}

/// The values of a [`Tensor`].
#[derive(Clone, Debug)]
pub enum Fill {
    /// Bell-shaped around a mean, with this deviation.
    Around(f32, f32),
    /// Random bytes, with only these bits kept.
    Bits(u8),
    /// Random bfloat16 values of either sign, from 2^-7 to 2^-3. Gigabytes of them take a second.
    Quick,
    /// These bytes.
    Bytes(Vec<u8>),
}

impl Model {
    /// Two small layers of this family, in bfloat16, untied.
    pub fn tiny(family: &'static str) -> Self {
        Self {
            family,
            dtype: "bfloat16",
            format: Format::Float,
            group: 64,
            tied: false,
            layers: 2,
            hidden: 256,
            ffn: 512,
            heads: 4,
            kv_heads: 2,
            head_dim: 64,
            vocab: 512,
            seed: 1,
        }
    }

    /// Writes a whole model into `dir`: the checkpoint as one file, a tokenizer and a chat template.
    pub fn write(&self, dir: impl AsRef<Path>) {
        self.checkpoint().write(&dir);
        for (name, text) in [("tokenizer.json", "{}"), ("chat_template.jinja", "{{ messages }}")] {
            fs::write(dir.as_ref().join(name), text).expect(name);
        }
    }

    /// The checkpoint, not yet written.
    pub fn checkpoint(&self) -> Checkpoint {
        let mut out =
            Checkpoint { config: self.config(), tensors: BTreeMap::new(), seed: self.seed };
        let (float, hidden) = (self.float(), self.hidden);
        let (q, kv) = (self.heads * self.head_dim, self.kv_heads * self.head_dim);
        let (weight, gain) = (Fill::Around(0.0, 0.05), Fill::Around(1.0, 0.1));
        out.add("model.embed_tokens.weight", float, &[self.vocab, hidden], weight.clone());
        out.add("model.norm.weight", float, &[hidden], gain.clone());
        if !self.tied {
            out.add("lm_head.weight", float, &[self.vocab, hidden], weight.clone());
        }
        for layer in 0..self.layers {
            let at = |name: &str| format!("model.layers.{layer}.{name}");
            out.add(&at("input_layernorm.weight"), float, &[hidden], gain.clone());
            out.add(&at("post_attention_layernorm.weight"), float, &[hidden], gain.clone());
            for (name, rows) in [("q", q), ("k", kv), ("v", kv)] {
                self.linear(&mut out, &at(&format!("self_attn.{name}_proj")), rows, hidden);
                if self.family == "qwen2" {
                    out.add(
                        &at(&format!("self_attn.{name}_proj.bias")),
                        float,
                        &[rows],
                        weight.clone(),
                    );
                }
                if self.family == "qwen3" && name != "v" {
                    let norm = at(&format!("self_attn.{name}_norm.weight"));
                    out.add(&norm, float, &[self.head_dim], gain.clone());
                }
            }
            self.linear(&mut out, &at("self_attn.o_proj"), hidden, q);
            self.linear(&mut out, &at("mlp.gate_proj"), self.ffn, hidden);
            self.linear(&mut out, &at("mlp.up_proj"), self.ffn, hidden);
            self.linear(&mut out, &at("mlp.down_proj"), hidden, self.ffn);
        }
        out
    }

    fn float(&self) -> &'static str {
        if self.dtype == "float16" { "F16" } else { "BF16" }
    }

    fn linear(&self, out: &mut Checkpoint, path: &str, rows: usize, columns: usize) {
        let mut add = |part: &str, dtype, shape: &[usize], fill| {
            out.add(&format!("{path}.{part}"), dtype, shape, fill);
        };
        let groups = columns / self.group;
        let bits = match self.format {
            Format::Gptq { bits } | Format::Compressed { bits, .. } => bits,
            _ => 4,
        };
        let per_word = 32 / bits;
        let step = 0.2 / (1 << bits) as f32;
        let scales = Fill::Around(step, step / 10.0);
        // GPTQ stores a zero point less one, so the largest value must not occur.
        let (values, zeros) = (Fill::Bits(0xff), Fill::Bits(0xee));
        match self.format {
            Format::Float => add("weight", self.float(), &[rows, columns], Fill::Around(0.0, 0.05)),
            Format::Gptq { .. } | Format::AutoRound | Format::Awq => {
                if self.format == Format::Awq {
                    add("qweight", "I32", &[columns, rows / per_word], values);
                } else {
                    add("qweight", "I32", &[columns / per_word, rows], values);
                }
                add("qzeros", "I32", &[groups, rows / per_word], zeros);
                add("scales", self.float(), &[groups, rows], scales);
                if matches!(self.format, Format::Gptq { .. }) {
                    let order = (0..columns).flat_map(|i| ((i / self.group) as i32).to_le_bytes());
                    add("g_idx", "I32", &[columns], Fill::Bytes(order.collect()));
                }
            }
            Format::Compressed { symmetric, .. } => {
                add("weight_packed", "I32", &[rows, columns / per_word], values);
                add("weight_scale", self.float(), &[rows, groups], scales);
                let shape = [rows, columns].into_iter().flat_map(|n| (n as i64).to_le_bytes());
                add("weight_shape", "I64", &[2], Fill::Bytes(shape.collect()));
                if !symmetric {
                    add("weight_zero_point", "I32", &[rows / per_word, groups], zeros);
                }
            }
        }
    }

    fn config(&self) -> Value {
        let class = self.family[..1].to_uppercase() + &self.family[1..] + "ForCausalLM";
        let mut config = json!({
            "architectures": [class],
            "model_type": self.family,
            "dtype": self.dtype,
            "hidden_act": "silu",
            "hidden_size": self.hidden,
            "intermediate_size": self.ffn,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "num_hidden_layers": self.layers,
            "vocab_size": self.vocab,
            "max_position_embeddings": 1024,
            "rms_norm_eps": 1e-6,
            "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
            "tie_word_embeddings": self.tied,
        });
        let group = self.group;
        config["quantization_config"] = match self.format {
            Format::Float => return config,
            Format::Gptq { bits } => json!({
                "quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": false, "sym": false,
            }),
            Format::Awq => json!({
                "quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", "zero_point": true,
            }),
            Format::AutoRound => json!({
                "quant_method": "auto-round", "bits": 4, "group_size": group,
                "packing_format": "auto_round:auto_gptq",
            }),
            Format::Compressed { bits, symmetric } => json!({
                "quant_method": "compressed-tensors", "format": "pack-quantized",
                "quantization_status": "compressed",
                "config_groups": {"group_0": {"targets": ["Linear"], "weights": {
                    "type": "int", "num_bits": bits, "strategy": "group", "group_size": group,
                    "symmetric": symmetric,
                }}},
            }),
        };
        config
    }
}

impl Checkpoint {
    /// Adds a tensor, or replaces the one of this name.
    pub fn add(&mut self, name: &str, dtype: &'static str, shape: &[usize], fill: Fill) {
        self.tensors.insert(name.to_owned(), Tensor { dtype, shape: shape.to_vec(), fill });
    }

    /// Writes `config.json`, a tokenizer file and `model.safetensors`, replacing earlier weights.
    pub fn write(&self, dir: impl AsRef<Path>) {
        self.write_sharded(dir, 1);
    }

    /// Writes the checkpoint with its tensors dealt out over `shards` files, and their index.
    pub fn write_sharded(&self, dir: impl AsRef<Path>, shards: usize) {
        let dir = dir.as_ref();
        fs::create_dir_all(dir).expect("the checkpoint's folder");
        for entry in fs::read_dir(dir).expect("the checkpoint's folder").flatten() {
            if entry.file_name().to_string_lossy().contains(".safetensors") {
                fs::remove_file(entry.path()).expect("removing earlier weights");
            }
        }
        let save = |name: &str, value: &Value| {
            fs::write(dir.join(name), format!("{value:#}\n")).expect(name)
        };
        save("config.json", &self.config);
        save("tokenizer_config.json", &json!({"eos_token": "</s>"}));
        let mut index = Map::new();
        for shard in 0..shards {
            let file = match shards {
                1 => "model.safetensors".to_owned(),
                _ => format!("model-{:05}-of-{shards:05}.safetensors", shard + 1),
            };
            let names: Vec<_> = self.tensors.keys().skip(shard).step_by(shards).collect();
            index.extend(names.iter().map(|&name| (name.clone(), json!(file))));
            self.write_file(&dir.join(file), &names).expect("writing weights");
        }
        if shards > 1 {
            save("model.safetensors.index.json", &json!({"metadata": {}, "weight_map": index}));
        }
    }

    fn write_file(&self, path: &Path, names: &[&String]) -> std::io::Result<()> {
        let mut header = json!({"__metadata__": {"format": "pt"}});
        let mut end = 0;
        for &name in names {
            let tensor = &self.tensors[name];
            let start = end;
            end += tensor.size();
            header[name] =
                json!({"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, end]});
        }
        let header = header.to_string();
        let padded = header.len().next_multiple_of(8);
        let mut file = BufWriter::new(File::create(path)?);
        file.write_all(&(padded as u64).to_le_bytes())?;
        file.write_all(header.as_bytes())?;
        file.write_all(&b"       "[..padded - header.len()])?;
        for name in names {
            file.write_all(&self.bytes(name))?;
        }
        file.flush()
    }

    /// The bytes of a tensor, as they are written.
    pub fn bytes(&self, name: &str) -> Vec<u8> {
        let tensor = &self.tensors[name];
        let seed =
            name.bytes().fold(self.seed, |h, b| (h ^ u64::from(b)).wrapping_mul(0x100_0000_01b3));
        let mut random = fastrand::Rng::with_seed(seed);
        let mut bytes = vec![0; tensor.size()];
        match tensor.fill {
            Fill::Bytes(ref given) => bytes.clone_from(given),
            Fill::Bits(mask) => {
                random.fill(&mut bytes);
                bytes.iter_mut().for_each(|byte| *byte &= mask);
            }
            Fill::Quick => {
                random.fill(&mut bytes);
                for value in bytes.as_chunks_mut().0 {
                    *value = (u16::from_le_bytes(*value) & 0x81FF | 0x3C00).to_le_bytes();
                }
            }
            Fill::Around(mean, deviation) => {
                for slot in bytes.chunks_exact_mut(tensor.width()) {
                    // The sum of three uniform values in -1..1 has deviation 1.
                    let r = random.u64(..);
                    let sum = (r & 0xf_ffff) + (r >> 20 & 0xf_ffff) + (r >> 40 & 0xf_ffff);
                    let value = mean + deviation * (sum as f32 / 524_288.0 - 3.0);
                    match tensor.dtype {
                        "BF16" => slot.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
                        "F16" => slot.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
                        _ => slot.copy_from_slice(&value.to_le_bytes()),
                    }
                }
            }
        }
        bytes
    }
}

impl Tensor {
    fn width(&self) -> usize {
        match self.dtype {
            "BF16" | "F16" => 2,
            "I64" => 8,
            _ => 4,
        }
    }

    fn size(&self) -> usize {
        self.shape.iter().product::<usize>() * self.width()
    }
}

/// Negates the first value of a 16-bit tensor where it lies, keeping the file's size and mtime.
pub fn edit_tensor(safetensors: impl AsRef<Path>, name: &str) {
    let edit = || -> std::io::Result<()> {
        let mut file = File::options().read(true).write(true).open(safetensors)?;
        let modified = file.metadata()?.modified()?;
        let mut length = [0; 8];
        file.read_exact(&mut length)?;
        let length = u64::from_le_bytes(length);
        let header: Value = serde_json::from_reader(std::io::BufReader::new((&file).take(length)))?;
        let start = header[name]["data_offsets"][0].as_u64().expect("a tensor of this file");
        let place = SeekFrom::Start(8 + length + start + 1);
        let mut byte = [0];
        file.seek(place)?;
        file.read_exact(&mut byte)?;
        file.seek(place)?;
        file.write_all(&[byte[0] ^ 0x80])?;
        file.set_modified(modified)
    };
    edit().expect("editing a tensor");
}

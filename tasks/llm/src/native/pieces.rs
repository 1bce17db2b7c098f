//! Which pieces a model has, and how each is compiled.

use anyhow::{Result, bail, ensure};
use mlkiln_tpu::{AddrMode, Deploy, Quantize};

use crate::contract::CANDIDATES;
use crate::native::nets::{Model, Net, Phase};
use crate::native::packing::Format;

/// A net and its compile.
pub struct Piece {
    /// The net's name, but for the later stages of a decoding block, which share theirs.
    pub name: String,
    pub net: Net,
    pub deploy: Deploy,
    /// Whether its weights are those of another piece, so that it adds little to the bmodel.
    pub shares_weights: bool,
    /// The piece whose inputs and outputs it must leave where they are.
    pub stage_of: Option<String>,
}

impl Model<'_> {
    /// The mode of the blocks. A pre-quantised checkpoint decides it, and float32 is rounded to either type.
    pub fn quantize(self) -> Result<Quantize> {
        let (config, asked) = (self.checkpoint.config_name(), self.options.quantize);
        let bf16 = match self.config.dtype.as_deref() {
            _ if self.config.packing.is_some_and(|packing| packing.format == Format::Awq) => false,
            Some("bfloat16") => true,
            Some("float16") => false,
            None => asked.and_then(Quantize::half) == Some(Quantize::Bf16),
            Some("float32") => asked.and_then(Quantize::half) != Some(Quantize::F16),
            Some(other) => bail!(
                "{config} gives the dtype {other:?}; save the model in bfloat16, float16 or float32"
            ),
        };
        let modes = match bf16 {
            true => [Quantize::Bf16, Quantize::W8Bf16, Quantize::W4Bf16],
            false => [Quantize::F16, Quantize::W8F16, Quantize::W4F16],
        };
        let [plain, w8, w4] = modes;
        match (self.config.packing, asked, &self.config.dtype) {
            (Some(packing), ..) => Ok(if packing.bits == 4 { w4 } else { w8 }),
            (None, Some(asked), _) if modes.contains(&asked) => Ok(asked),
            (None, Some(asked), dtype) => bail!(
                "quantize = \"{asked}\" does not fit the dtype {} of {config}; use \"{plain}\", \"{w8}\" or \"{w4}\"",
                dtype.as_deref().unwrap_or("float16")
            ),
            (None, None, _) => bail!(
                "{config} describes a model that is not quantised, so `quantize` must be set: \
                 use \"{plain}\", \"{w8}\" or \"{w4}\""
            ),
        }
    }

    /// Every piece, in upstream's order, with the blocks in the mode `quantize`.
    pub fn pieces(self, quantize: Quantize) -> Result<Vec<Piece>> {
        let (config, options) = (self.config, self.options);
        let ends = Deploy {
            num_core: options.num_core,
            num_device: options.devices_per_net(),
            quant_input: true,
            quant_output: true,
            ..Deploy::new(options.chip, quantize.half().unwrap_or(quantize))
        };
        let alone = |deploy: &Deploy| Deploy { addr_mode: AddrMode::IoAlone, ..deploy.clone() };
        let piece = |net: Net, deploy, shares_weights| Piece {
            name: net.name.clone(),
            net,
            deploy,
            shares_weights,
            stage_of: None,
        };

        let mut pieces = Vec::new();
        let prompt = options.max_input_length;
        if !options.embedding_disk {
            pieces.push(piece(self.embedding("embedding", prompt)?, ends.clone(), false));
            pieces.push(piece(self.embedding("embedding_cache", 1)?, ends.clone(), true));
        }
        if options.lora_max_rank > 0 {
            pieces.push(piece(self.lm_head_lora(), alone(&ends), false));
            pieces.push(piece(self.embedding_lora("embedding_lora", prompt), alone(&ends), false));
            pieces.push(piece(self.embedding_lora("embedding_cache_lora", 1), alone(&ends), true));
        }
        pieces.push(piece(
            self.lm_head()?,
            Deploy { quant_output: false, ..ends.clone() },
            config.tied,
        ));
        if options.gives_logits() {
            ensure!(
                config.vocab >= CANDIDATES,
                "sampling needs a vocabulary of at least {CANDIDATES} tokens"
            );
            let heads = alone(&Deploy::new(options.chip, Quantize::F32));
            pieces.push(piece(self.greedy_head(), heads.clone(), false));
            pieces.push(piece(self.sample_head(), Deploy { dynamic: true, ..heads }, false));
        }

        let group = config.packing.map_or(options.q_group_size, |packing| packing.group);
        let blocks =
            Deploy { quantize, q_group_size: group as i64, q_symmetric: options.symmetric, ..ends };
        let prefill = Deploy { dynamic: options.dynamic, ..blocks.clone() };
        let stages = options.decode_stages();
        let decode = Deploy { save_io_alone_config: !stages.is_empty(), ..alone(&blocks) };
        for layer in 0..config.layers {
            pieces.push(piece(self.block(layer, Phase::Prefill)?, prefill.clone(), true));
            pieces.push(piece(
                self.block(layer, Phase::Decode(options.seq_length))?,
                decode.clone(),
                false,
            ));
            if options.use_history_kv {
                pieces.push(piece(
                    self.block(layer, Phase::PrefillWithHistory)?,
                    prefill.clone(),
                    true,
                ));
            }
        }
        for layer in 0..config.layers {
            for (index, &history) in stages.iter().enumerate() {
                let stage = piece(self.block(layer, Phase::Decode(history))?, alone(&blocks), true);
                let (name, stage_of) =
                    (format!("{}_{}", stage.name, index + 1), Some(stage.name.clone()));
                pieces.push(Piece { name, stage_of, ..stage });
            }
        }
        Ok(pieces)
    }
}

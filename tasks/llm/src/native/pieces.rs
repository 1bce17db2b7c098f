//! Which pieces a model has, and how each is compiled.

use anyhow::{Result, bail, ensure};
use mlkiln_tpu::{AddrMode, Chip, Deploy, Quantize};

use crate::contract::CANDIDATES;
use crate::native::config::Config;
use crate::native::family::Design;
use crate::native::nets::{Model, Net, Phase};
use crate::native::packing::Format;
use crate::native::values::Values;
use crate::piece_modes::Rule;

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

impl Config {
    /// The mode of the blocks, if `asked` fits the configuration that messages call `config`. A
    /// pre-quantised checkpoint decides it, and float32 is rounded to either type.
    pub fn mode(&self, config: &str, asked: Option<Quantize>) -> Result<Quantize> {
        let bf16 = match self.dtype.as_deref() {
            _ if self.packing.is_some_and(|packing| packing.format == Format::Awq) => false,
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
        match (self.packing, asked, &self.dtype) {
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
}

impl Model<'_> {
    /// The mode of the blocks.
    pub fn quantize(self) -> Result<Quantize> {
        self.config.mode(&self.checkpoint.config_name(), self.options.quantize)
    }

    /// Every piece, in upstream's order, with the blocks in the mode `quantize` unless
    /// `quantize_pieces` names them.
    pub fn pieces(self, quantize: Quantize) -> Result<Vec<Piece>> {
        let (config, options) = (self.config, self.options);
        let modes = options.quantize_pieces.resolve(config.layers)?;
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
        if let Some(tower) = &config.tower {
            if tower.design == Design::Qwen3 {
                pieces.push(piece(self.add(), alone(&ends), false));
            }
            let deploy = Deploy { quant_input: false, dynamic: options.dynamic, ..ends.clone() };
            pieces.push(piece(self.vit(tower)?, deploy, false));
        }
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
        let group = config.packing.map_or(options.q_group_size, |packing| packing.group);
        let grouped =
            Deploy { q_group_size: group as i64, q_symmetric: options.symmetric, ..ends.clone() };
        pieces.push(self.lm_head_piece(modes.lm_head(), &ends, &grouped)?);
        if options.gives_logits() {
            ensure!(
                config.vocab >= CANDIDATES,
                "sampling needs a vocabulary of at least {CANDIDATES} tokens"
            );
            let heads = alone(&Deploy::new(options.chip, Quantize::F32));
            pieces.push(piece(self.greedy_head(), heads.clone(), false));
            pieces.push(piece(self.sample_head(), Deploy { dynamic: true, ..heads }, false));
        }

        let blocks = Deploy { quantize, ..grouped };
        let block = |layer, phase, deploy: &Deploy, shares_weights| {
            let block = piece(self.block(layer, phase)?, deploy.clone(), shares_weights);
            self.following(modes.block(layer), block)
        };
        let prefill = Deploy { dynamic: options.dynamic, ..blocks.clone() };
        let stages = options.decode_stages();
        let decode = Deploy { save_io_alone_config: !stages.is_empty(), ..alone(&blocks) };
        for layer in 0..config.layers {
            pieces.push(block(layer, Phase::Prefill, &prefill, true)?);
            pieces.push(block(layer, Phase::Decode(options.seq_length), &decode, false)?);
            if options.use_history_kv {
                pieces.push(block(layer, Phase::PrefillWithHistory, &prefill, true)?);
            }
        }
        for layer in 0..config.layers {
            for (index, &history) in stages.iter().enumerate() {
                let stage = block(layer, Phase::Decode(history), &alone(&blocks), true)?;
                let (name, stage_of) =
                    (format!("{}_{}", stage.name, index + 1), Some(stage.name.clone()));
                pieces.push(Piece { name, stage_of, ..stage });
            }
        }
        Ok(pieces)
    }

    /// lm_head with the options of the other `ends`, or the `grouped` ones if `rule` quantises it.
    fn lm_head_piece(self, rule: Option<&Rule>, ends: &Deploy, grouped: &Deploy) -> Result<Piece> {
        let (config, options) = (self.config, self.options);
        let quantized = rule.is_some_and(|rule| rule.mode.has_groups());
        let mut deploy =
            Deploy { quant_output: false, ..if quantized { grouped } else { ends }.clone() };
        // The compiler gives each of bm1688's cores half of the rows, and aborts if those are then
        // no whole number for each lane.
        if quantized
            && options.chip == Chip::Bm1688
            && config.vocab % (2 * options.lanes()) == options.lanes()
        {
            deploy.num_core = 1;
        }
        let net = self.lm_head(quantized)?;
        let shares_weights = config.tied && !quantized;
        self.following(
            rule,
            Piece { name: net.name.clone(), net, deploy, shares_weights, stage_of: None },
        )
    }

    /// `piece` in the mode of `rule`, if there is one. The mode is for its float matrices.
    fn following(self, rule: Option<&Rule>, mut piece: Piece) -> Result<Piece> {
        let Some(rule) = rule else { return Ok(piece) };
        let (name, mode, usual) = (&piece.name, rule.mode, piece.deploy.quantize);
        if mode.half() != usual.half() {
            let fits = |other: &&Quantize| {
                other.half() == usual.half() && other.weight_bits() == mode.weight_bits()
            };
            let problem = rule.problem(format_args!(
                "{name} cannot be {mode}: the other pieces hand on {} values",
                usual.half().unwrap_or(usual)
            ));
            bail!(problem.help(format_args!(
                "write \"{}\"",
                Quantize::ALL.iter().find(fits).unwrap_or(&usual)
            )));
        }
        let weights = &piece.net.weights;
        let floats =
            || weights.iter().filter(|weight| matches!(weight.values, Values::Transposed(_)));
        let is_packed = weights.iter().any(|weight| matches!(weight.values, Values::Packed(_)));
        if is_packed && floats().next().is_none() && mode != usual {
            let problem = rule.problem(format_args!(
                "{name} is already quantised, so it can be built as {usual}, but not as {mode}"
            ));
            bail!(problem.help("name only the pieces that the checkpoint left in floats"));
        }
        if mode.has_groups() && floats().next().is_some() {
            let group = piece.deploy.q_group_size as u64;
            if let Some(misfit) = floats().find(|weight| group > 0 && weight.shape[0] % group != 0)
            {
                let problem = rule.problem(format_args!(
                    "{} would stay unquantised, because groups of {group} do not divide its width {}",
                    misfit.name, misfit.shape[0]
                ));
                bail!(problem.help("choose another `q_group_size`, or leave the piece in 16 bits"));
            }
            // The compiler leaves the floats of a module in 16 bits if it is marked as pre-quantised.
            piece.net.text = piece.net.text.replacen("\"LLM_QUANTIZED\"", "\"LLM\"", 1);
        }
        piece.deploy.quantize = mode;
        Ok(piece)
    }
}

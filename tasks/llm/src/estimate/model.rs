//! A model as an estimate sees it: its sizes and modes, on its chip.
//!
//! Sizes are floats, as the products of the largest that config.json may state exceed 64 bits.

use anyhow::Result;
use mlkiln_tpu::Chip;

use super::chips::Hardware;
use super::tower::Vit;
use super::units::{HALF, paged};
use crate::native::Config;
use crate::options::Options;

/// With `q_group_size = 0`, a row's scale is repeated for every run of this many inputs.
const WHOLE_ROW_GROUP: f64 = 128.0;

/// The bits of a quantised weight. None stands for 16-bit floats.
pub type Bits = Option<u8>;

/// One matrix of a layer, or lm_head's.
#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    pub outputs: f64,
    pub inputs: f64,
    pub bits: Bits,
    pub has_bias: bool,
    /// Whether two cores of bm1688 each get a half of it. The others run in pairs, one on each core.
    pub is_halved: bool,
}

impl Matrix {
    pub fn elements(&self) -> f64 {
        self.outputs * self.inputs
    }
}

/// A model with the settings that it is built with.
pub struct Model<'a> {
    pub config: &'a Config,
    pub options: &'a Options,
    pub hardware: &'static Hardware,
    /// The bits of each layer's matrices.
    pub layers: Vec<Bits>,
    /// The bits of lm_head's matrix.
    pub head: Bits,
    pub vit: Option<Vit<'a>>,
}

impl<'a> Model<'a> {
    /// Fails if `quantize_pieces` does not fit the model.
    pub fn new(config: &'a Config, options: &'a Options) -> Result<Self> {
        let usual = match config.packing {
            Some(packing) => Some(packing.bits as u8),
            None => options.quantize.and_then(|mode| mode.weight_bits()),
        };
        let modes = options.quantize_pieces.resolve(config.layers)?;
        let layer = |layer| modes.block(layer).map_or(usual, |rule| rule.mode.weight_bits());
        let vit = config.tower.as_ref().map(|tower| {
            anyhow::Ok(Vit {
                tower,
                patches: tower.patches(options)? as f64,
                output: config.hidden as f64,
            })
        });
        Ok(Self {
            vit: vit.transpose()?,
            config,
            options,
            hardware: Hardware::of(options.chip),
            layers: (0..config.layers).map(layer).collect(),
            head: modes.lm_head().and_then(|rule| rule.mode.weight_bits()),
        })
    }

    pub fn cores(&self) -> f64 {
        f64::from(self.options.num_core)
    }

    /// The number of values in all query heads.
    pub fn query_width(&self) -> f64 {
        (self.config.heads * self.config.head_dim) as f64
    }

    /// The number of values in one token's keys, and as many in its values.
    pub fn key_width(&self) -> f64 {
        (self.config.kv_heads * self.config.head_dim) as f64
    }

    /// The bytes of one layer's KV cache.
    pub fn kv_cache(&self) -> f64 {
        2.0 * self.options.seq_length as f64 * self.key_width() * HALF
    }

    /// Whether the MLP is one operation, which holds its own intermediate values.
    pub fn fuses_mlp(&self) -> bool {
        self.options.chip == Chip::Bm1690
            && self.config.packing.is_none_or(|stored| stored.bits == 4)
    }

    /// The matrices of a layer whose mode has `bits`.
    pub fn matrices(&self, bits: Bits) -> [Matrix; 7] {
        let config = self.config;
        let [hidden, ffn] = [config.hidden, config.ffn].map(|size| size as f64);
        let matrix = |outputs, inputs, bits, has_bias, is_halved| Matrix {
            outputs,
            inputs,
            bits,
            has_bias,
            is_halved,
        };
        let has_bias = config.attention_bias || config.family.always_biased;
        // The compiler does not quantise a fused MLP.
        let mlp_bits = bits.filter(|_| !self.fuses_mlp() || config.packing.is_some());
        [
            matrix(self.query_width(), hidden, bits, has_bias, true),
            matrix(self.key_width(), hidden, bits, has_bias, false),
            matrix(self.key_width(), hidden, bits, has_bias, false),
            matrix(hidden, self.query_width(), bits, config.attention_bias, true),
            matrix(ffn, hidden, mlp_bits, config.mlp_bias, false),
            matrix(ffn, hidden, mlp_bits, config.mlp_bias, false),
            matrix(hidden, ffn, mlp_bits, config.mlp_bias, true),
        ]
    }

    /// lm_head's matrix.
    pub fn head_matrix(&self) -> Matrix {
        let [outputs, inputs] = [self.config.vocab, self.config.hidden].map(|size| size as f64);
        Matrix { outputs, inputs, bits: self.head, has_bias: false, is_halved: true }
    }

    /// The bytes that a matrix takes among the weights, with its scales, zero points and bias.
    pub fn matrix_bytes(&self, matrix: &Matrix) -> f64 {
        let bias = if matrix.has_bias { paged(matrix.outputs * HALF) } else { 0.0 };
        let Some(bits) = matrix.bits else { return paged(matrix.elements() * HALF) + bias };
        let is_halved = matrix.is_halved && self.options.chip == Chip::Bm1688;
        let parts = if is_halved { self.cores() } else { 1.0 };
        let group = self.config.packing.map_or(self.options.q_group_size, |stored| stored.group);
        let group = if group == 0 { WHOLE_ROW_GROUP } else { group as f64 };
        let rows = matrix.outputs / parts;
        let groups = rows * (matrix.inputs / group).ceil();
        let of_groups: f64 =
            self.hardware.group_arrays.iter().map(|size| paged(groups * size)).sum();
        parts * (paged(rows * matrix.inputs * f64::from(bits) / 8.0) + of_groups) + bias
    }

    /// The bytes of a layer's matrices, and of its LoRA matrices.
    pub fn matrices_bytes(&self, bits: Bits) -> f64 {
        let rank = self.options.lora_max_rank as f64;
        let with_lora = |matrix: &Matrix| {
            let lora = paged(rank * matrix.inputs * HALF) + paged(rank * matrix.outputs * HALF);
            self.matrix_bytes(matrix) + lora
        };
        self.matrices(bits).iter().map(with_lora).sum()
    }
}

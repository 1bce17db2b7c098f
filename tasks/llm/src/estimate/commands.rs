//! The size of the commands that the compiler writes for a block.
//!
//! A static net has no loops: each tile of its attention and of its matrix products has commands of
//! its own. So they grow with the square of the prompt's length, up to megabytes a layer. The
//! constants are read from blocks that tpu_mlir 1.30.2 compiled, from 256 to 3,584 wide.

use super::model::{Bits, Matrix, Model};
use super::tower::Vit;

/// The longest side of a tile of attention scores.
const LONGEST_TILE: u64 = 512;
/// The bytes of local memory that the attention kernel takes for each score of a tile.
const BYTES_PER_SCORE: f64 = 26.0;
/// A core with no more local memory than this takes more steps for the same work.
const SMALL_LOCAL_MEMORY: f64 = 4.0 * 1024.0 * 1024.0;
/// From this width on, a matrix product's commands grow in step with its arithmetic.
const WIDE: f64 = 3000.0;
/// The program of a dynamic block.
const DYNAMIC_PROGRAM: f64 = 6000.0;

/// The bytes of one net's commands, on all cores.
#[derive(Clone, Copy, Debug, Default)]
pub struct Commands {
    /// Those that compute. The runtime loads them once for all nets that have the same.
    pub arithmetic: f64,
    /// Those that move data, or a dynamic net's program. The runtime loads them for each net.
    pub transfers: f64,
}

/// A layer that takes many tokens at once: a block that reads a prompt, or a layer of a vision tower.
struct Layer {
    tokens: u64,
    heads: u64,
    key_heads: u64,
    /// The number of weights in its matrices.
    elements: f64,
    /// The longest side of those matrices.
    widest: u64,
    bits: Bits,
    fuses_mlp: bool,
}

impl Commands {
    /// Of the block that reads a prompt.
    pub fn of_prefill(model: &Model, bits: Bits) -> Self {
        let config = model.config;
        let layer = Layer {
            tokens: model.options.max_input_length,
            heads: config.heads,
            key_heads: config.kv_heads,
            elements: elements(model, bits),
            widest: config.ffn.max(config.hidden),
            bits,
            fuses_mlp: model.fuses_mlp(),
        };
        Self::of_layer(model, &layer)
    }

    /// Of one layer of a vision tower.
    pub fn of_tower_layer(model: &Model, vit: Vit) -> Self {
        let tower = vit.tower;
        let layer = Layer {
            tokens: vit.patches as u64,
            heads: tower.heads,
            key_heads: tower.heads,
            elements: vit.matrices().map(|[inputs, outputs]| inputs * outputs).sum(),
            widest: tower.ffn.max(tower.hidden),
            bits: None,
            fuses_mlp: false,
        };
        Self::of_layer(model, &layer)
    }

    fn of_layer(model: &Model, layer: &Layer) -> Self {
        if model.options.dynamic {
            return Self { arithmetic: 0.0, transfers: DYNAMIC_PROGRAM };
        }
        let is_small = model.hardware.local_memory() <= SMALL_LOCAL_MEMORY;
        let tokens = layer.tokens as f64;
        let (tiles, heads_in_tile) = attention_tiles(model, layer);
        let [per_tile, per_head, moved_per_tile] =
            if is_small { [2680.0, 175.0, 430.0] } else { [2600.0, 60.0, 330.0] };

        let per_filling = match (layer.bits, is_small) {
            (Some(_), true) => 115.0,
            (Some(_), false) | (None, true) => 45.0,
            (None, false) => 17.0,
        };
        let products = fillings(model, layer.elements)
            * tokens
            * per_filling
            * (layer.widest as f64 / WIDE).min(1.0);
        let fused = if layer.fuses_mlp { model.cores() * tokens } else { 0.0 };
        let fixed_transfers = model.cores() * if layer.bits.is_some() { 6500.0 } else { 3200.0 };
        Self {
            arithmetic: model.cores() * 6000.0
                + tiles * (per_tile + per_head * heads_in_tile)
                + products
                + fused * 18.0,
            transfers: fixed_transfers + tiles * moved_per_tile + products + fused * 4.0,
        }
    }

    /// Of one stage of the block that decodes a token. Further cores than two have little to do.
    pub fn of_decode(model: &Model, bits: Bits) -> Self {
        let busy_cores = model.cores().min(2.0);
        let fillings = fillings(model, elements(model, bits));
        let [per_core, per_filling] =
            if bits.is_some() { [6500.0, 4500.0] } else { [2800.0, 20_000.0] };
        Self {
            arithmetic: busy_cores * 12_000.0 + model.cores() * 2000.0 + fillings * 12_000.0,
            transfers: model.cores() * per_core + fillings * per_filling,
        }
    }
}

/// The number of weights in the matrices of a block.
fn elements(model: &Model, bits: Bits) -> f64 {
    model.matrices(bits).iter().map(Matrix::elements).sum()
}

/// How many times so many weights, at a byte each, fill a core's local memory.
fn fillings(model: &Model, elements: f64) -> f64 {
    elements / model.hardware.local_memory()
}

/// The number of tiles in the attention over a prompt, and of query heads in each.
///
/// Each core takes some of the key heads. Until a tile fits its local memory, the compiler first
/// halves the key heads in the tile, and then its side.
fn attention_tiles(model: &Model, layer: &Layer) -> (f64, f64) {
    let Layer { tokens, heads, key_heads, .. } = *layer;
    let cores = u64::from(model.options.num_core);
    let queries_per_key = heads / key_heads;
    let mut side = LONGEST_TILE.min(1 << tokens.ilog2());
    let mut keys_in_tile = (key_heads / cores).max(1);
    while (keys_in_tile * queries_per_key * side * side) as f64 * BYTES_PER_SCORE
        > model.hardware.local_memory()
    {
        match keys_in_tile {
            1 => side /= 2,
            _ => keys_in_tile /= 2,
        }
    }
    let tiles = key_heads.div_ceil(keys_in_tile) as f64 * (tokens.div_ceil(side) as f64).powi(2);
    (tiles, (keys_in_tile * queries_per_key) as f64)
}

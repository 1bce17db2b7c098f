//! The size of a model's bmodel, and the memory that the runtime allocates for it.
//!
//! Weights, inputs and outputs are counted as the compiler lays them out. The working memory follows
//! the values that are alive at once in a block that reads a prompt.

use std::collections::BTreeSet;
use std::ops::Range;

use mlkiln_tpu::Chip;
use mlkiln_tpu::device::Memory;

use super::commands::Commands;
use super::model::{Bits, Model};
use super::units::{HALF, PAGE, WORD, paged};

/// The bytes of a bmodel's tables for one stage of a block.
const TABLES_PER_STAGE: f64 = 5000.0;
/// The inputs and outputs of `sample_head` that take a page each: four settings and two results.
const SAMPLING_PAGES: f64 = 6.0;
/// The pages of `sample_head`'s constants.
const SAMPLING_CONSTANTS: f64 = 3.0;

/// What a model takes.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    /// The size of the bmodel, or of a pipeline's tar.
    pub file: u64,
    /// The memory of the fullest device.
    pub memory: Memory,
}

impl Footprint {
    pub fn of(model: &Model) -> Self {
        let layers = model.layers.len();
        let mut bmodels = Vec::new();
        if model.options.is_pipeline() {
            let per_device = layers.div_ceil(model.options.num_device as usize - 2);
            if !model.options.embedding_disk || model.vit.is_some() {
                bmodels.push(Tally::new(model).with_tower().with_embedding());
            }
            bmodels.push(Tally::new(model).with_head(false));
            let firsts = (0..layers).step_by(per_device);
            let shares = firsts.map(|first| first..layers.min(first + per_device));
            bmodels.extend(shares.map(|share| Tally::new(model).with_layers(share)));
        } else {
            // With `tp`, tpu_mlir gives each device the whole of each net, and the file holds it once.
            let shares_table = !model.options.embedding_disk;
            let ends = Tally::new(model).with_tower().with_embedding().with_head(shares_table);
            bmodels.push(ends.with_layers(0..layers));
        }
        Self {
            file: bmodels.iter().map(Tally::file).sum::<f64>() as u64,
            memory: bmodels.iter().map(Tally::memory).max_by_key(Memory::total).unwrap_or_default(),
        }
    }
}

/// The bytes of one bmodel, as nets are added to it.
struct Tally<'a> {
    model: &'a Model<'a>,
    weights: f64,
    /// The tables and commands in the file, where equal sections are stored once.
    stored: f64,
    /// The commands on the device.
    commands: f64,
    working: f64,
    io: f64,
}

impl<'a> Tally<'a> {
    fn new(model: &'a Model<'a>) -> Self {
        let stored = paged(model.hardware.kernel_module);
        Self { model, weights: 0.0, stored, commands: 0.0, working: 0.0, io: 0.0 }
    }

    fn file(&self) -> f64 {
        paged(self.weights + self.stored)
    }

    fn memory(&self) -> Memory {
        let [weights, commands, working, io] =
            [self.weights, self.commands, self.working, self.io].map(|bytes| bytes as u64);
        Memory { weights, commands, working, io }
    }

    /// Adds nets whose commands take less than a page for each engine.
    fn add_small_nets(&mut self, count: f64) {
        self.stored += count * 2.0 * PAGE;
    }

    /// The LoRA matrices of the embedding, or of lm_head.
    fn end_lora_weights(&self) -> f64 {
        let Model { config, options, .. } = self.model;
        let side = |size: u64| paged((size * options.lora_max_rank) as f64 * HALF);
        side(config.vocab) + side(config.hidden)
    }

    fn with_tower(mut self) -> Self {
        let Some(vit) = self.model.vit else { return self };
        let Commands { arithmetic, transfers } = Commands::of_tower_layer(self.model, vit);
        let commands = vit.tower.depth as f64 * (arithmetic + transfers);
        self.weights += vit.weights();
        self.stored += commands;
        self.commands += commands;
        self.working = self.working.max(vit.working(self.model.options.dynamic));
        self
    }

    fn with_embedding(mut self) -> Self {
        let Model { config, options, .. } = self.model;
        let ports = |tokens: u64, states: f64| {
            paged(tokens as f64 * WORD) + states * paged((tokens * config.hidden) as f64 * HALF)
        };
        if !options.embedding_disk {
            self.weights += paged((config.vocab * config.hidden) as f64 * HALF);
            self.working = self.working.max(ports(options.max_input_length, 1.0));
            self.add_small_nets(2.0);
        }
        if options.lora_max_rank > 0 {
            self.weights += self.end_lora_weights();
            self.io += ports(options.max_input_length, 2.0) + ports(1, 2.0);
            self.add_small_nets(2.0);
        }
        self
    }

    /// Adds lm_head and what follows it. `has_table` says whether the embedding's table is here.
    fn with_head(mut self, has_table: bool) -> Self {
        let Model { config, options, head, .. } = self.model;
        if !(has_table && config.tied && head.is_none()) {
            self.weights += self.model.matrix_bytes(&self.model.head_matrix());
        }
        let logits = paged(config.vocab as f64 * WORD);
        // Picking a token sorts the logits together with their indices.
        self.working = self.working.max(3.0 * (logits + PAGE));
        self.add_small_nets(1.5);
        if options.gives_logits() {
            let seen_tokens = paged(options.seq_length as f64 * WORD);
            self.weights += SAMPLING_CONSTANTS * PAGE;
            self.io += (logits + PAGE) + (logits + seen_tokens + SAMPLING_PAGES * PAGE);
            self.add_small_nets(1.0);
        }
        if options.lora_max_rank > 0 {
            self.weights += self.end_lora_weights();
            self.io += paged(config.hidden as f64 * HALF) + 2.0 * paged(config.vocab as f64 * HALF);
            self.add_small_nets(1.0);
        }
        self
    }

    fn with_layers(mut self, layers: Range<usize>) -> Self {
        let model = self.model;
        let options = model.options;
        let prefills = if options.use_history_kv { 2.0 } else { 1.0 };
        let decodes = 1.0 + options.decode_stages().len() as f64;
        let mut compiled = BTreeSet::new();
        for layer in layers {
            let (bits, is_last) = (model.layers[layer], layer + 1 == model.layers.len());
            self.weights += layer_weights(model, bits, is_last);
            self.io += decode_ports(model);
            self.stored += (prefills + decodes) * TABLES_PER_STAGE;
            let is_new = compiled.insert((bits, is_last));
            if is_new {
                self.working = self.working.max(prefill_working(model, bits));
            }
            let prefill = Commands::of_prefill(model, bits);
            let decode = Commands::of_decode(model, bits);
            for (count, Commands { arithmetic, transfers }) in
                [(prefills, prefill), (decodes, decode)]
            {
                self.commands += count * transfers;
                if is_new {
                    // Each core's two sections are padded by half a page each, on average.
                    self.stored += count * (arithmetic + transfers + model.cores() * PAGE);
                    self.commands += count * arithmetic;
                }
            }
        }
        self
    }
}

/// The weights that a layer's nets share. Each layer has its own rotary tables.
fn layer_weights(model: &Model, bits: Bits, holds_final_norm: bool) -> f64 {
    let Model { config, options, .. } = model;
    let vector = |length: u64| paged(length as f64 * HALF);
    let norms = if holds_final_norm { 3.0 } else { 2.0 } * vector(config.hidden);
    let head_norms = config.family.head_norms.map_or(0.0, |_| 2.0 * vector(config.head_dim));
    let rotary = 2.0 * vector(options.seq_length * config.rotary.width());
    let mask = if options.dynamic { paged(options.mask_size().pow(2) as f64 * WORD) } else { 0.0 };
    model.matrices_bytes(bits) + norms + head_norms + rotary + mask
}

/// The inputs and outputs of a decoding block. The new token's key and value follow the cache.
fn decode_ports(model: &Model) -> f64 {
    let places = model.options.seq_length as f64 + 1.0;
    let states = paged(model.config.hidden as f64 * HALF);
    2.0 * states + PAGE + paged(places * HALF) + 2.0 * paged(places * model.key_width() * HALF)
}

/// The working memory of the block that reads a prompt.
fn prefill_working(model: &Model, bits: Bits) -> f64 {
    let Model { config, options, hardware, .. } = model;
    let tokens = options.max_input_length as f64;
    let values = |width: f64| paged(tokens * width * HALF);
    let [states, inner, rotary] =
        [config.hidden, config.ffn, config.head_dim].map(|width| values(width as f64));
    let (queries, keys) = (values(model.query_width()), values(model.key_width()));
    let mask = if options.dynamic { 0.0 } else { values(tokens) };
    let history = if options.use_history_kv { model.kv_cache() } else { 0.0 };
    let ports = states + paged(tokens * WORD) + mask + 2.0 * keys + history;

    // Two cores of bm1688 compute gate and up side by side.
    let is_paired = options.chip == Chip::Bm1688 && options.num_core > 1;
    let attention = 2.0 * queries + 2.0 * rotary + if options.dynamic { 0.0 } else { keys };
    let mlp = match kept_in_local_memory(model, bits) {
        Kept::All => {
            if is_paired {
                attention + keys
            } else {
                0.0
            }
        }
        Kept::One => 2.0 * inner + states,
        Kept::None if is_paired => 3.0 * inner + states + inner.max(states),
        Kept::None => 2.0 * inner + states.max(queries.min(inner)) + inner.max(states),
    };
    let lora = if options.lora_max_rank > 0 { states } else { 0.0 };
    ports + (attention.max(mlp + lora) - hardware.shared_memory).max(states)
}

/// How many of the MLP's wide values never leave a core's local memory.
enum Kept {
    All,
    One,
    None,
}

/// In a static net, the compiler chains products whose 16-bit matrices fit local memory.
fn kept_in_local_memory(model: &Model, bits: Bits) -> Kept {
    let Model { config, options, hardware, .. } = model;
    let share = (config.hidden * config.ffn) as f64 * HALF / hardware.local_memory();
    match share {
        _ if model.fuses_mlp() => Kept::All,
        _ if bits.is_some() || options.dynamic || options.chip == Chip::Bm1684x2 => Kept::None,
        ..0.17 => Kept::All,
        ..0.6 => Kept::One,
        _ => Kept::None,
    }
}

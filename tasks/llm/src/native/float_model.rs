//! A checkpoint as nets that run on the host, the same for every chip, mode and length.

use anyhow::{Context, Result};
use mlkiln_cache::{Digest, Store};
use mlkiln_graph::Node;
use mlkiln_tpu::{Chip, Weight};

use crate::checkpoint::{Checkpoint, Dtype};
use crate::native::config::Config;
use crate::native::family::Family;
use crate::native::nets::{Model, Net, Phase};
use crate::native::values::Tables;
use crate::native::{biases, names};
use crate::options::Options;

/// The nets that take token ids to the scores of the next token.
pub struct FloatModel {
    /// From token ids to hidden states.
    pub embedding: FloatPiece,
    /// The layers. The last one ends with the final norm.
    pub blocks: Vec<FloatPiece>,
    /// From hidden states to scores.
    pub lm_head: FloatPiece,
    /// The width of a hidden state.
    pub hidden: usize,
    /// The number of tokens that the model knows.
    pub vocab: usize,
}

/// One module, with the checkpoint's own weights.
#[derive(Clone)]
pub struct FloatPiece {
    /// The piece's name, such as `block_3`.
    pub name: String,
    /// The module.
    pub text: String,
    /// The values of its weights.
    pub weights: Vec<Weight>,
    /// The number of elements in those weights.
    pub elements: u64,
}

impl FloatModel {
    /// The nets of `checkpoint` for up to `window` tokens. Of `options`, only what says how to read
    /// the checkpoint counts.
    pub fn new(checkpoint: &Checkpoint, options: &Options, window: u64) -> Result<Self> {
        let config = Config::read(&checkpoint.config, window);
        let config = config.with_context(|| format!("cannot use {}", checkpoint.config_name()))?;
        let options = Options {
            chip: Chip::Bm1684x,
            num_device: 1,
            seq_length: window,
            max_input_length: window,
            dynamic: false,
            do_sample: true,
            lora_max_rank: 0,
            ..options.clone()
        };
        let checkpoint = &unrounded(checkpoint, config.family);
        let model = Model { checkpoint, config: &config, options: &options };
        let tables = Tables::new(config.rotary.clone());
        let piece = |Net { name, text, weights, .. }| {
            let elements = weights.iter().map(|weight| weight.shape.iter().product::<u64>()).sum();
            let weights = weights
                .into_iter()
                .map(|weight| weight.values.into_weight(&weight.name, &weight.shape, &tables));
            FloatPiece { name, text, weights: weights.collect(), elements }
        };
        let blocks = (0..config.layers).map(|layer| model.block(layer, Phase::Prefill).map(piece));
        Ok(Self {
            embedding: piece(model.embedding("embedding", 1)?),
            blocks: blocks.collect::<Result<_>>()?,
            lm_head: piece(model.lm_head(false)?),
            hidden: config.hidden as usize,
            vocab: config.vocab as usize,
        })
    }
}

/// The tensors that transformers uses, with those that are computed left in float32.
fn unrounded(stored: &Checkpoint, family: &Family) -> Checkpoint {
    let mut checkpoint = names::standardised(stored, family).into_owned();
    for bias in biases::stray_biases(&checkpoint, family) {
        checkpoint.tensors.remove(&bias);
    }
    for tensor in checkpoint.tensors.values_mut().filter(|tensor| tensor.recipe.is_some()) {
        tensor.dtype = Dtype::F32;
    }
    checkpoint
}

impl FloatPiece {
    /// Keys `node` on the module, the weights, and the code that runs them.
    pub fn declare(&self, node: Node) -> Node {
        let node = node
            .logic("mlkiln's interpreter", mlkiln_tpu::logic::UNPACK)
            .digest("the structure of the net", Digest::of(&self.text));
        let weights = self.weights.iter();
        weights.fold(node, |node, weight| {
            node.digest(format!("tensor {}", weight.name()), weight.digest())
        })
    }

    /// Reads the weights.
    pub fn load(&self, store: &Store) -> Result<mlkiln_interpret::Net> {
        mlkiln_tpu::unpack::given_net(store, &self.text, &self.weights)
    }
}

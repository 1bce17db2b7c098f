//! What all nets are built with: inputs, weights and norms, and the checks of the tensors they use.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use mlkiln_cache::Digest;

use crate::checkpoint::{Checkpoint, Dtype, Tensor};
use crate::native::activation::Activation;
use crate::native::config::Config;
use crate::native::mlir::{self, Element, Module, Value};
use crate::native::rotary::Rotary;
use crate::native::values::Values;
use crate::options::Options;

/// What every net of a target is made from.
#[derive(Clone, Copy)]
pub struct Model<'a> {
    pub checkpoint: &'a Checkpoint,
    pub config: &'a Config,
    pub options: &'a Options,
}

/// A finished module.
#[derive(Default)]
pub struct Net {
    /// The net's name in the bmodel.
    pub name: String,
    pub text: String,
    pub weights: Vec<Weight>,
    /// The settings that shaped the net.
    pub settings: Vec<(&'static str, u64)>,
    /// The tensors that the net depends on.
    pub tensors: BTreeMap<String, Tensor>,
    /// The tensors that the net would have used, had they been there.
    pub absent: BTreeSet<String>,
    /// What its cosines and sines are of, if not of the language model's rope.
    pub own_rotary: Option<Rotary>,
}

/// A weight of a [`Net`].
pub struct Weight {
    pub name: String,
    pub shape: Vec<u64>,
    pub values: Values,
}

/// The types in which a checkpoint may store a tensor that is not quantised.
pub const FLOATS: &[Dtype] = &[Dtype::BF16, Dtype::F16, Dtype::F32];

/// A net under construction.
pub struct Builder<'a> {
    pub model: Model<'a>,
    pub module: Module,
    pub net: Net,
    /// Values that have been sorted by an order with this digest, and the results.
    pub sorted: Vec<((Value, Digest), Value)>,
}

impl<'a> Builder<'a> {
    pub fn new(model: Model<'a>, name: &str) -> Self {
        Self {
            model,
            module: Module::default(),
            sorted: Vec::new(),
            net: Net { name: name.to_owned(), ..Net::default() },
        }
    }

    /// Notes a key that shapes the net, so that a rebuild can be explained by it.
    pub fn shaped_by(&mut self, key: &'static str, value: u64) {
        self.net.settings.push((key, value));
    }

    pub fn input(&mut self, name: &str, shape: &[u64]) -> Value {
        self.module.input(name, shape, Element::F32, "")
    }

    pub fn index_input(&mut self, name: &str, shape: &[u64]) -> Value {
        self.module.input(name, shape, Element::I32, "")
    }

    /// Whether the checkpoint has a tensor. The net depends on the answer.
    pub fn has(&mut self, name: &str) -> bool {
        let found = self.model.checkpoint.tensors.contains_key(name);
        if !found {
            self.net.absent.insert(name.to_owned());
        }
        found
    }

    /// A tensor that must be there, with this shape and one of these types.
    pub fn tensor(&mut self, name: &str, shape: &[u64], dtypes: &[Dtype]) -> Result<Tensor> {
        let tensor = self.model.checkpoint.tensor(name)?;
        ensure!(
            tensor.shape == shape,
            "{}: tensor {name} has shape {:?}, but config.json calls for {shape:?}; \
             check that the two files belong to one model",
            tensor.file,
            tensor.shape
        );
        ensure!(
            dtypes.contains(&tensor.dtype),
            "{}: tensor {name} has type {}, where one of {dtypes:?} is needed; \
             check `quantization_config` in config.json",
            tensor.file,
            tensor.dtype
        );
        self.net.tensors.insert(name.to_owned(), tensor.clone());
        Ok(tensor.clone())
    }

    pub fn weight(&mut self, name: &str, shape: &[u64], values: Values, attributes: &str) -> Value {
        let value = self.module.weight(name, shape, values.element(), attributes);
        self.net.weights.push(Weight { name: name.to_owned(), shape: shape.to_vec(), values });
        value
    }

    /// A vector of the checkpoint, shaped to broadcast along the last axis of `shape`.
    pub fn vector(&mut self, name: &str, shape: &[u64]) -> Result<Value> {
        let (outer, width) = shape.split_at(shape.len() - 1);
        let tensor = self.tensor(name, width, FLOATS)?;
        Ok(self.weight(name, &[&vec![1; outer.len()], width].concat(), Values::Tensor(tensor), ""))
    }

    /// An RMS norm with the weight at `path`, whose result is called `name`.
    pub fn norm(&mut self, x: &Value, path: &str, name: &str) -> Result<Value> {
        let weight = self.vector(&format!("{path}.weight"), &x.shape)?;
        let attributes = format!("eps = {}", mlir::float(self.model.config.norm_eps));
        Ok(self.module.map("RMSNorm", name, &[x, &weight], &attributes))
    }

    /// `function` of `x`, which is the result of the linear at `path`.
    pub fn activate(&mut self, x: &Value, path: &str, function: &Activation) -> Value {
        let name = format!("{path}.{}", function.op.to_lowercase());
        self.module.map(function.op, &name, &[x], function.attributes)
    }

    /// `lora_rank` is 0 outside the blocks, as upstream has it.
    pub fn finish(mut self, results: &[&Value], lora_rank: u64) -> Net {
        let platform = if self.model.config.packing.is_some() { "LLM_QUANTIZED" } else { "LLM" };
        let lora = if lora_rank > 0 {
            format!("module.lora_rank = {lora_rank} : i64, ")
        } else {
            String::new()
        };
        let attributes = format!(
            "module.chip = \"ALL\", {lora}module.platform = \"{platform}\", module.state = \"TOP_F32\", \
             module.top_run_mode = \"STATIC\", module.weight_file = \"weights.npz\""
        );
        self.net.text = self.module.finish(&self.net.name, &attributes, results);
        self.net
    }
}

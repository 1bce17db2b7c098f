//! Products with a weight matrix: plain or pre-quantised, with a bias or a LoRA branch, alone or as a
//! fused MLP.

use anyhow::{Context, Result, bail, ensure};
use mlkiln_cache::Digest;

use super::builder::{Builder, FLOATS};
use crate::checkpoint::{Dtype, Tensor};
use crate::native::mlir::{NONE, Value};
use crate::native::packing::{Packing, Stored};
use crate::native::values::{Arrangement, Order, Packed, QuantizedArray, Values};

/// Whether a matrix must have a bias. One that is there is always used.
#[derive(Clone, Copy, PartialEq)]
pub enum Bias {
    Needed,
    IfPresent,
}

impl Bias {
    pub fn needed_if(needed: bool) -> Self {
        if needed { Self::Needed } else { Self::IfPresent }
    }
}

impl Builder<'_> {
    /// `x` times the matrix at `path`, giving `outputs` values a row.
    pub(super) fn linear(
        &mut self,
        x: &Value,
        path: &str,
        outputs: u64,
        bias: Bias,
    ) -> Result<Value> {
        let (inputs, shape) = (x.width(), x.with_width(outputs));
        let bias = self.bias(path, &shape, bias)?;
        let rank = self.model.options.lora_max_rank;
        ensure!(
            rank == 0 || bias.shape.is_empty(),
            "{path} has a bias, and the compiler's LoRA does not support one; remove `lora_max_rank`"
        );
        let product = match self.packing_of(path, outputs, inputs) {
            Some(packing) => {
                let ([values, scales, zeros], order) =
                    self.packed(path, packing, [outputs, inputs], Arrangement::Rows)?;
                let x = &order.map_or(x.clone(), |order| self.sorted(x, path, order));
                let Packing { group, bits, .. } = packing;
                let attributes = format!(
                    "q_group_size = {group} : i64, right_transpose = true, weight_bits = {bits} : i64"
                );
                self.module.op(
                    "A16MatMul",
                    path,
                    &[x, &values, &scales, &zeros, &bias],
                    &attributes,
                    &shape,
                )
            }
            None => {
                let matrix = self.matrix(path, [outputs, inputs], true)?;
                self.module.op("MatMul", path, &[x, &matrix, &bias], "", &shape)
            }
        };
        if rank == 0 {
            return Ok(product);
        }
        let narrow = self.lora_down(x, path, path, 0.0);
        Ok(self.lora_up(&narrow, &product, path, path))
    }

    /// The float matrix at `path`, as it is stored or transposed.
    pub(super) fn matrix(
        &mut self,
        path: &str,
        [rows, columns]: [u64; 2],
        transposed: bool,
    ) -> Result<Value> {
        let name = format!("{path}.weight");
        let tensor = self.tensor(&name, &[rows, columns], FLOATS)?;
        Ok(match transposed {
            true => self.weight(&name, &[columns, rows], Values::Transposed(tensor), ""),
            false => self.weight(&name, &[rows, columns], Values::Tensor(tensor), ""),
        })
    }

    /// A whole SiLU MLP as one operation. `paths` are gate, up and down.
    pub(super) fn fused_mlp(&mut self, x: &Value, paths: [&str; 3]) -> Result<Value> {
        let (config, hidden) = (self.model.config, x.width());
        let sizes = [[config.ffn, hidden], [config.ffn, hidden], [hidden, config.ffn]];
        let [mut values, mut biases, mut scales, mut zeros] =
            [(); 4].map(|()| [(); 3].map(|()| NONE.clone()));
        for (i, (path, size)) in paths.into_iter().zip(sizes).enumerate() {
            biases[i] =
                self.bias(path, &x.with_width(size[0]), Bias::needed_if(config.mlp_bias))?;
            match (config.packing, i == 2) {
                (None, down) => values[i] = self.matrix(path, size, down)?,
                (Some(packing), down) => {
                    ensure!(
                        packing.group > 0 && packing.groups(size[1]).is_multiple_of(2),
                        "{path} needs an even number of quantisation groups a row for this chip's fused MLP; \
                         use another chip, or a checkpoint with smaller groups"
                    );
                    let arrangement =
                        if down { Arrangement::FusedDown } else { Arrangement::FusedRows };
                    let (weights, order) = self.packed(path, packing, size, arrangement)?;
                    if let Some(Order { tensor, .. }) = order {
                        bail!(
                            "{}: tensor {} reorders the inputs of its matrix (act-order), which this chip's \
                             fused MLP cannot do; use a checkpoint quantised with desc_act = false",
                            tensor.file,
                            tensor.name
                        );
                    }
                    [values[i], scales[i], zeros[i]] = weights;
                }
            }
        }
        let (group, bits) =
            config.packing.map_or((self.model.options.q_group_size, 0), |p| (p.group, p.bits));
        let attributes = format!(
            "is_expert = false, num_expert = 1 : i64, num_expert_per_tok = 1 : i64, \
             q_group_size = {group} : i64, quantized = {}, right_transpose_down = false, \
             right_transpose_gate = true, right_transpose_up = true, weight_bits = {bits} : i64",
            config.packing.is_some()
        );
        let weights = values.iter().chain(&biases).chain([NONE]).chain(&scales).chain(&zeros);
        let operands: Vec<_> = [x].into_iter().chain(weights).collect();
        Ok(self.module.map("Mlp", &format!("{}_mlp", paths[0]), &operands, &attributes))
    }

    /// One of a LoRA's two matrices, which the runtime overwrites. `rank_axis` tells it how.
    pub(super) fn lora_weight(
        &mut self,
        name: &str,
        shape: [u64; 2],
        rank_axis: u8,
        fill: f32,
    ) -> Value {
        let attributes =
            format!("path = \"lora.{}.{rank_axis}.{name}\"", self.model.options.lora_max_rank);
        self.weight(name, &shape, Values::Filled(fill), &attributes)
    }

    /// The first half of a LoRA branch, from `x` down to the rank.
    pub(super) fn lora_down(&mut self, x: &Value, path: &str, name: &str, fill: f32) -> Value {
        let rank = self.model.options.lora_max_rank;
        let weight = self.lora_weight(&format!("{path}.lora_A.weight"), [rank, x.width()], 0, fill);
        let (name, attributes) =
            (format!("{name}.lora_A"), "is_lora = true, right_transpose = true");
        self.module.op("MatMul", &name, &[x, &weight, NONE], attributes, &x.with_width(rank))
    }

    /// The second half of a LoRA branch, added to `base`.
    pub(super) fn lora_up(
        &mut self,
        narrow: &Value,
        base: &Value,
        path: &str,
        name: &str,
    ) -> Value {
        let weight = self.lora_weight(
            &format!("{path}.lora_B.weight"),
            [narrow.width(), base.width()],
            0,
            0.0,
        );
        let operands = [narrow, &weight, NONE];
        let wide = self.module.op(
            "MatMul",
            &format!("{name}.lora_B"),
            &operands,
            "is_lora = true",
            &base.shape,
        );
        self.module.map("Add", &format!("{name}.lora_add"), &[base, &wide], "")
    }

    fn bias(&mut self, path: &str, shape: &[u64], bias: Bias) -> Result<Value> {
        let name = format!("{path}.bias");
        if bias == Bias::Needed || self.has(&name) {
            self.vector(&name, shape)
        } else {
            Ok(NONE.clone())
        }
    }

    /// A quantised checkpoint may leave some matrices in floats.
    fn packing_of(&mut self, path: &str, outputs: u64, inputs: u64) -> Option<Packing> {
        let packing = self.model.config.packing.or(self.model.config.moved)?;
        let (values, _) = packing.stored_values(outputs, inputs);
        (self.has(&format!("{path}.{values}"))
            || (self.model.config.moved.is_none() && !self.has(&format!("{path}.weight"))))
        .then_some(packing)
    }

    /// The values, scales and zero points of a pre-quantised matrix, and the order of its inputs.
    fn packed(
        &mut self,
        path: &str,
        packing: Packing,
        size: [u64; 2],
        how: Arrangement,
    ) -> Result<([Value; 3], Option<Order>)> {
        let [outputs, inputs] = size;
        ensure!(
            outputs % 8 == 0 && inputs % 8 == 0 && inputs % packing.group.max(1) == 0,
            "{path} has {outputs} rows of {inputs} values, which cannot be packed in whole words and in groups \
             of {}; check `quantization_config` in config.json",
            packing.group
        );
        let mut find = |(part, shape): Stored, dtypes: &[Dtype]| {
            self.tensor(&format!("{path}.{part}"), &shape, dtypes)
        };
        let values = find(packing.stored_values(outputs, inputs), &[Dtype::I32])?;
        let scales = find(packing.stored_scales(outputs, inputs), FLOATS).with_context(|| {
            format!(
                "cannot read {path} in groups of {}; check `group_size` in `quantization_config`",
                packing.group
            )
        })?;
        let zeros = packing
            .stored_zeros(outputs, inputs)
            .map(|zeros| find(zeros, &[Dtype::I32]))
            .transpose()?;
        let order = self.order_of(path, packing, inputs)?.map(|tensor| Order { tensor, packing });
        let parts = [
            ("qweight", QuantizedArray::Values(values, order.clone())),
            ("scales", QuantizedArray::Scales(scales)),
            ("qzeros", QuantizedArray::Zeros(zeros)),
        ];
        let weights = parts.map(|(name, part)| {
            let packed = Packed { packing, outputs, inputs, arrangement: how, part };
            self.weight(&format!("{path}.{name}"), &packed.shape(), Values::Packed(packed), "")
        });
        Ok((weights, order))
    }

    /// The tensor that gives each input's group, unless the groups are plain runs of inputs.
    fn order_of(&mut self, path: &str, packing: Packing, inputs: u64) -> Result<Option<Tensor>> {
        let name = packing.stored_order().map(|order| format!("{path}.{order}"));
        let Some(name) = name.filter(|name| self.has(name)) else { return Ok(None) };
        let order = self.tensor(&name, &[inputs], &[Dtype::I32])?;
        Ok((order.source.digest() != Digest::of(packing.plain_order(inputs))).then_some(order))
    }

    /// The compiler gives each run of inputs one scale. For an act-order matrix, the inputs are
    /// therefore sorted by group, as its columns are. Matrices with one input and order share that.
    fn sorted(&mut self, x: &Value, path: &str, order: Order) -> Value {
        let identity = (x.clone(), order.tensor.source.digest());
        if let Some((_, sorted)) = self.sorted.iter().find(|(known, _)| *known == identity) {
            return sorted.clone();
        }
        let places = self.weight(&format!("{path}.order"), &[x.width()], Values::Order(order), "");
        let sorted =
            self.module.map("Gather", &format!("{path}.sorted"), &[x, &places], "axis = 2 : si32");
        self.sorted.push((identity, sorted.clone()));
        sorted
    }
}

//! From a module's operations to [`Step`]s.
//!
//! An operation or an attribute that would change the arithmetic is carried out or refused by name.
//! The widths of all values are checked here, so that running a step cannot go out of bounds.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};

use crate::arranged::Arranged;
use crate::program::{Activation, MatrixWeights, Op, Program, Step, ValueId, WeightRef};
use crate::syntax::{self, Operation};

type Rule = fn(&mut Lowering, &mut Operation) -> Result<Bound>;

/// Every operation that can be interpreted.
const RULES: &[(&str, Rule)] = &[
    ("top.None", |_, _| Ok(Bound::Absent)),
    ("top.Input", Lowering::input),
    ("top.Weight", Lowering::weight),
    ("top.Reshape", Lowering::reshape),
    ("top.TopK", Lowering::top_k),
    ("top.Gather", Lowering::gather),
    ("top.Slice", |lowering, slice| lowering.arranged(slice, 0)?.slice(slice).map(Bound::Arranged)),
    ("top.Tile", |lowering, tile| lowering.arranged(tile, 0)?.tile(tile).map(Bound::Arranged)),
    ("top.Permute", |lowering, permute| {
        lowering.arranged(permute, 0)?.permute(permute).map(Bound::Arranged)
    }),
    ("top.Concat", |lowering, concat| {
        let parts = (0..concat.operands.len()).map(|position| lowering.arranged(concat, position));
        Arranged::join(&parts.collect::<Result<Vec<_>>>()?, concat).map(Bound::Arranged)
    }),
    ("top.MatMul", Lowering::product),
    ("top.A16MatMul", Lowering::packed_product),
    ("top.Mlp", Lowering::fused_mlp),
    ("top.RMSNorm", Lowering::norm),
    ("top.Rope", Lowering::rope),
    ("top.FAttention", Lowering::attention),
    ("top.Add", |lowering, add| lowering.elementwise(add, Op::Add, 2)),
    ("top.Mul", |lowering, mul| lowering.elementwise(mul, Op::Mul, 2)),
    ("top.SiLU", |lowering, silu| lowering.activation(silu, Activation::Swish(1.0))),
    ("top.Relu", |lowering, relu| lowering.activation(relu, Activation::Relu)),
    ("top.Swish", |lowering, swish| {
        let beta = swish.need("beta")?;
        lowering.activation(swish, Activation::Swish(beta))
    }),
    ("top.GELU", |lowering, gelu| match gelu.take::<String>("approx_mode")?.as_deref() {
        None | Some("normal") => lowering.activation(gelu, Activation::Gelu),
        Some("tanh") => lowering.activation(gelu, Activation::GeluTanh),
        Some(other) => bail!("approx_mode is {other}"),
    }),
];

/// Attributes that repeat a shape, or say only how the compiler stores or schedules something.
const DESCRIPTIVE: &[&str] = &[
    "batch",
    "is_lora",
    "keep_dims",
    "mask_size",
    "mk",
    "mq",
    "num_expert",
    "num_expert_per_tok",
    "path",
    "placeholder",
    "q_group_size",
    "shape",
];

/// The first operation in `text` that cannot be interpreted, such as `top.Conv`.
pub fn first_unknown_operation(text: &str) -> Option<&str> {
    syntax::kinds(text).find(|kind| RULES.iter().all(|rule| rule.0 != *kind))
}

/// Reads a module. An error names the operation that cannot be interpreted.
pub fn parse(text: &str) -> Result<Program> {
    let mut lowering = Lowering {
        program: Program { steps: Vec::new(), input_width: 0, result: ValueId::INPUT },
        bound: HashMap::new(),
    };
    for mut operation in syntax::operations(text)? {
        let Operation { kind, name, .. } = operation;
        let lowered = lowering.lower(&mut operation);
        lowered.with_context(|| format!("cannot interpret {kind} at \"{name}\""))?;
    }
    let Some(&Bound::Value(result)) = lowering.bound.get(syntax::first_returned(text)?) else {
        bail!("its first result is not computed from its input");
    };
    Ok(Program { result, ..lowering.program })
}

/// What a name such as `%7` stands for.
#[derive(Clone)]
enum Bound {
    Absent,
    Value(ValueId),
    Weight(WeightRef),
    Arranged(Arranged),
    /// An input that only attention may take, for which the runtime gives a causal mask.
    Mask,
}

struct Lowering {
    program: Program,
    bound: HashMap<String, Bound>,
}

/// The length of the last axis of an operation's result.
fn last_axis(operation: &Operation) -> usize {
    operation.shape.last().copied().unwrap_or(1)
}

impl Lowering {
    fn lower(&mut self, operation: &mut Operation) -> Result<()> {
        let rule = RULES.iter().find(|rule| rule.0 == operation.kind);
        let bound = rule.context("mlkiln's interpreter lacks it")?.1(self, operation)?;
        let unread = operation.attributes.iter().find(|(name, _)| !DESCRIPTIVE.contains(name));
        if let Some((name, value)) = unread {
            bail!("it has {name} = {value}");
        }
        self.bound.extend(operation.results.iter().map(|name| (name.to_string(), bound.clone())));
        Ok(())
    }

    fn operand(&self, operation: &Operation, position: usize) -> Option<&Bound> {
        self.bound.get(*operation.operands.get(position)?)
    }

    fn value(&self, operation: &Operation, position: usize) -> Result<ValueId> {
        match self.operand(operation, position) {
            Some(Bound::Value(value)) => Ok(*value),
            _ => bail!("operand {position} is not computed from the input"),
        }
    }

    fn arranged(&self, operation: &Operation, position: usize) -> Result<Arranged> {
        match self.operand(operation, position) {
            Some(Bound::Arranged(arranged)) => Ok(arranged.clone()),
            _ => bail!("operand {position} is not looked up by the tokens' positions"),
        }
    }

    /// Like [`value`](Self::value), with a step that picks out the values of an arranged operand.
    fn picked(&mut self, operation: &Operation, position: usize) -> Result<ValueId> {
        let Ok(Arranged { value, places, .. }) = self.arranged(operation, position) else {
            return self.value(operation, position);
        };
        let width = places.len();
        Ok(self.push(operation, Op::Pick { places }, &[value], width))
    }

    /// The first `N` operands.
    fn values<const N: usize>(&self, operation: &Operation) -> Result<[ValueId; N]> {
        let mut values = [ValueId::INPUT; N];
        for (position, value) in values.iter_mut().enumerate() {
            *value = self.value(operation, position)?;
        }
        Ok(values)
    }

    fn weight_at(&self, operation: &Operation, position: usize) -> Result<WeightRef> {
        match self.operand(operation, position) {
            Some(Bound::Weight(weight)) => Ok(weight.clone()),
            _ => bail!("operand {position} is no weight"),
        }
    }

    fn weights_at(&self, operation: &Operation, [a, b, c]: [usize; 3]) -> Result<[WeightRef; 3]> {
        let at = |position| self.weight_at(operation, position);
        Ok([at(a)?, at(b)?, at(c)?])
    }

    fn is_absent(&self, operation: &Operation, position: usize) -> bool {
        matches!(self.operand(operation, position), Some(Bound::Absent))
    }

    fn push(&mut self, from: &Operation, op: Op, operands: &[ValueId], width: usize) -> ValueId {
        let result = ValueId::of_step(self.program.steps.len());
        let name = from.name.to_owned();
        self.program.steps.push(Step { name, op, operands: operands.to_vec(), result, width });
        result
    }

    fn input(&mut self, input: &mut Operation) -> Result<Bound> {
        if self.program.input_width == 0 {
            self.program.input_width = if input.takes_integers { 1 } else { last_axis(input) };
            return Ok(Bound::Value(ValueId::INPUT));
        }
        Ok(if input.takes_integers { Bound::Value(ValueId::POSITIONS) } else { Bound::Mask })
    }

    fn weight(&mut self, weight: &mut Operation) -> Result<Bound> {
        let columns = last_axis(weight);
        let rows = weight.shape.iter().product::<usize>() / columns;
        Ok(Bound::Weight(WeightRef { name: weight.name.to_owned(), size: [rows, columns] }))
    }

    /// A token's values stay one row, however they are split into heads.
    fn reshape(&mut self, reshape: &mut Operation) -> Result<Bound> {
        if let Ok(arranged) = self.arranged(reshape, 0) {
            return arranged.reshape(reshape).map(Bound::Arranged);
        }
        let value = self.value(reshape, 0)?;
        let last_axes = |count| reshape.shape.iter().rev().take(count).product::<usize>();
        let keeps_rows = (1..=2).any(|count| last_axes(count) == self.program.width(value));
        ensure!(keeps_rows, "it mixes the values of several tokens");
        Ok(Bound::Value(value))
    }

    /// Choosing among scores is left to the caller.
    fn top_k(&mut self, top_k: &mut Operation) -> Result<Bound> {
        ensure!(top_k.need::<u64>("K")? == 1, "it picks several tokens");
        ensure!(top_k.need::<usize>("axis")? + 1 == top_k.shape.len(), "it picks along a column");
        Ok(Bound::Value(self.value(top_k, 0)?))
    }

    fn gather(&mut self, gather: &mut Operation) -> Result<Bound> {
        let axis: usize = gather.need("axis")?;
        if let (0, Ok(list)) = (axis, self.arranged(gather, 0)) {
            ensure!(list.is_a_list(), "it picks among rows or tokens");
            let (entries, order) = (self.picked(gather, 0)?, self.weight_at(gather, 1)?);
            let width = order.size.iter().product();
            let value = self.push(gather, Op::Permute { order }, &[entries], width);
            let token_axis = gather.shape.len().saturating_sub(1);
            return Arranged::new(value, width, &gather.shape, token_axis).map(Bound::Arranged);
        }
        let (op, operand, width) = if axis == 0 {
            let (table, numbers) = (self.weight_at(gather, 0)?, self.value(gather, 1)?);
            ensure!(self.program.width(numbers) == 1, "a token has several row numbers");
            let [_, width] = table.size;
            (Op::Lookup { table }, numbers, width)
        } else {
            ensure!(axis + 1 == gather.shape.len(), "axis is {axis}");
            let order = self.weight_at(gather, 1)?;
            let width = order.size.iter().product();
            (Op::Permute { order }, self.value(gather, 0)?, width)
        };
        let value = self.push(gather, op, &[operand], width);
        match gather.shape[..] {
            [axes, _, _, _] if axes > 1 && operand == ValueId::POSITIONS => {
                Arranged::new(value, width, &gather.shape, 1).map(Bound::Arranged)
            }
            _ => Ok(Bound::Value(value)),
        }
    }

    /// Adds the product of `x` and `matrix`, and the bias at the position `bias`.
    fn linear(
        &mut self,
        operation: &Operation,
        x: ValueId,
        matrix: MatrixWeights,
        bias: usize,
    ) -> Result<ValueId> {
        let [outputs, inputs] = match &matrix {
            MatrixWeights::Floats { weight, row_per_output: true } => weight.size,
            MatrixWeights::Floats { weight, .. } => [weight.size[1], weight.size[0]],
            MatrixWeights::Packed { parts: [codes, ..], bits } => {
                ensure!(matches!(bits, 4 | 8), "its weights have {bits} bits");
                [codes.size[0], codes.size[1] * 8 / bits]
            }
            MatrixWeights::PackedByGroups { parts: [codes, scales, _] } => {
                [scales.size[1], 2 * codes.size[0] * codes.size[1] / scales.size[1]]
            }
        };
        ensure!(inputs == self.program.width(x), "its matrix takes {inputs} values");
        let bias = (!self.is_absent(operation, bias)).then(|| self.weight_at(operation, bias));
        let bias = bias.transpose()?;
        ensure!(bias.as_ref().is_none_or(|bias| bias.size == [1, outputs]), "its bias is no row");
        Ok(self.push(operation, Op::Linear { matrix, bias }, &[x], outputs))
    }

    fn product(&mut self, product: &mut Operation) -> Result<Bound> {
        let row_per_output = product.take("right_transpose")?.unwrap_or(false);
        // A matrix times one transposed row gives the same values, as a column.
        let matrix_is_first = row_per_output && self.weight_at(product, 0).is_ok();
        let weight = self.weight_at(product, usize::from(!matrix_is_first))?;
        let x = self.value(product, usize::from(matrix_is_first))?;
        self.linear(product, x, MatrixWeights::Floats { weight, row_per_output }, 2)
            .map(Bound::Value)
    }

    fn packed_product(&mut self, product: &mut Operation) -> Result<Bound> {
        ensure!(product.need::<bool>("right_transpose")?, "its codes have a row for each input");
        let bits = product.need("weight_bits")?;
        let matrix = MatrixWeights::Packed { parts: self.weights_at(product, [1, 2, 3])?, bits };
        self.linear(product, self.value(product, 0)?, matrix, 4).map(Bound::Value)
    }

    fn fused_mlp(&mut self, mlp: &mut Operation) -> Result<Bound> {
        ensure!(mlp.take("is_expert")? != Some(true), "it is a mixture of experts");
        let is_packed: bool = mlp.need("quantized")?;
        let bits: usize = mlp.need("weight_bits")?;
        ensure!(!is_packed || bits == 4, "its weights have {bits} bits");
        let x = self.value(mlp, 0)?;
        let gate = self.fused_linear(mlp, 0, is_packed, x)?;
        let width = self.program.width(gate);
        let gate = self.push(mlp, Op::Activation(Activation::Swish(1.0)), &[gate], width);
        let up = self.fused_linear(mlp, 1, is_packed, x)?;
        ensure!(self.program.width(up) == width, "its gate and up differ in width");
        let gated = self.push(mlp, Op::Mul, &[gate, up], width);
        self.fused_linear(mlp, 2, is_packed, gated).map(Bound::Value)
    }

    /// Adds gate, up or down of a fused MLP, by its `index` among them. The operands are the input,
    /// three matrices, three biases, the experts, three scales and three zeros.
    fn fused_linear(
        &mut self,
        mlp: &mut Operation,
        index: usize,
        is_packed: bool,
        x: ValueId,
    ) -> Result<ValueId> {
        let role = ["gate", "up", "down"][index];
        let row_per_output = mlp.need(&format!("right_transpose_{role}"))?;
        let parts = || self.weights_at(mlp, [1 + index, 8 + index, 11 + index]);
        let matrix = match (is_packed, row_per_output) {
            (true, true) => MatrixWeights::Packed { parts: parts()?, bits: 4 },
            (true, false) => MatrixWeights::PackedByGroups { parts: parts()? },
            _ => MatrixWeights::Floats { weight: self.weight_at(mlp, 1 + index)?, row_per_output },
        };
        self.linear(mlp, x, matrix, 4 + index)
    }

    fn norm(&mut self, norm: &mut Operation) -> Result<Bound> {
        let (x, gain) = (self.value(norm, 0)?, self.weight_at(norm, 1)?);
        let width = self.program.width(x);
        let fits = gain.size == [1, last_axis(norm)] && width.is_multiple_of(last_axis(norm));
        ensure!(fits, "its weight does not fit the last axis");
        let op = Op::RmsNorm { gain, eps: norm.need("eps")? };
        Ok(Bound::Value(self.push(norm, op, &[x], width)))
    }

    fn rope(&mut self, rope: &mut Operation) -> Result<Bound> {
        let mode: String = rope.need("rope_mode")?;
        ensure!(mode == "contiguous_halves", "rope_mode is {mode}");
        let operands = [self.value(rope, 0)?, self.picked(rope, 1)?, self.picked(rope, 2)?];
        let [width, sines, cosines] = operands.map(|value| self.program.width(value));
        let head = last_axis(rope);
        let fits =
            [sines, cosines] == [head; 2] && head.is_multiple_of(2) && width.is_multiple_of(head);
        ensure!(fits, "its tables do not fit its heads");
        Ok(Bound::Value(self.push(rope, Op::Rope, &operands, width)))
    }

    fn attention(&mut self, attention: &mut Operation) -> Result<Bound> {
        let operands = self.values(attention)?;
        ensure!(!self.is_absent(attention, 3), "it has no mask");
        let head_dim: usize = attention.need("dim")?;
        let heads: usize = attention.need("q_head")?;
        let kv_heads: usize = attention.need("kv_head")?;
        let widths = operands.map(|value| self.program.width(value));
        let expected = [heads, kv_heads, kv_heads].map(|count| count.saturating_mul(head_dim));
        ensure!(
            widths == expected && heads.is_multiple_of(kv_heads),
            "its heads do not fit its operands"
        );
        let op = Op::Attention { head_dim, scale: attention.need("scale")? };
        Ok(Bound::Value(self.push(attention, op, &operands, widths[0])))
    }

    fn activation(&mut self, operation: &Operation, function: Activation) -> Result<Bound> {
        self.elementwise(operation, Op::Activation(function), 1)
    }

    fn elementwise(&mut self, operation: &Operation, op: Op, count: usize) -> Result<Bound> {
        ensure!(operation.operands.len() == count, "it has {} operands", operation.operands.len());
        let operands = (0..count).map(|position| self.value(operation, position));
        let operands = operands.collect::<Result<Vec<_>>>()?;
        let width = self.program.width(operands[0]);
        let alike = operands.iter().all(|value| self.program.width(*value) == width);
        ensure!(alike, "its operands differ in width");
        Ok(Bound::Value(self.push(operation, op, &operands, width)))
    }
}

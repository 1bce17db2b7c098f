//! Constants, and operations that only move elements.

use anyhow::{Context, Result, bail, ensure};
use mlkiln_stablehlo::{Attribute, Element, MAX_ELEMENTS, Number, Tensor, Type};

use super::arguments::{Arguments, listed};
use super::lowering::Lowering;
use crate::program::{Builder, Op, ValueId};

pub fn constant(lowering: &mut Lowering, op: &Arguments) -> Result<ValueId> {
    match op.operation.attributes.get(&["value"]) {
        Some(Attribute::Dense(ty, held)) => {
            let constant = lowering.build.constant(held.clone());
            Ok(if held.ty() == ty {
                constant
            } else {
                lowering.build.broadcast(constant, &ty.shape, &[])
            })
        }
        Some(Attribute::Resource(ty, name)) => {
            let bytes = lowering.module.resources.get(name).with_context(|| {
                format!("the resource `{}` is not in the file; print the module with its large constants", name.escape_debug())
            })?;
            let tensor = Tensor::new(ty.clone(), bytes.clone()).with_context(|| {
                format!("{ty} takes {} bytes, but its resource has {}", ty.bytes(), bytes.len())
            })?;
            Ok(lowering.build.constant(tensor))
        }
        _ => bail!("its value must be `dense` or `dense_resource`"),
    }
}

pub fn iota(lowering: &mut Lowering, op: &Arguments) -> Result<ValueId> {
    let ty = op.result()?;
    let dimension = op.attributes().dimension(&["dim", "iota_dimension"], ty.rank())?;
    Ok(lowering.build.add(ty.clone(), Op::Iota(dimension), &[]))
}

/// Lowers `reshape` and `dynamic_reshape`, whose shape operand can only repeat the result's shape.
pub fn reshape(lowering: &mut Lowering, op: &Arguments) -> Result<ValueId> {
    let value = op.first()?.0;
    let ty = op.result()?;
    ensure!(op.types[0].count() == ty.count(), "{} cannot become {ty}", op.types[0]);
    Ok(lowering.build.reshape(value, &ty.shape))
}

pub fn transpose(lowering: &mut Lowering, op: &Arguments) -> Result<ValueId> {
    let [value] = op.operands()?;
    let rank = op.types[0].rank();
    let order = op.attributes().dimensions(&["dims", "permutation"], rank)?;
    ensure!(order.len() == rank, "the permutation must have {rank} items");
    Ok(lowering.build.transpose(value, &order))
}

pub fn broadcast(lowering: &mut Lowering, op: &Arguments) -> Result<ValueId> {
    let [value] = op.operands()?;
    let ty = op.result()?;
    ensure!(ty.shape.ends_with(&op.types[0].shape), "{} cannot become {ty}", op.types[0]);
    let dimensions = Vec::from_iter(ty.rank() - op.types[0].rank()..ty.rank());
    Ok(lowering.build.broadcast(value, &ty.shape, &dimensions))
}

pub fn broadcast_in_dim(lowering: &mut Lowering, op: &Arguments) -> Result<ValueId> {
    let value = op.first()?.0;
    let from = &op.types[0];
    let to = op.result()?;
    let dimensions = op.attributes().dimensions(&["dims", "broadcast_dimensions"], to.rank())?;
    let fits = |(&extent, &along): (&usize, &usize)| extent == 1 || extent == to.shape[along];
    let fit = dimensions.len() == from.rank() && from.shape.iter().zip(&dimensions).all(fits);
    ensure!(fit, "{from} cannot become {to} along {dimensions:?}");
    Ok(lowering.build.broadcast(value, &to.shape, &dimensions))
}

pub fn slice(lowering: &mut Lowering, op: &Arguments) -> Result<ValueId> {
    let [value] = op.operands()?;
    let ty = &op.types[0];
    let each = |name, least| op.attributes().each(&[name], ty.rank(), least, None);
    let starts = each("start_indices", 0)?;
    let limits = each("limit_indices", 0)?;
    let steps = each("strides", 1)?;
    let extent = |d: usize| {
        let start = starts[d];
        let limit = limits[d];
        ensure!(start <= limit && limit <= ty.shape[d] as i64, "{start}:{limit} is outside {ty}");
        Ok(((limit - start) as usize).div_ceil(steps[d] as usize))
    };
    let shape = (0..ty.rank()).map(extent).collect::<Result<Vec<_>>>()?;
    Ok(lowering.build.slice(value, &shape, |d| (starts[d], steps[d])))
}

pub fn reversed(build: &mut Builder, value: ValueId, dimensions: &[usize]) -> ValueId {
    let shape = build.shape(value);
    build.slice(value, &shape, |d| {
        if dimensions.contains(&d) { (shape[d] as i64 - 1, -1) } else { (0, 1) }
    })
}

pub fn reverse(lowering: &mut Lowering, op: &Arguments) -> Result<ValueId> {
    let [value] = op.operands()?;
    let dimensions = op.attributes().dimensions(&["dims", "dimensions"], op.types[0].rank())?;
    Ok(reversed(&mut lowering.build, value, &dimensions))
}

/// The padding of one dimension. An edge that is negative cuts elements off.
#[derive(Clone, Copy, Default)]
pub struct Padding {
    pub low: i64,
    pub high: i64,
    pub interior: i64,
}

impl Padding {
    pub fn applied_to(self, extent: usize) -> i64 {
        self.low + extent as i64 + (extent as i64 - 1).max(0) * self.interior + self.high
    }
}

pub fn padded(
    build: &mut Builder,
    value: ValueId,
    fill: ValueId,
    paddings: &[Padding],
) -> Result<ValueId> {
    let inner = build.shape(value);
    let extents = |change: fn(Padding) -> Padding| -> Vec<usize> {
        paddings
            .iter()
            .zip(&inner)
            .map(|(&p, &n)| change(p).applied_to(n).max(0) as usize)
            .collect()
    };
    let grown = extents(|p| Padding { low: p.low.max(0), high: p.high.max(0), ..p });
    let within = Type::new(Element::Bool, &*grown).is_within_limit();
    ensure!(within, "with its padding it has more than {MAX_ELEMENTS} elements");
    let places = paddings.iter().map(|p| (p.low.max(0) as usize, p.interior as usize + 1));
    let grown = build.pad(value, fill, &grown, places.collect());
    Ok(build.slice(grown, &extents(|p| p), |d| ((-paddings[d].low).max(0), 1)))
}

pub fn pad(lowering: &mut Lowering, op: &Arguments) -> Result<ValueId> {
    let [value, fill] = op.operands()?;
    let ty = &op.types[0];
    lowering.expect("the padding values", &[fill], &[Type::new(ty.element, [])])?;
    let each = |names: [&str; 2], least| op.attributes().each(&names, ty.rank(), least, None);
    let low = each(["low", "edge_padding_low"], i64::MIN)?;
    let high = each(["high", "edge_padding_high"], i64::MIN)?;
    let interior = each(["interior", "interior_padding"], 0)?;
    let padding = |d: usize| Padding { low: low[d], high: high[d], interior: interior[d] };
    let build = &mut lowering.build;
    let order = build.order_in_memory(value);
    let value = build.transpose(value, &order);
    let value = padded(build, value, fill, &Vec::from_iter(order.iter().copied().map(padding)))?;
    Ok(build.untranspose(value, &order))
}

pub fn concatenate(lowering: &mut Lowering, op: &Arguments) -> Result<ValueId> {
    let ty = op.result()?;
    let along = op.attributes().dimension(&["dim", "dimension"], ty.rank())?;
    let fits = |part: &Type| {
        (part.element, part.rank()) == (ty.element, ty.rank())
            && (0..ty.rank()).all(|d| d == along || part.shape[d] == ty.shape[d])
    };
    let fit = op.types.iter().all(fits)
        && op.types.iter().map(|part| part.shape[along]).sum::<usize>() == ty.shape[along];
    ensure!(fit, "{} do not join to {ty}", listed(&op.types));
    Ok(lowering.build.concatenate(&op.ids, along, ty.clone()))
}

pub fn dimension_size(lowering: &mut Lowering, op: &Arguments) -> Result<ValueId> {
    let [_] = op.operands()?;
    let ty = &op.types[0];
    let extent = ty.shape[op.attributes().dimension(&["dim", "dimension"], ty.rank())?];
    Ok(lowering.build.constant(Tensor::scalar(Element::I32, Number::Integer(extent as i128))))
}

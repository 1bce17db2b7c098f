//! Reductions, over whole dimensions and over sliding windows.

use anyhow::{Context, Result, ensure};
use mlkiln_stablehlo::{Element, MAX_ELEMENTS, Number, Region, Type};

use super::arguments::{Arguments, others, picked};
use super::lowering::Lowering;
use super::shape::{Padding, padded};
use crate::program::{Axis, Block, Builder, Op, ValueId, View, Window};

/// Combines the dimensions after the first `kept` with a function of the runtime.
pub fn combine(
    build: &mut Builder,
    name: &'static str,
    initial: i128,
    value: ValueId,
    kept: usize,
) -> ValueId {
    let scalar = Type::new(build.element(value), []);
    let initial = build.filled(&scalar, Number::Integer(initial));
    let (mut body, outer) = build.open(&[scalar.clone(), scalar], true);
    body.results = vec![build.call(name, &body.arguments)];
    build.close(outer);
    reduced(build, &[value], &[initial], kept, body)[0]
}

fn reduced(
    build: &mut Builder,
    inputs: &[ValueId],
    initial: &[ValueId],
    kept: usize,
    body: Block,
) -> Vec<ValueId> {
    let types = inputs.iter().map(|&id| Type::new(build.element(id), &build.ty(id).shape[..kept]));
    build.add_many(types.collect(), Op::Reduce(body), &[inputs, initial].concat())
}

/// The scalar types that a body with `count` pairs of arguments works in.
pub fn body_types(region: &Region, count: usize) -> Result<Vec<Type>> {
    ensure!(region.arguments.len() == 2 * count, "its body must take {} arguments", 2 * count);
    Ok(region.arguments[..count].iter().map(|(_, ty)| Type::new(ty.element, [])).collect())
}

/// Values of one shape, in the element types of a body, which may be wider.
pub fn promoted(build: &mut Builder, values: &[ValueId], scalars: &[Type]) -> Result<Vec<ValueId>> {
    let same = values.iter().all(|&id| build.ty(id).shape == build.ty(values[0]).shape);
    ensure!(same, "its inputs must have the same shape");
    Ok(values.iter().zip(scalars).map(|(&id, ty)| build.convert(id, ty.element)).collect())
}

/// The inputs, the initial values and the body of a `reduce` or a `reduce_window`.
fn parts<'a>(
    lowering: &mut Lowering<'a>,
    op: &Arguments<'a>,
) -> Result<(Vec<ValueId>, Vec<ValueId>, Block)> {
    let count = op.ids.len() / 2;
    let [region] = op.regions()?;
    ensure!(count > 0 && op.ids.len() == 2 * count, "it takes inputs and as many initial values");
    let scalars = body_types(region, count)?;
    let inputs = promoted(&mut lowering.build, &op.ids[..count], &scalars)?;
    let initial = promoted(&mut lowering.build, &op.ids[count..], &scalars)?;
    lowering.expect("the initial values", &initial, &scalars)?;
    Ok((
        inputs,
        initial,
        lowering.scalar_block(region, &[&scalars[..], &scalars].concat(), &scalars)?,
    ))
}

pub fn reduce<'a>(lowering: &mut Lowering<'a>, op: &Arguments<'a>) -> Result<Vec<ValueId>> {
    let (inputs, initial, body) = parts(lowering, op)?;
    let kept = others(&op.attributes().sizes(&["dimensions"])?, op.types[0].rank())?;
    let build = &mut lowering.build;
    // The results follow the order in memory; the terms of each stay in the written one.
    let mut stored = build.order_in_memory(inputs[0]);
    stored.retain(|dimension| kept.contains(dimension));
    let order = [&stored[..], &others(&kept, op.types[0].rank())?].concat();
    let inputs: Vec<_> = inputs.iter().map(|&id| build.transpose(id, &order)).collect();
    let results = reduced(build, &inputs, &initial, kept.len(), body);
    let among_kept: Vec<_> = stored.iter().map(|d| kept.partition_point(|k| k < d)).collect();
    Ok(results.into_iter().map(|id| build.untranspose(id, &among_kept)).collect())
}

impl Window {
    pub fn padding(self) -> Padding {
        Padding { low: self.low, high: self.high, interior: self.base_dilation as i64 - 1 }
    }

    /// In how many places it fits along a dimension of `extent`.
    pub fn places(self, extent: usize) -> usize {
        let span = if self.size == 0 { 0 } else { (self.size - 1) * self.dilation + 1 };
        match self.padding().applied_to(extent) {
            padded if padded <= 0 || padded < span as i64 => 0,
            padded => (padded as usize - span) / self.stride + 1,
        }
    }

    /// The index into the padded operand, from that of the place and that within the window.
    pub fn axis(self, place: usize, within: usize) -> Axis {
        Axis::default().plus(place, self.stride).plus(within, self.dilation)
    }
}

/// Reads the windows of `sizes`, from a convolution's attributes or a reduction's.
pub fn windows(op: &Arguments, sizes: &[usize]) -> Result<Vec<Window>> {
    let fields = op.attributes().within(&["window"]);
    let count = sizes.len();
    let factors = |names: &[&str]| fields.each(names, count, 1, Some(1));
    let strides = factors(&["stride", "window_strides"])?;
    let base_dilations = factors(&["lhs_dilate", "base_dilations", "lhs_dilation"])?;
    let dilations = factors(&["rhs_dilate", "window_dilations", "rhs_dilation"])?;
    let edges = fields.each(&["pad", "padding"], 2 * count, i64::MIN, Some(0))?;
    let window = |d: usize| Window {
        size: sizes[d],
        stride: strides[d] as usize,
        dilation: dilations[d] as usize,
        base_dilation: base_dilations[d] as usize,
        low: edges[2 * d],
        high: edges[2 * d + 1],
    };
    Ok((0..count).map(window).collect())
}

/// The windows over the first operand, and the shape of their places.
fn sliding(op: &Arguments) -> Result<(Vec<Window>, Vec<usize>)> {
    let sizes = op.attributes().each(&["window_dimensions"], op.types[0].rank(), 1, None)?;
    let sizes =
        Type::new(Element::Bool, Vec::from_iter(sizes.into_iter().map(|size| size as usize)));
    ensure!(sizes.is_within_limit(), "the window is too large");
    let windows = windows(op, &sizes.shape)?;
    let along = || windows.iter().zip(&op.types[0].shape);
    let within = along().all(|(w, &n)| w.padding().applied_to(n) <= MAX_ELEMENTS as i64);
    ensure!(within, "with its padding it has more than {MAX_ELEMENTS} elements");
    let places = along().map(|(w, &n)| w.places(n)).collect();
    Ok((windows, places))
}

pub fn reduce_window<'a>(lowering: &mut Lowering<'a>, op: &Arguments<'a>) -> Result<Vec<ValueId>> {
    let (inputs, initial, body) = parts(lowering, op)?;
    let build = &mut lowering.build;
    let (windows, places) = sliding(op)?;
    let rank = windows.len();
    let order = build.order_in_memory(inputs[0]);
    // The places follow the order in memory; within a window the order stays the written one.
    let shape =
        [picked(&places, &order), windows.iter().map(|window| window.size).collect()].concat();
    let paddings: Vec<_> = order.iter().map(|&d| windows[d].padding()).collect();
    let view =
        View(order.iter().enumerate().map(|(at, &d)| windows[d].axis(at, rank + d)).collect());
    let patches = |(&input, &fill): (&ValueId, &ValueId)| {
        let input = build.transpose(input, &order);
        let input = padded(build, input, fill, &paddings)?;
        Ok(build.view(input, &shape, view.clone()))
    };
    let patches = inputs.iter().zip(&initial).map(patches).collect::<Result<Vec<_>>>()?;
    let results = reduced(build, &patches, &initial, rank, body);
    Ok(results.into_iter().map(|id| build.untranspose(id, &order)).collect())
}

pub fn select_and_scatter<'a>(lowering: &mut Lowering<'a>, op: &Arguments<'a>) -> Result<ValueId> {
    let [input, source, initial] = op.operands()?;
    let [select, scatter] = op.regions()?;
    let (windows, places) = sliding(op)?;
    let scalar = body_types(scatter, 1)?;
    let element = scalar[0].element;
    let [source, initial] = [source, initial].map(|id| lowering.build.convert(id, element));
    let expected = [Type::new(element, places), scalar[0].clone()];
    lowering.expect("the source and the initial value", &[source, initial], &expected)?;
    ensure!(
        windows.iter().all(|w| w.base_dilation == 1 && w.dilation == 1),
        "it takes no dilations"
    );
    let pair = [0, 1].map(|_| Type::new(op.types[0].element, []));
    let select = lowering.scalar_block(select, &pair, &[Type::new(Element::Bool, [])])?;
    let scatter = lowering.scalar_block(scatter, &[&scalar[..], &scalar].concat(), &scalar)?;
    let ty = Type::new(element, &*op.types[0].shape);
    Ok(lowering.build.add(
        ty,
        Op::SelectAndScatter(windows, select, scatter),
        &[input, source, initial],
    ))
}

/// The feature dimension of a batch normalisation, after checking its operands.
fn feature(op: &Arguments) -> Result<usize> {
    let ty = &op.types[0];
    let feature = op.attributes().dimension(&["feature_index"], ty.rank())?;
    let vector = Type::new(ty.element, [ty.shape[feature]]);
    let fit = ty.element.is_float() && op.types[1..].iter().all(|other| *other == vector);
    ensure!(fit, "it takes floats, and {vector} for each statistic");
    Ok(feature)
}

fn normalised(
    build: &mut Builder,
    op: &Arguments,
    [mean, variance]: [ValueId; 2],
) -> Result<ValueId> {
    let epsilon = op.attributes().float(&["epsilon"]).context("it has no `epsilon`")?;
    let epsilon = build.filled_like(variance, epsilon);
    let variance = build.call("add", &[variance, epsilon]);
    let deviation = build.call("sqrt", &[variance]);
    let along = [feature(op)?];
    let steps = [("sub", mean), ("div", deviation), ("mul", op.ids[1]), ("add", op.ids[2])];
    Ok(steps.into_iter().fold(op.ids[0], |value, (name, vector)| {
        let vector = build.broadcast(vector, &op.types[0].shape, &along);
        build.call(name, &[value, vector])
    }))
}

pub fn batch_norm_inference(lowering: &mut Lowering, op: &Arguments) -> Result<ValueId> {
    let [_, _, _, mean, variance] = op.operands()?;
    feature(op)?;
    normalised(&mut lowering.build, op, [mean, variance])
}

pub fn batch_norm_training(lowering: &mut Lowering, op: &Arguments) -> Result<Vec<ValueId>> {
    let build = &mut lowering.build;
    let [input, _, _] = op.operands()?;
    let feature = feature(op)?;
    let ty = &op.types[0];
    let order = [vec![feature], others(&[feature], ty.rank())?].concat();
    let average = |build: &mut Builder, value| {
        let value = build.transpose(value, &order);
        let sum = combine(build, "add", 0, value, 1);
        let count = build.filled_like(sum, (ty.count() / ty.shape[feature].max(1)) as f64);
        build.call("div", &[sum, count])
    };
    let wide = build.convert(input, ty.element.max(Element::F32));
    let mean = average(build, wide);
    let centre = build.broadcast(mean, &ty.shape, &[feature]);
    let centred = build.call("sub", &[wide, centre]);
    let squares = build.call("square", &[centred]);
    let [mean, variance] = [mean, average(build, squares)].map(|id| build.convert(id, ty.element));
    Ok(vec![normalised(build, op, [mean, variance])?, mean, variance])
}

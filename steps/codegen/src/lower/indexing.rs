//! Operations whose indices depend on data.

use anyhow::{Context, Result, ensure};
use mlkiln_stablehlo::{Element, Type};

use super::arguments::{Arguments, Fields, others, picked};
use super::elementwise::total_order;
use super::lowering::Lowering;
use super::reduction::{body_types, promoted};
use crate::program::{Block, Builder, Indexed, Indexing, Op, ValueId};

/// Checks a window of the first operand, whose start is the operands from `first_start` on.
fn check_window(op: &Arguments, first_start: usize, window: &Type) -> Result<()> {
    let whole = &op.types[0];
    let starts = &op.types[first_start..];
    let scalars = starts.iter().all(|start| start.rank() == 0 && start.element.is_integer());
    ensure!(scalars && starts.len() == whole.rank(), "it takes one integer for each dimension");
    let fits = (window.element, window.rank()) == (whole.element, whole.rank())
        && window.shape.iter().zip(&whole.shape).all(|(part, all)| part <= all);
    ensure!(fits, "{window} is no part of {whole}");
    Ok(())
}

pub fn dynamic_slice(lowering: &mut Lowering, op: &Arguments) -> Result<ValueId> {
    let element = lowering.build.element(op.first()?.0);
    let ty = Type::new(element, op.attributes().sizes(&["sizes", "slice_sizes"])?);
    check_window(op, 1, &ty)?;
    Ok(lowering.build.add(ty, Op::DynamicSlice, &op.ids))
}

pub fn dynamic_update(lowering: &mut Lowering, op: &Arguments) -> Result<ValueId> {
    check_window(op, 2, op.types.get(1).context("it has no update")?)?;
    Ok(lowering.build.add(op.types[0].clone(), Op::DynamicUpdate, &op.ids))
}

/// What gather and scatter call the same five lists of dimensions.
struct Names {
    window: &'static str,
    collapsed: &'static str,
    operand_batch: &'static str,
    indices_batch: &'static str,
    starts: &'static str,
}

const GATHER: Names = Names {
    window: "offset_dims",
    collapsed: "collapsed_slice_dims",
    operand_batch: "operand_batching_dims",
    indices_batch: "start_indices_batching_dims",
    starts: "start_index_map",
};

const SCATTER: Names = Names {
    window: "update_window_dims",
    collapsed: "inserted_window_dims",
    operand_batch: "input_batching_dims",
    indices_batch: "scatter_indices_batching_dims",
    starts: "scatter_dims_to_operand_dims",
};

/// Relates `windows`, a gather's result or a scatter's update, to `operand`. Also gives the
/// indices with their vectors along the last dimension.
fn indexing(
    build: &mut Builder,
    (fields, names): (Fields, &Names),
    operand: &[usize],
    indices: ValueId,
    windows: &[usize],
) -> Result<(Indexing, ValueId)> {
    ensure!(build.element(indices).is_integer(), "the indices must be integers");
    let mut shape = build.shape(indices);
    let vector = fields.size(&["index_vector_dim"], Some(0))?;
    let indices_batch = fields.dimensions(&[names.indices_batch], shape.len())?;
    if vector == shape.len() {
        shape.push(1);
    }
    let selecting = others(&[vector], shape.len()).context("in `index_vector_dim`")?;
    let of_operand = |name| fields.dimensions(&[name], operand.len());
    let starts = of_operand(names.starts)?;
    let operand_batch = of_operand(names.operand_batch)?;
    let spanned =
        others(&[of_operand(names.collapsed)?, operand_batch.clone()].concat(), operand.len())?;
    others(&[&starts[..], &operand_batch].concat(), operand.len())?;
    let window = fields.dimensions(&[names.window], windows.len())?;
    let batch = others(&window, windows.len())?;
    ensure!(starts.len() == shape[vector], "`{}` must have {} items", names.starts, shape[vector]);
    ensure!(window.len() == spanned.len(), "`{}` must have {} items", names.window, spanned.len());
    let expected = picked(&shape, &selecting);
    ensure!(picked(windows, &batch) == expected, "the indices select {expected:?} windows");
    ensure!(operand_batch.len() == indices_batch.len(), "the batching dimensions must be pairs");

    let place = |list: &[usize], dimension| list.iter().position(|&item| item == dimension);
    let indexed = |dimension: usize| {
        let mut offset = place(&spanned, dimension).map(|at| window[at]);
        let size = offset.map_or(1, |along| windows[along]);
        if let Some(pair) = place(&operand_batch, dimension) {
            let along = place(&selecting, indices_batch[pair]).map(|at| batch[at]);
            offset = along.filter(|&along| windows[along] == operand[dimension]);
            ensure!(offset.is_some(), "the batching dimensions must have the same extents");
        }
        ensure!(
            offset.is_none() || size <= operand[dimension].max(1),
            "a window exceeds the operand"
        );
        Ok(Indexed { start: place(&starts, dimension), offset, size })
    };
    let dimensions = (0..operand.len()).map(indexed).collect::<Result<_>>()?;
    let indices = build.reshape(indices, &shape);
    Ok((
        Indexing { batch, dimensions },
        build.transpose(indices, &[selecting, vec![vector]].concat()),
    ))
}

pub fn gather(lowering: &mut Lowering, op: &Arguments) -> Result<ValueId> {
    let [operand, indices] = op.operands()?;
    let from = &op.types[0];
    let ty = Type::new(from.element, &*op.result()?.shape);
    let fields = op.attributes().within(&["dimension_numbers"]);
    let (indexing, indices) =
        indexing(&mut lowering.build, (fields, &GATHER), &from.shape, indices, &ty.shape)?;
    let sizes = op.attributes().each(&["slice_sizes"], from.rank(), 0, None)?;
    let agree = indexing.dimensions.iter().zip(sizes).all(|(d, size)| d.size as i64 == size);
    ensure!(ty.count() == 0 || agree, "`slice_sizes` does not give {ty}");
    ensure!(ty.count() == 0 || from.count() > 0, "there is nothing to gather in {from}");
    Ok(lowering.build.gather(ty, indexing, [operand, indices]))
}

pub fn scatter<'a>(lowering: &mut Lowering<'a>, op: &Arguments<'a>) -> Result<Vec<ValueId>> {
    let count = op.ids.len() / 2;
    let [region] = op.regions()?;
    ensure!(count > 0 && op.ids.len() % 2 == 1, "it takes inputs, indices, and as many updates");
    let scalars = body_types(region, count)?;
    let inputs = promoted(&mut lowering.build, &op.ids[..count], &scalars)?;
    let updates = promoted(&mut lowering.build, &op.ids[count + 1..], &scalars)?;
    let fields = (op.attributes().within(&["scatter_dimension_numbers"]), &SCATTER);
    let shape = &op.types[0].shape;
    let windows = &op.types[count + 1].shape;
    let (indexing, indices) = indexing(&mut lowering.build, fields, shape, op.ids[count], windows)?;
    let body = lowering.scalar_block(region, &[&scalars[..], &scalars].concat(), &scalars)?;
    if shape.contains(&0) {
        return Ok(inputs);
    }
    let types = lowering.types(&inputs);
    let operands = [inputs, vec![indices], updates].concat();
    Ok(lowering.build.add_many(types, Op::Scatter(indexing, body), &operands))
}

/// Sorts along the last dimension. It is always stable.
fn sorted(build: &mut Builder, inputs: &[ValueId], before: Block) -> Vec<ValueId> {
    let mut types: Vec<_> = inputs.iter().map(|&id| build.ty(id).clone()).collect();
    types.push(Type::new(Element::I32, [2, types[0].shape[types[0].rank() - 1]]));
    build.add_many(types, Op::Sort(before), inputs)[..inputs.len()].to_vec()
}

pub fn sort<'a>(lowering: &mut Lowering<'a>, op: &Arguments<'a>) -> Result<Vec<ValueId>> {
    let [region] = op.regions()?;
    let shape = lowering.build.shape(op.first()?.0);
    ensure!(op.types.iter().all(|ty| ty.shape == shape), "the shapes must be the same");
    let rank = shape.len() as i64;
    let along = op.attributes().each(&["dimension"], 1, -rank, Some(-1))?[0];
    ensure!(along < rank, "`dimension` must be below {rank}");
    let along = along.rem_euclid(rank) as usize;
    let order = [others(&[along], shape.len())?, vec![along]].concat();
    let pairs: Vec<_> =
        op.types.iter().flat_map(|ty| [0, 1].map(|_| Type::new(ty.element, []))).collect();
    let before = lowering.scalar_block(region, &pairs, &[Type::new(Element::Bool, [])])?;
    let inputs: Vec<_> = op.ids.iter().map(|&id| lowering.build.transpose(id, &order)).collect();
    let results = sorted(&mut lowering.build, &inputs, before);
    Ok(results.into_iter().map(|id| lowering.build.untranspose(id, &order)).collect())
}

pub fn top_k(lowering: &mut Lowering, op: &Arguments) -> Result<Vec<ValueId>> {
    let build = &mut lowering.build;
    let [values] = op.operands()?;
    let ty = &op.types[0];
    let fields = op.attributes().within(&["mhlo.attributes"]);
    let k = fields.size(&["k"], None)?;
    let mut shape = ty.shape.clone();
    let largest = fields.size(&["largest"], Some(1))? == 1;
    *shape
        .last_mut()
        .filter(|last| **last >= k)
        .with_context(|| format!("{ty} has no {k} in a row"))? = k;
    let places = build.add(Type::new(Element::I32, &*ty.shape), Op::Iota(ty.rank() - 1), &[]);
    let scalars = [ty.element, ty.element, Element::I32, Element::I32].map(|e| Type::new(e, []));
    let (mut before, outer) = build.open(&scalars, true);
    let keys = [0, 1].map(|side| total_order(build, before.arguments[side]));
    before.results = vec![build.predicate(if largest { "gt" } else { "lt" }, &keys)];
    build.close(outer);
    let results = sorted(build, &[values, places], before);
    Ok(results.into_iter().map(|id| build.slice(id, &shape, |_| (0, 1))).collect())
}

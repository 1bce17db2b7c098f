//! Matrix products: a sum over the product of two views, or a tiled [`Product`].

use anyhow::{Result, ensure};
use mlkiln_stablehlo::{Attribute, Element};

use super::arguments::{Arguments, others, picked};
use super::lowering::Lowering;
use super::reduction::combine;
use super::tiling::{Factors, Size, rounded_up, tiled};
use crate::program::{Axis, Builder, Op, Product, Scalar, ValueId, View};

/// Both operands in the type that sums are kept in: the result's, and at least `f32` for floats.
pub fn widened(build: &mut Builder, op: &Arguments) -> Result<[ValueId; 2]> {
    let element = op.result()?.element;
    let element = if element.is_half() { Element::F32 } else { element };
    Ok(op.operands()?.map(|id| build.convert(id, element)))
}

/// Multiplies two views of `shape`, and sums over all but its first `kept` dimensions.
pub fn sum_of_products(
    build: &mut Builder,
    views: [(ValueId, Vec<Axis>); 2],
    shape: &[usize],
    kept: usize,
) -> ValueId {
    let factors = views.map(|(id, axes)| build.view(id, shape, View(axes)));
    // `add` rather than `call`: this huge tensor is never stored, so it must not be folded.
    let ty = build.ty(factors[0]).clone();
    let products = build.add(ty, Op::Map(Scalar::Call("mul")), &factors);
    combine(build, "add", 0, products, kept)
}

/// Multiplies `[groups, rows, terms]` by `[groups, terms, columns]` in tiles.
fn tiled_matrices(
    build: &mut Builder,
    factors: Factors,
    groups: usize,
    &Size { rows, terms, columns, .. }: &Size,
) -> Result<ValueId> {
    let together = factors.terms_at_once(build);
    let left = build.reshape(factors.left, &[groups, rows, terms]);
    let left = rounded_up(build, left, 2, together)?;
    let right = build.reshape(factors.right, &[groups, terms, columns]);
    let right = rounded_up(build, right, 1, together)?;
    let depth = terms.next_multiple_of(together);
    let product = Product {
        groups,
        group_step: rows * depth,
        rows: vec![(rows, depth as i64)],
        taps: vec![0],
        depth,
        columns,
        has_groups_last: false,
        is_depthwise: false,
    };
    tiled(build, Factors { left, right, ..factors }, product, terms)
}

pub fn dot(lowering: &mut Lowering, op: &Arguments) -> Result<ValueId> {
    op.operands::<2>()?;
    ensure!(op.types.iter().all(|ty| (1..=2).contains(&ty.rank())), "it takes vectors or matrices");
    contract(&mut lowering.build, op, [vec![], vec![]], [vec![op.types[0].rank() - 1], vec![0]])
}

pub fn dot_general(lowering: &mut Lowering, op: &Arguments) -> Result<ValueId> {
    let fields = op.attributes().within(&["dot_dimension_numbers"]);
    let pair = |role: &str| -> Result<[Vec<usize>; 2]> {
        let name = format!("{role}_dims");
        if let Some(Attribute::List(sides)) = fields.0.get(&[&name]) {
            let even = matches!(&sides[..], [Attribute::List(a), Attribute::List(b)] if a.len() == b.len());
            ensure!(even, "`{name}` must be two lists of one length");
        }
        let both = fields.sizes(&[&name])?;
        let (left, right) = both.split_at(both.len() / 2);
        let side = |side: &str| fields.sizes(&[&format!("{side}_{role}_dimensions")]);
        Ok([[left, &side("lhs")?].concat(), [right, &side("rhs")?].concat()])
    };
    contract(&mut lowering.build, op, pair("batching")?, pair("contracting")?)
}

fn contract(
    build: &mut Builder,
    op: &Arguments,
    batch: [Vec<usize>; 2],
    summed: [Vec<usize>; 2],
) -> Result<ValueId> {
    let [left, right] = widened(build, op)?;
    let free =
        |side: usize| others(&[&batch[side][..], &summed[side]].concat(), op.types[side].rank());
    let free = [free(0)?, free(1)?];
    let extents = |side: usize, of: &[Vec<usize>; 2]| picked(&op.types[side].shape, &of[side]);
    let paired =
        extents(0, &batch) == extents(1, &batch) && extents(0, &summed) == extents(1, &summed);
    ensure!(paired, "the paired dimensions of {} and {} differ", op.types[0], op.types[1]);
    let parts = [extents(0, &batch), extents(0, &free), extents(1, &free), extents(0, &summed)];
    let ty = op.result()?;
    let shape = parts[..3].concat();
    ensure!(ty.shape == shape, "the result's shape is {shape:?}, not that of {ty}");
    let [groups, rows, columns, depth] =
        parts.each_ref().map(|part| part.iter().product::<usize>());
    let left = build.transpose(left, &[&batch[0][..], &free[0], &summed[0]].concat());
    let right = build.transpose(right, &[&batch[1][..], &summed[1], &free[1]].concat());
    let size = Size { rows, terms: depth, columns, is_depthwise: false };
    let matrices = build.reshape(right, &[groups, depth, columns]);
    let sums = if let Some(factors) = Factors::of(build, [left, matrices], &size) {
        tiled_matrices(build, factors, groups, &size)?
    } else {
        let first = |part: usize| parts[..part].iter().map(Vec::len).sum();
        let axes = |of: [usize; 3]| {
            of.into_iter().flat_map(|p| first(p)..first(p + 1)).map(Axis::along).collect()
        };
        let views = [(left, axes([0, 1, 3])), (right, axes([0, 3, 2]))];
        sum_of_products(build, views, &parts.concat(), shape.len())
    };
    let sums = build.reshape(sums, &shape);
    Ok(build.convert(sums, ty.element))
}

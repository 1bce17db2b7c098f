//! Matrix products: a sum over the product of two views, or a tiled [`Product`].

use anyhow::{Result, ensure};
use mlkiln_stablehlo::{Attribute, Element, Number, Type};

use super::arguments::{Arguments, others, picked};
use super::lowering::Lowering;
use super::reduction::combine;
use super::shape::{Padding, padded};
use crate::program::{Axis, Builder, Op, Product, Scalar, ValueId, View};

/// The widths of panels that the runtime has kernels for.
const NARROW_PANEL: usize = 16;
const WIDE_PANEL: usize = 64;
/// With fewer columns, most of a panel would be padding.
const FEWEST_COLUMNS: usize = 4;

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

/// Whether a product with so many `columns` is left to the tiled kernel.
pub fn is_tiled(build: &Builder, [left, right]: [ValueId; 2], columns: usize) -> bool {
    let filled = build.ty(left).count() > 0 && build.ty(right).count() > 0;
    build.tiles && filled && build.element(left) == Element::F32 && columns >= FEWEST_COLUMNS
}

/// Multiplies by `right`, of shape `[groups, depth, columns]`. Gives `[groups, rows.., columns]`.
/// Packing `right` is a view like any other: folded if it is constant, else a step of the run.
pub fn tiled(
    build: &mut Builder,
    left: ValueId,
    right: ValueId,
    product: Product,
) -> Result<ValueId> {
    let depth = build.ty(right).shape[1];
    let columns = build.ty(right).shape[2];
    let width = if columns > 2 * NARROW_PANEL { WIDE_PANEL } else { NARROW_PANEL };
    let panels = columns.div_ceil(width);
    let zero = build.filled(&Type::new(Element::F32, []), Number::Integer(0));
    let extra = Padding { high: (panels * width - columns) as i64, ..Padding::default() };
    let right = padded(build, right, zero, &[Padding::default(), Padding::default(), extra])?;
    let axes = vec![Axis::along(0), Axis::along(2), Axis::along(3).plus(1, width)];
    let packed = build.view(right, &[product.groups, panels, depth, width], View(axes));
    let rows = product.rows.iter().map(|(extent, _)| *extent);
    let shape =
        |columns| Vec::from_iter([product.groups].into_iter().chain(rows.clone()).chain([columns]));
    let whole = Type::new(Element::F32, shape(panels * width));
    let wanted = shape(columns);
    ensure!(whole.is_within_limit(), "the result is too large");
    let whole = build.add(whole, Op::Product(product), &[left, packed]);
    Ok(build.slice(whole, &wanted, |_| (0, 1)))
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
    let sums = if is_tiled(build, [left, right], columns) {
        let right = build.reshape(right, &[groups, depth, columns]);
        let group_step = rows * depth;
        let rows = vec![(rows, depth as i64)];
        tiled(build, left, right, Product { groups, group_step, rows, taps: vec![0], depth })?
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

//! Turning a sum of products into a [`Product`] for the runtime's tiles, with its weights packed.

use anyhow::{Result, ensure};
use mlkiln_stablehlo::{Element, Number, Type};

use super::bytes::{byte_operands, split_zero_points};
use super::shape::{Padding, padded};
use crate::program::{Axis, Builder, Op, PANEL, Product, Scalar, ValueId, View};

/// With fewer columns most of a panel is padding, and tiles pay only if many rows share it.
const FEWEST_COLUMNS: usize = 4;
const MANY_ROWS: usize = 32;

/// The operands of a product that is left to the tiles.
#[derive(Clone, Copy)]
pub struct Factors {
    /// `f32` or `i16`.
    pub left: ValueId,
    /// `f32` or `i8`, or `i16` for a depthwise convolution whose weights need it. Its last
    /// dimension is the columns of all groups, or of one.
    pub right: ValueId,
    /// What is to be added to the weights of each column, if they do not fit `i8` as they are.
    pub offsets: Option<ValueId>,
}

/// The sizes of one group of a product.
pub struct Size {
    pub rows: usize,
    pub terms: usize,
    pub columns: usize,
    pub is_depthwise: bool,
}

impl Factors {
    /// The operands in the types of a tile, if there is one for them.
    pub fn of(build: &mut Builder, [left, right]: [ValueId; 2], size: &Size) -> Option<Self> {
        let is_empty = build.ty(left).count() == 0 || build.ty(right).count() == 0;
        let is_narrow = size.columns < FEWEST_COLUMNS && size.rows < MANY_ROWS;
        if is_empty || is_narrow {
            return None;
        }
        let has_float_tiles = build.tiles && build.element(left) == Element::F32;
        let floats = has_float_tiles.then_some(Self { left, right, offsets: None });
        Self::of_bytes(build, [left, right], size).or(floats)
    }

    fn of_bytes(build: &mut Builder, operands: [ValueId; 2], size: &Size) -> Option<Self> {
        let bytes = byte_operands(build, operands, size.terms)?;
        let (right, offsets) = if bytes.right_fits_a_byte {
            (build.convert(bytes.right, Element::I8), None)
        } else if size.is_depthwise {
            (bytes.right, None)
        } else {
            let (weights, offsets) = split_zero_points(build.as_constant(bytes.right)?)?;
            (build.constant(weights), Some(build.constant(offsets)))
        };
        // The layers that follow must leave the result as the tiles lay it out.
        build.keeps_order = true;
        Some(Self { left: bytes.left, right, offsets })
    }

    /// What the number of neighbouring terms must be a multiple of: integers go in pairs.
    pub fn terms_at_once(&self, build: &Builder) -> usize {
        if build.element(self.right) == Element::I8 { 2 } else { 1 }
    }
}

/// `id` with zeros that make the extent of `dimension` a multiple of `multiple`.
pub fn rounded_up(
    build: &mut Builder,
    id: ValueId,
    dimension: usize,
    multiple: usize,
) -> Result<ValueId> {
    let ty = build.ty(id).clone();
    let mut paddings = vec![Padding::default(); ty.rank()];
    let extent = ty.shape[dimension];
    paddings[dimension].high = (extent.next_multiple_of(multiple) - extent) as i64;
    let zero = build.filled(&Type::new(ty.element, []), Number::Integer(0));
    padded(build, id, zero, &paddings)
}

/// Multiplies by `factors.right`, of shape `[groups, terms, columns]`. The result has the
/// [shape](Product::shape) of `product`. At each tap, the terms after the first `run` are padding.
pub fn tiled(
    build: &mut Builder,
    factors: Factors,
    product: Product,
    run: usize,
) -> Result<ValueId> {
    let sums = multiplied(build, factors.left, factors.right, product.clone())?;
    let Some(offsets) = factors.offsets else { return Ok(sums) };
    // Each column's offset counts once for each element of a row, so it takes the rows' sums.
    let shape = product.shape();
    let ones = Type::new(Element::I8, [product.groups, product.taps.len(), run]);
    let ones = build.filled(&ones, Number::Integer(1));
    let ones = rounded_up(build, ones, 2, product.depth)?;
    let ones = build.reshape(ones, &[product.groups, product.taps.len() * product.depth, 1]);
    let row_sums =
        multiplied(build, factors.left, ones, Product { columns: 1, ..product.clone() })?;
    let row_sums = build.broadcast(row_sums, &shape, &[0, 1, 2]);
    let column = match build.ty(offsets).count() == product.columns {
        true => Axis::along(2),
        false => Axis::along(2).plus(usize::from(product.has_groups_last), product.columns),
    };
    let offsets = build.view(offsets, &shape, View(vec![column]));
    let missing = build.call("mul", &[row_sums, offsets]);
    Ok(build.call("add", &[sums, missing]))
}

/// Packing `right` is a view like any other: folded if it is constant, else a step of the run.
fn multiplied(
    build: &mut Builder,
    left: ValueId,
    right: ValueId,
    product: Product,
) -> Result<ValueId> {
    let right = rounded_up(build, right, 2, PANEL)?;
    let Type { element, shape } = build.ty(right).clone();
    let together = if element == Element::I8 && !product.is_depthwise { 2 } else { 1 };
    let axes =
        vec![Axis::along(0), Axis::along(4).plus(2, together), Axis::along(3).plus(1, PANEL)];
    let packed = [shape[0], shape[2] / PANEL, shape[1] / together, PANEL, together];
    let mut packed = build.view(right, &packed, View(axes));
    if element == Element::I8 && product.is_depthwise {
        // `add` rather than `convert`, which would fold: the weights are widened during the run.
        let wide = Type::new(Element::I16, build.shape(packed));
        packed = build.add(wide, Op::Map(Scalar::Convert), &[packed]);
    }
    let ty = Type::new(if element.is_float() { element } else { Element::I32 }, product.shape());
    ensure!(ty.is_within_limit(), "the result is too large");
    Ok(build.add(ty, Op::Product(product), &[left, packed]))
}

//! Matrix products and convolutions: a sum over the product of two views, or a tiled [`Product`].

use anyhow::{Context, Result, bail, ensure};
use mlkiln_stablehlo::{Attribute, Element, Number, Type, strides};

use super::arguments::{Fields, others, picked};
use super::reduction::{combine, windows};
use super::shape::{Padding, padded, reversed};
use super::{Arguments, Lowering};
use crate::program::{Axis, Builder, Id, Op, Product, View, Window};

/// The widths of panels that the runtime has kernels for.
const NARROW_PANEL: usize = 16;
const WIDE_PANEL: usize = 64;
/// With fewer columns, most of a panel would be padding.
const FEWEST_COLUMNS: usize = 4;
/// The most taps of a depthwise convolution that are written out.
const MOST_UNROLLED_TAPS: usize = 49;
/// The most taps of a tiled convolution, whose offsets are a table in the source.
const MOST_TILED_TAPS: usize = 1 << 14;

/// Both operands in the type that sums are kept in: the result's, and at least `f32` for floats.
fn widened(build: &mut Builder, op: &Arguments) -> Result<[Id; 2]> {
    let element = op.result()?.element;
    let element = if element.is_half() { Element::F32 } else { element };
    Ok(op.operands()?.map(|id| build.convert(id, element)))
}

fn sum_of_products(
    build: &mut Builder,
    views: [(Id, Vec<Axis>); 2],
    shape: &[usize],
    kept: usize,
) -> Id {
    let factors = views.map(|(id, axes)| build.view(id, shape, View(axes)));
    // As it is, so that this tensor, which is never stored, is not folded either.
    let ty = build.ty(factors[0]).clone();
    let products = build.add(ty, Op::Map(crate::program::Scalar::Call("mul")), &factors);
    combine(build, "add", 0, products, kept)
}

fn is_tiled(build: &Builder, [left, right]: [Id; 2], columns: usize) -> bool {
    let filled = build.ty(left).count() > 0 && build.ty(right).count() > 0;
    build.tiles && filled && build.element(left) == Element::F32 && columns >= FEWEST_COLUMNS
}

/// Multiplies by `right`, of shape `[groups, depth, columns]`. Gives `[groups, rows.., columns]`.
/// Packing `right` is a view like any other: folded if it is constant, else a step of the run.
fn tiled(build: &mut Builder, left: Id, right: Id, product: Product) -> Result<Id> {
    let (depth, columns) = (build.ty(right).shape[1], build.ty(right).shape[2]);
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
    let (whole, wanted) = (Type::new(Element::F32, shape(panels * width)), shape(columns));
    ensure!(whole.is_within_limit(), "the result is too large");
    let whole = build.add(whole, Op::Product(product), &[left, packed]);
    Ok(build.slice(whole, &wanted, |_| (0, 1)))
}

pub fn dot(l: &mut Lowering, op: &Arguments) -> Result<Id> {
    op.operands::<2>()?;
    ensure!(op.types.iter().all(|ty| (1..=2).contains(&ty.rank())), "it takes vectors or matrices");
    contract(&mut l.build, op, [vec![], vec![]], [vec![op.types[0].rank() - 1], vec![0]])
}

pub fn dot_general(l: &mut Lowering, op: &Arguments) -> Result<Id> {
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
    contract(&mut l.build, op, pair("batching")?, pair("contracting")?)
}

fn contract(
    build: &mut Builder,
    op: &Arguments,
    batch: [Vec<usize>; 2],
    summed: [Vec<usize>; 2],
) -> Result<Id> {
    let [left, right] = widened(build, op)?;
    let free =
        |side: usize| others(&[&batch[side][..], &summed[side]].concat(), op.types[side].rank());
    let free = [free(0)?, free(1)?];
    let extents = |side: usize, of: &[Vec<usize>; 2]| picked(&op.types[side].shape, &of[side]);
    let paired =
        extents(0, &batch) == extents(1, &batch) && extents(0, &summed) == extents(1, &summed);
    ensure!(paired, "the paired dimensions of {} and {} differ", op.types[0], op.types[1]);
    let parts = [extents(0, &batch), extents(0, &free), extents(1, &free), extents(0, &summed)];
    let (ty, shape) = (op.result()?, parts[..3].concat());
    ensure!(ty.shape == shape, "the result's shape is {shape:?}, not that of {ty}");
    let [groups, rows, columns, depth] =
        parts.each_ref().map(|part| part.iter().product::<usize>());
    let left = build.transpose(left, &[&batch[0][..], &free[0], &summed[0]].concat());
    let right = build.transpose(right, &[&batch[1][..], &summed[1], &free[1]].concat());
    let sums = if is_tiled(build, [left, right], columns) {
        let right = build.reshape(right, &[groups, depth, columns]);
        let (group_step, rows) = (rows * depth, vec![(rows, depth as i64)]);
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

/// The dimensions of the input, the kernel and the result, in the orders `[b, spatial.., f]`,
/// `[spatial.., i, o]` and `[b, spatial.., f]`.
fn layouts(fields: Fields, rank: usize) -> Result<[Vec<usize>; 3]> {
    let Some(Attribute::List(lists)) = fields.0.get(&["dim_numbers", "dimension_numbers"]) else {
        bail!("it has no dimension numbers");
    };
    let spatial: Vec<_> = (0..rank - 2).map(|dimension| dimension.to_string()).collect();
    let layout = |which: usize, before: &[&str], after: &[&str]| {
        let Attribute::List(labels) = lists.get(which)? else { return None };
        let place = |wanted: &str| {
            labels.iter().position(|label| match label {
                Attribute::Word(word) => word == wanted,
                Attribute::Number(number) => number.to_string() == wanted,
                _ => false,
            })
        };
        let wanted =
            before.iter().copied().chain(spatial.iter().map(|s| &**s)).chain(after.iter().copied());
        wanted.map(place).collect::<Option<Vec<_>>>().filter(|_| labels.len() == rank)
    };
    let all = || {
        Some([layout(0, &["b"], &["f"])?, layout(1, &[], &["i", "o"])?, layout(2, &["b"], &["f"])?])
    };
    all().with_context(|| format!("the dimension numbers must name each of {rank} dimensions once"))
}

/// A convolution of a padded input `[batch, spatial.., features]` with a kernel
/// `[spatial.., inputs, outputs]`.
struct Convolution {
    input: Id,
    kernel: Id,
    windows: Vec<Window>,
    /// The result's batch and spatial extents.
    places: Vec<usize>,
    groups: usize,
    /// Whether the groups divide the batch rather than the features.
    batch_groups: bool,
    /// The input and the output features of one group.
    inputs: usize,
    outputs: usize,
}

pub fn convolution(l: &mut Lowering, op: &Arguments) -> Result<Id> {
    let (build, fields, ty) = (&mut l.build, op.attributes(), op.result()?);
    let ([input, kernel], rank) = (widened(build, op)?, ty.rank());
    ensure!(rank >= 2 && op.types.iter().all(|ty| ty.rank() == rank), "the ranks must be the same");
    let [input_order, kernel_order, result_order] = layouts(fields, rank)?;
    let (from, taps) =
        (picked(&op.types[0].shape, &input_order), picked(&op.types[1].shape, &kernel_order));
    let (inputs, outputs) = (taps[rank - 2], taps[rank - 1]);
    let by_feature = fields.size(&["feature_group_count"], Some(1))?;
    let by_batch = fields.size(&["batch_group_count"], Some(1))?;
    let groups = by_feature * by_batch;
    let divides = groups > 0 && outputs % groups == 0 && from[0] % by_batch == 0;
    let fit = divides && by_feature.min(by_batch) == 1 && from[rank - 1] == inputs * by_feature;
    ensure!(fit, "the features and groups of {} and {} do not fit", op.types[0], op.types[1]);
    let windows = windows(op, &taps[..rank - 2])?;
    let spatial = windows.iter().zip(&from[1..]).map(|(window, &extent)| window.places(extent));
    let places: Vec<_> = [from[0] / by_batch].into_iter().chain(spatial).collect();
    let shape = [&places[..], &[outputs]].concat();
    let fits = picked(&ty.shape, &result_order) == shape;
    ensure!(fits, "the result's batch, spatial and feature extents are {shape:?}, unlike {ty}");

    let flips =
        fields.within(&["window"]).each(&["reverse", "window_reversal"], rank - 2, 0, Some(0))?;
    let kernel = build.transpose(kernel, &kernel_order);
    let kernel = reversed(build, kernel, &Vec::from_iter((0..rank - 2).filter(|&d| flips[d] != 0)));
    let mut paddings = vec![Padding::default(); rank];
    windows
        .iter()
        .zip(&mut paddings[1..])
        .for_each(|(window, padding)| *padding = window.padding());
    let zero = build.filled(&Type::new(build.element(input), []), Number::Integer(0));
    let input = build.transpose(input, &input_order);
    let input = padded(build, input, zero, &paddings)?;
    let (outputs, batch_groups) = (outputs / groups, by_batch > 1);
    let it = Convolution { input, kernel, windows, places, groups, batch_groups, inputs, outputs };
    let tap_count: usize = taps[..rank - 2].iter().product();
    let depthwise = (inputs, outputs) == (1, 1) && (1..=MOST_UNROLLED_TAPS).contains(&tap_count);
    let listable = ty.count() > 0 && tap_count <= MOST_TILED_TAPS;
    let sums = match () {
        () if listable && is_tiled(build, [input, kernel], outputs) => it.tiled(build)?,
        () if build.tiles && depthwise && !batch_groups => it.depthwise(build),
        () => it.summed(build),
    };
    let sums = build.reshape(sums, &shape);
    let sums = build.untranspose(sums, &result_order);
    Ok(build.convert(sums, ty.element))
}

impl Convolution {
    fn sizes(&self) -> Vec<usize> {
        self.windows.iter().map(|window| window.size).collect()
    }

    /// The index of each of the kernel's taps, in row-major order.
    fn taps(windows: &[Window]) -> Vec<Vec<usize>> {
        windows.iter().fold(vec![Vec::new()], |taps, window| {
            taps.iter()
                .flat_map(|tap| (0..window.size).map(|at| [&tap[..], &[at]].concat()))
                .collect()
        })
    }

    /// Sums over `[batch, places.., group, output | taps.., input]`.
    fn summed(&self, build: &mut Builder) -> Id {
        let (group, spatial) = (self.places.len(), self.windows.len());
        let (output, tap, input) = (group + 1, group + 2, group + 2 + spatial);
        let (batch, feature) = match self.batch_groups {
            true => (Axis::along(0).plus(group, self.places[0]), Axis::along(input)),
            false => (Axis::along(0), Axis::along(input).plus(group, self.inputs)),
        };
        let slid = self.windows.iter().enumerate().map(|(d, window)| window.axis(1 + d, tap + d));
        let patches = [batch].into_iter().chain(slid).chain([feature]).collect();
        let weights =
            (tap..=input).map(Axis::along).chain([Axis::along(output).plus(group, self.outputs)]);
        let shape = [&self.places[..], &[self.groups, self.outputs], &self.sizes(), &[self.inputs]]
            .concat();
        sum_of_products(
            build,
            [(self.input, patches), (self.kernel, weights.collect())],
            &shape,
            tap,
        )
    }

    /// One elementwise expression with a term for each tap, which vectorises along the features.
    fn depthwise(&self, build: &mut Builder) -> Id {
        let (shape, feature) = ([&self.places[..], &[self.groups]].concat(), self.places.len());
        let mut sum =
            build.filled(&Type::new(build.element(self.input), &*shape), Number::Integer(0));
        for tap in Self::taps(&self.windows) {
            let patch =
                build.slice(self.input, &shape, |d| match self.windows.get(d.wrapping_sub(1)) {
                    Some(window) => ((tap[d - 1] * window.dilation) as i64, window.stride as i64),
                    None => (0, 1),
                });
            let fixed =
                tap.iter().chain(&[0]).map(|&at| Axis { start: at as i64, steps: Vec::new() });
            let weight = build.view(
                self.kernel,
                &shape,
                View(fixed.chain([Axis::along(feature)]).collect()),
            );
            let term = build.call("mul", &[patch, weight]);
            sum = build.call("add", &[sum, term]);
        }
        sum
    }

    fn tiled(&self, build: &mut Builder) -> Result<Id> {
        let steps = strides(&build.shape(self.input));
        let moves = [1].into_iter().chain(self.windows.iter().map(|window| window.stride as i64));
        let rows = self.places.iter().zip(moves.zip(&steps));
        let rows = rows.map(|(&n, (by, step))| (n, if n > 1 { by * step } else { 0 })).collect();
        // Neighbouring taps of the last spatial dimension are one run in memory.
        let whole_features = self.groups == 1 || self.batch_groups;
        let (outer, depth) = match self.windows.split_last() {
            Some((last, outer)) if whole_features && last.dilation == 1 => {
                (outer, last.size * self.inputs)
            }
            _ => (&self.windows[..], self.inputs),
        };
        let offset = |tap: &Vec<usize>| {
            (0..tap.len()).map(|d| (tap[d] * outer[d].dilation) as i64 * steps[1 + d]).sum()
        };
        let taps: Vec<i64> = Self::taps(outer).iter().map(offset).collect();
        let group_step =
            if self.batch_groups { self.places[0] * steps[0] as usize } else { self.inputs };
        let weights = build.reshape(self.kernel, &[taps.len() * depth, self.groups, self.outputs]);
        let weights = build.transpose(weights, &[1, 0, 2]);
        let product = Product { groups: self.groups, group_step, rows, taps, depth };
        let sums = tiled(build, self.input, weights, product)?;
        let last = self.places.len() + 1;
        Ok(build.transpose(sums, &Vec::from_iter((1..last).chain([0, last]))))
    }
}

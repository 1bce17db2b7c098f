//! Convolutions, in any layout and with padding, dilation and groups.

use anyhow::{Context, Result, bail, ensure};
use mlkiln_stablehlo::{Attribute, Number, Type, strides};

use super::arguments::{Arguments, Fields, picked};
use super::contraction::{sum_of_products, widened};
use super::lowering::Lowering;
use super::reduction::windows;
use super::shape::{Padding, padded, reversed};
use super::tiling::{Factors, Size, rounded_up, tiled};
use crate::program::{Axis, Builder, PANEL, Product, ValueId, Window};

/// The most taps of a tiled convolution, whose offsets are a table in the source.
const MOST_TILED_TAPS: usize = 1 << 14;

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

/// A convolution of an input `[batch, spatial.., features]` with a kernel
/// `[spatial.., inputs, outputs]`.
struct Convolution {
    input: ValueId,
    kernel: ValueId,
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

pub fn convolution(lowering: &mut Lowering, op: &Arguments) -> Result<ValueId> {
    let build = &mut lowering.build;
    let fields = op.attributes();
    let ty = op.result()?;
    let [input, kernel] = widened(build, op)?;
    let rank = ty.rank();
    ensure!(rank >= 2 && op.types.iter().all(|ty| ty.rank() == rank), "the ranks must be the same");
    let [input_order, kernel_order, result_order] = layouts(fields, rank)?;
    let from = picked(&op.types[0].shape, &input_order);
    let taps = picked(&op.types[1].shape, &kernel_order);
    let inputs = taps[rank - 2];
    let outputs = taps[rank - 1];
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
    let input = build.transpose(input, &input_order);
    let outputs = outputs / groups;
    let batch_groups = by_batch > 1;
    let convolution =
        Convolution { input, kernel, windows, places, groups, batch_groups, inputs, outputs };
    let sums = match convolution.factors(build) {
        Some(factors) if convolution.is_depthwise() => convolution.depthwise(build, factors)?,
        Some(factors) => convolution.tiled(build, factors)?,
        None => convolution.summed(build)?,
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

    /// Whether each result has one channel of the input to itself. With many results for each
    /// channel, the tiles of a grouped convolution are as full.
    fn is_depthwise(&self) -> bool {
        self.inputs == 1 && self.outputs < PANEL / 2 && self.groups > 1 && !self.batch_groups
    }

    /// The input and the kernel for the tiles, if those take them.
    fn factors(&self, build: &mut Builder) -> Option<Factors> {
        let tap_count: usize = self.sizes().iter().product();
        let rows = self.places.iter().product();
        let is_depthwise = self.is_depthwise();
        let columns = if is_depthwise { self.groups * self.outputs } else { self.outputs };
        let size = Size { rows, terms: tap_count * self.inputs, columns, is_depthwise };
        let is_listable = rows > 0 && tap_count <= MOST_TILED_TAPS;
        is_listable.then(|| Factors::of(build, [self.input, self.kernel], &size)).flatten()
    }

    /// `input` with the windows' padding, and with `more` zeros at the end of the dimension `along`.
    fn padded(
        &self,
        build: &mut Builder,
        input: ValueId,
        along: usize,
        more: usize,
    ) -> Result<ValueId> {
        let mut paddings = vec![Padding::default(); self.windows.len() + 2];
        paddings[1..].iter_mut().zip(&self.windows).for_each(|(to, from)| *to = from.padding());
        paddings[along].high += more as i64;
        let zero = build.filled(&Type::new(build.element(input), []), Number::Integer(0));
        padded(build, input, zero, &paddings)
    }

    /// Sums over `[batch, places.., group, output | taps.., input]`.
    fn summed(&self, build: &mut Builder) -> Result<ValueId> {
        let padded = self.padded(build, self.input, 0, 0)?;
        let group = self.places.len();
        let spatial = self.windows.len();
        let output = group + 1;
        let tap = group + 2;
        let input = group + 2 + spatial;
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
        Ok(sum_of_products(
            build,
            [(padded, patches), (self.kernel, weights.collect())],
            &shape,
            tap,
        ))
    }

    /// The extent and the step of each dimension of places, in an input with these `steps`.
    /// Dimensions that continue one another are one.
    fn rows(&self, steps: &[i64]) -> Vec<(usize, i64)> {
        let moves = [1].into_iter().chain(self.windows.iter().map(|window| window.stride as i64));
        let mut rows = vec![(1, 0)];
        for (&extent, (by, step)) in self.places.iter().zip(moves.zip(steps)) {
            match rows.last_mut() {
                _ if extent == 1 => {}
                Some(last) if last.0 == 1 || last.1 == by * step * extent as i64 => {
                    *last = (last.0 * extent, by * step);
                }
                _ => rows.push((extent, by * step)),
            }
        }
        rows
    }

    /// Where each tap of the first spatial `windows` lies in an input with these `steps`.
    fn tap_offsets(windows: &[Window], steps: &[i64]) -> Vec<i64> {
        let offset = |tap: &Vec<usize>| {
            (0..tap.len()).map(|d| (tap[d] * windows[d].dilation) as i64 * steps[1 + d]).sum()
        };
        Self::taps(windows).iter().map(offset).collect()
    }

    fn depthwise(&self, build: &mut Builder, factors: Factors) -> Result<ValueId> {
        let columns = self.groups * self.outputs;
        let mut shape = build.shape(factors.left);
        let feature = shape.len() - 1;
        let repeated = [&shape[..], &[self.outputs]].concat();
        shape[feature] = columns;
        let left = build.broadcast(factors.left, &repeated, &Vec::from_iter(0..=feature));
        let left = build.reshape_row_major(left, &shape);
        let left = self.padded(build, left, feature, columns.next_multiple_of(PANEL) - columns)?;
        let steps = strides(&build.shape(left));
        let taps = Self::tap_offsets(&self.windows, &steps);
        let right = build.reshape(factors.right, &[1, taps.len(), columns]);
        let product = Product {
            groups: 1,
            group_step: 0,
            rows: self.rows(&steps),
            taps,
            depth: 1,
            columns,
            has_groups_last: true,
            is_depthwise: true,
        };
        tiled(build, Factors { left, right, ..factors }, product, 1)
    }

    fn tiled(&self, build: &mut Builder, factors: Factors) -> Result<ValueId> {
        let inputs = self.inputs;
        let feature_groups = if self.batch_groups { 1 } else { self.groups };
        // Neighbouring taps of the last spatial dimension are one run in memory.
        let (outer, run) = match self.windows.split_last() {
            Some((last, outer)) if feature_groups == 1 && last.dilation == 1 => {
                (outer, last.size * inputs)
            }
            _ => (&self.windows[..], inputs),
        };
        // An odd run of integers takes in the next element too, with a weight of zero. One more
        // place at the end of each line gives the last run such an element.
        let together = factors.terms_at_once(build);
        let depth = run.next_multiple_of(together);
        let left = self.padded(build, factors.left, self.windows.len().max(1), depth - run)?;
        let steps = strides(&build.shape(left));
        let taps = Self::tap_offsets(outer, &steps);
        let right = build.reshape(factors.right, &[taps.len(), run, self.groups * self.outputs]);
        let right = rounded_up(build, right, 1, together)?;
        let right = build.reshape(right, &[taps.len() * depth, self.groups, self.outputs]);
        let right = build.transpose(right, &[1, 0, 2]);
        let product = Product {
            groups: self.groups,
            group_step: if self.batch_groups { self.places[0] * steps[0] as usize } else { inputs },
            rows: self.rows(&steps),
            taps,
            depth,
            columns: self.outputs,
            has_groups_last: true,
            is_depthwise: false,
        };
        tiled(build, Factors { left, right, ..factors }, product, run)
    }
}

//! Convolutions, in any layout and with padding, dilation and groups.

use anyhow::{Context, Result, bail, ensure};
use mlkiln_stablehlo::{Attribute, Number, Type, strides};

use super::arguments::{Arguments, Fields, picked};
use super::contraction::{is_tiled, sum_of_products, tiled, widened};
use super::lowering::Lowering;
use super::reduction::windows;
use super::shape::{Padding, padded, reversed};
use crate::program::{Axis, Builder, Product, ValueId, View, Window};

/// The most taps of a depthwise convolution that are written out.
const MOST_UNROLLED_TAPS: usize = 49;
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

/// A convolution of a padded input `[batch, spatial.., features]` with a kernel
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
    let mut paddings = vec![Padding::default(); rank];
    windows
        .iter()
        .zip(&mut paddings[1..])
        .for_each(|(window, padding)| *padding = window.padding());
    let zero = build.filled(&Type::new(build.element(input), []), Number::Integer(0));
    let input = build.transpose(input, &input_order);
    let input = padded(build, input, zero, &paddings)?;
    let outputs = outputs / groups;
    let batch_groups = by_batch > 1;
    let convolution =
        Convolution { input, kernel, windows, places, groups, batch_groups, inputs, outputs };
    let tap_count: usize = taps[..rank - 2].iter().product();
    let depthwise = (inputs, outputs) == (1, 1) && (1..=MOST_UNROLLED_TAPS).contains(&tap_count);
    let listable = ty.count() > 0 && tap_count <= MOST_TILED_TAPS;
    let sums = match () {
        () if listable && is_tiled(build, [input, kernel], outputs) => convolution.tiled(build)?,
        () if build.tiles && depthwise && !batch_groups => convolution.depthwise(build),
        () => convolution.summed(build),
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
    fn summed(&self, build: &mut Builder) -> ValueId {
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
        sum_of_products(
            build,
            [(self.input, patches), (self.kernel, weights.collect())],
            &shape,
            tap,
        )
    }

    /// One elementwise expression with a term for each tap, which vectorises along the features.
    fn depthwise(&self, build: &mut Builder) -> ValueId {
        let shape = [&self.places[..], &[self.groups]].concat();
        let feature = self.places.len();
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

    fn tiled(&self, build: &mut Builder) -> Result<ValueId> {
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

//! Sums over the calibration tokens: all that is kept of a matrix's inputs and of what it should give.

use std::ops::Range;

use rayon::prelude::*;

use crate::matrix::{View, add_product, add_scaled};

/// How many rows of a sum one thread takes at a time.
const BAND: usize = 96;

/// The share of the median token's mean square that is added to each token's before it is weighed,
/// so that a token whose state is nearly zero does not outweigh all others.
const LEAST_SQUARE: f32 = 0.25;

/// What the quantised matrix should give.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Goal {
    /// What the float matrix gives on the float model's inputs.
    Outputs,
    /// What turns the quantised model's residual stream into the float model's.
    Residual,
}

/// The second moments of a matrix's inputs `X` in the quantised model, and their product with a goal.
pub struct Moments {
    pub(crate) width: usize,
    pub(crate) goal: Goal,
    /// `XᵀX`. Only its lower triangle is summed, until it is [completed](Self::complete).
    pub(crate) hessian: Vec<f32>,
    /// `YᵀX`, where `Y` is the float model's inputs less `X`, or else what the residual stream lacks.
    cross: Vec<f32>,
}

/// The residual stream around the addition of a matrix's outputs, a row for each token.
#[derive(Clone, Copy)]
pub struct Residual<'a> {
    /// The quantised model's stream before the addition.
    pub before: &'a [f32],
    /// The float model's stream after the addition.
    pub reference: &'a [f32],
    /// The bias that is added with the outputs. Empty if there is none.
    pub bias: &'a [f32],
}

impl Moments {
    /// Empty sums for any matrices that take the same inputs, of this `width`.
    pub fn of_inputs(width: usize) -> Self {
        Self::new(width, width, Goal::Outputs)
    }

    /// Empty sums for one matrix whose outputs are added to the residual stream.
    pub fn of_residual(outputs: usize, width: usize) -> Self {
        Self::new(outputs, width, Goal::Residual)
    }

    fn new(rows: usize, width: usize, goal: Goal) -> Self {
        Self { width, goal, hessian: vec![0.0; width * width], cross: vec![0.0; rows * width] }
    }

    /// Adds tokens to sums [of inputs](Self::of_inputs): their `inputs` in the quantised model, and
    /// those in the float model.
    pub fn add_inputs(&mut self, inputs: &[f32], reference: &[f32]) {
        assert_eq!((self.goal, inputs.len()), (Goal::Outputs, reference.len()));
        let drift: Vec<_> =
            reference.par_iter().zip(inputs).map(|(wanted, got)| wanted - got).collect();
        self.add(inputs, &drift);
    }

    /// Adds tokens to sums [of a residual](Self::of_residual). All that follows sees the stream through
    /// a norm, so a token's error counts relative to the size of its state. Otherwise the first token
    /// of each window, whose state may be a hundred times the others', would decide every code.
    pub fn add_residual(&mut self, inputs: &[f32], stream: Residual) {
        let outputs = self.cross.len() / self.width;
        assert_eq!(self.goal, Goal::Residual);
        let square = |row: &[f32]| row.iter().map(|value| value * value).sum::<f32>();
        let squares: Vec<_> = stream.reference.par_chunks(outputs).map(square).collect();
        let (_, &mut median, _) =
            squares.clone().select_nth_unstable_by(squares.len() / 2, f32::total_cmp);
        let weights: Vec<_> = (squares.iter().map(|square| square + LEAST_SQUARE * median))
            .map(|square| if square > 0.0 { square.sqrt().recip() } else { 0.0 })
            .collect();

        let lacking = weighted(&weights, outputs, |row, places| {
            row.copy_from_slice(&stream.reference[places.clone()]);
            add_scaled(row, -1.0, &stream.before[places]);
            add_scaled(row, -1.0, stream.bias);
        });
        let inputs =
            weighted(&weights, self.width, |row, places| row.copy_from_slice(&inputs[places]));
        self.add(&inputs, &lacking);
    }

    fn add(&mut self, inputs: &[f32], goal: &[f32]) {
        let width = self.width;
        let (inputs, goal) = (View::new(inputs, width), View::new(goal, self.cross.len() / width));
        let of_hessian = self.hessian.chunks_mut(BAND * width).enumerate().map(|band| (band, true));
        let of_cross = self.cross.chunks_mut(BAND * width).enumerate().map(|band| (band, false));
        // The widest bands go first, so that the threads end together.
        of_cross.chain(of_hessian.rev()).par_bridge().for_each(|((band, sums), is_hessian)| {
            let rows = band * BAND..band * BAND + sums.len() / width;
            let (left, end) = if is_hessian { (inputs, rows.end) } else { (goal, width) };
            add_product(sums, width, 1.0, left.columns(rows).transposed(), inputs.columns(0..end));
        });
    }

    /// Fills in the Hessian's upper triangle.
    pub(crate) fn complete(&mut self) {
        const TILE: usize = 32;
        let width = self.width;
        for left in (0..width).step_by(TILE) {
            for row in left..width {
                for column in left..row.min(left + TILE) {
                    self.hessian[column * width + row] = self.hessian[row * width + column];
                }
            }
        }
    }

    /// Whether the sums say anything: they are finite, and some input is not always zero.
    pub(crate) fn are_usable(&self) -> bool {
        let trace: f32 = self.diagonal().sum();
        trace.is_normal() && self.cross.iter().all(|sum| sum.is_finite())
    }

    /// The sum of each input's squares.
    pub(crate) fn diagonal(&self) -> impl Iterator<Item = f32> {
        self.hessian.iter().step_by(self.width + 1).copied()
    }

    /// For the float matrix's `rows`, from the row `first` on: what they miss the goal by on the
    /// quantised model's inputs, times those inputs.
    pub(crate) fn misses(&self, first: usize, rows: &[f32]) -> Vec<f32> {
        let (width, weights) = (self.width, View::new(rows, self.width));
        if self.goal == Goal::Outputs {
            return weights.times(View::new(&self.cross, width));
        }
        let mut misses = self.cross[first * width..][..rows.len()].to_vec();
        add_product(&mut misses, width, -1.0, weights, View::new(&self.hessian, width));
        misses
    }
}

/// A row of this `width` for each of `weights`, times that weight. `fill` is given a row and its places.
fn weighted(
    weights: &[f32],
    width: usize,
    fill: impl Fn(&mut [f32], Range<usize>) + Sync,
) -> Vec<f32> {
    let mut rows = vec![0.0; weights.len() * width];
    rows.par_chunks_mut(width).zip(weights).enumerate().for_each(|(token, (row, weight))| {
        fill(row, token * width..(token + 1) * width);
        row.iter_mut().for_each(|value| *value *= weight);
    });
    rows
}

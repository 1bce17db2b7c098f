//! From a float matrix and the moments of its inputs to its codes.

use rayon::prelude::*;

use crate::cholesky::Cholesky;
use crate::grid::Format;
use crate::matrix::{View, add_scaled, dot};
use crate::moments::{Goal, Moments};
use crate::rounding::Rounding;
use crate::stored::{Codes, write_floats};

/// How many rows one thread takes at a time.
const BAND: usize = 96;

/// What is added to the Hessian's diagonal, as a share of it. Other text has other inputs, and the
/// fewer tokens there are for each input, the more of the Hessian is chance.
#[derive(Clone, Copy)]
struct Damping {
    always: f32,
    /// A factor on the number of inputs divided by the number of tokens.
    by_scarcity: f32,
}

/// The damping for rounding. This and the next two gave SmolLM2's matrices the least error on an
/// encyclopedia, a manual, a licence and source code, none of which they were calibrated on.
const ROUNDING: Damping = Damping { always: 0.08, by_scarcity: 2.5 };
/// The damping for the refit of a matrix to the float model's outputs.
const OUTPUTS_REFIT: Damping = Damping { always: 0.02, by_scarcity: 2.0 };
/// The damping for the refit to the residual stream, most of whose error no matrix can undo.
const RESIDUAL_REFIT: Damping = Damping { always: 0.02, by_scarcity: 9.0 };
/// The part of the damping that follows an input's own size. The rest follows the mean size, so that
/// an input which was always zero keeps its weights.
const OWN_PART: f32 = 0.25;

/// Quantises the matrices that take one set of inputs.
pub struct Calibrator<'a> {
    format: Format,
    moments: &'a Moments,
    /// The factor for the refit, and the rounding. None if the moments say nothing.
    method: Option<(Cholesky, Rounding<'a>)>,
}

impl<'a> Calibrator<'a> {
    /// For inputs with these `moments`, which hold about so many different `tokens`. The group size of
    /// `format` must divide the inputs' width.
    pub fn new(moments: &'a mut Moments, tokens: usize, format: Format) -> Self {
        moments.complete();
        let moments = &*moments;
        let (width, hessian) = (moments.width, &moments.hessian);
        let mean = moments.diagonal().sum::<f32>() / width as f32;
        let damping = |Damping { always, by_scarcity }| -> Vec<f32> {
            let share = always + by_scarcity * width as f32 / tokens.max(1) as f32;
            moments.diagonal().map(|own| share * (mean + OWN_PART * (own - mean))).collect()
        };
        let method = moments.are_usable().then(|| {
            let is_residual = moments.goal == Goal::Residual;
            let ridge = damping(if is_residual { RESIDUAL_REFIT } else { OUTPUTS_REFIT });
            let entry = |row: usize, column: usize| {
                hessian[row * width + column] + if row == column { ridge[row] } else { 0.0 }
            };
            (Cholesky::new(width, entry), Rounding::new(format, hessian, damping(ROUNDING)))
        });
        Self { format, moments, method }
    }

    /// Chooses the codes of `matrix`, which has a row for each output, and overwrites it with what they
    /// stand for. Gives the bytes to keep, which [`StandIns`](crate::StandIns) reads.
    ///
    /// Only the first `quantized` rows get codes, as the compiler may leave the last few in 16 bits.
    /// A row is left to plain rounding if that is no worse on the calibration tokens.
    pub fn quantize(&self, matrix: &mut [f32], quantized: usize) -> Vec<u8> {
        let width = self.moments.width;
        let (rows, floats) = matrix.split_at_mut(quantized * width);
        let bands = rows.par_chunks_mut(BAND * width).enumerate();
        let bands: Vec<_> =
            bands.map(|(band, rows)| self.quantize_band(band * BAND, rows)).collect();
        let mut bytes = bands.concat();
        floats.chunks(width).for_each(|row| write_floats(row, &mut bytes));
        bytes
    }

    /// Quantises `rows`, which start at the row `first` of their matrix.
    fn quantize_band(&self, first: usize, rows: &mut [f32]) -> Vec<u8> {
        let width = self.moments.width;
        let plain = Codes::of(self.format, rows).values();
        let mut chosen = self.choose(first, rows, &plain).into_iter();
        let mut bytes = Vec::new();
        for (row, plain) in rows.chunks_mut(width).zip(plain.chunks(width)) {
            if let Some(codes) = chosen.next().flatten() {
                codes.write(&mut bytes);
                row.copy_from_slice(&codes.values());
            } else {
                write_floats(row, &mut bytes);
                row.copy_from_slice(plain);
            }
        }
        bytes
    }

    /// For each of `rows`, its codes if they come closer to the goal than its `plain` rounding.
    fn choose(&self, first: usize, rows: &[f32], plain: &[f32]) -> Vec<Option<Codes>> {
        let Some((refit, rounding)) = &self.method else { return Vec::new() };
        let (width, hessian) = (self.moments.width, &self.moments.hessian);
        let misses = self.moments.misses(first, rows);
        let mut targets = misses.clone();
        refit.solve(&mut targets);
        add_scaled(&mut targets, 1.0, rows);
        let rounded = rounding.round(&targets);

        // With the float row w, the row q has the error (q - w) H (q - w)ᵀ - 2 (q - w) missesᵀ, plus
        // a constant. So it has more than p by (q - p) (H (q + p - 2 w)ᵀ - 2 missesᵀ).
        let (mut sum, mut difference) = (rounded.values(), rounded.values());
        add_scaled(&mut sum, 1.0, plain);
        add_scaled(&mut sum, -2.0, rows);
        add_scaled(&mut difference, -1.0, plain);
        let mut slopes = View::new(&sum, width).times(View::new(hessian, width));
        add_scaled(&mut slopes, -2.0, &misses);

        let excesses = difference.chunks(width).zip(slopes.chunks(width)).map(|(a, b)| dot(a, b));
        let grids = rounded.grids.chunks(width / self.format.scheme.group);
        let codes = |(excess, (levels, grids))| {
            if excess < 0.0 { Codes::chosen(self.format, levels, grids) } else { None }
        };
        excesses.zip(rounded.levels.chunks(width).zip(grids)).map(codes).collect()
    }
}

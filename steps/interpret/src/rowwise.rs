//! The steps that work on each token's row by itself.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use anyhow::{Result, bail};
use multiversion::multiversion;
use rayon::prelude::*;

use crate::matrix::Matrix;
use crate::program::Activation;
use crate::rows::Rows;
use crate::simd::{dot, exp};

/// The fewest rows that are worth handing to another thread.
const ROWS_PER_TASK: usize = 64;

/// `rows` after `change` has been given each row and its number.
pub(crate) fn each_row(mut rows: Rows, change: impl Fn(&mut [f32], usize) + Sync) -> Rows {
    let numbered = rows.values.par_chunks_mut(rows.width).enumerate().with_min_len(ROWS_PER_TASK);
    numbered.for_each(|(index, row)| change(row, index));
    rows
}

/// The rows of `table` with these `numbers`.
pub(crate) fn look_up(numbers: &Rows, table: &Matrix) -> Result<Rows> {
    let [rows, width] = table.size();
    if let Some(beyond) = numbers.values.iter().find(|row| !(0.0..rows as f32).contains(row)) {
        bail!("row {beyond} is asked of a table that has {rows}");
    }
    let found = Rows::zeros(numbers.count(), width);
    Ok(each_row(found, |row, index| table.read_rows(numbers.values[index] as usize, row)))
}

pub(crate) fn permute(x: &Rows, order: &[f32]) -> Rows {
    each_row(Rows::zeros(x.count(), order.len()), |row, index| {
        let from = x.row(index);
        row.iter_mut().zip(order).for_each(|(value, place)| *value = from[*place as usize]);
    })
}

pub(crate) fn add(row: &mut [f32], other: &[f32]) {
    row.iter_mut().zip(other).for_each(|(value, other)| *value += other);
}

pub(crate) fn mul(row: &mut [f32], other: &[f32]) {
    row.iter_mut().zip(other).for_each(|(value, other)| *value *= other);
}

pub(crate) fn rms_norm(row: &mut [f32], gain: &[f32], eps: f32) {
    for run in row.chunks_mut(gain.len()) {
        let factor = (dot(run, run) / gain.len() as f32 + eps).sqrt().recip();
        run.iter_mut().zip(gain).for_each(|(value, gain)| *value = *value * factor * gain);
    }
}

pub(crate) fn rope(row: &mut [f32], sines: &[f32], cosines: &[f32]) {
    let half = sines.len() / 2;
    for head in row.chunks_mut(sines.len()) {
        let (first, second) = head.split_at_mut(half);
        for (i, (a, b)) in first.iter_mut().zip(second).enumerate() {
            (*a, *b) =
                (*a * cosines[i] - *b * sines[i], *b * cosines[half + i] + *a * sines[half + i]);
        }
    }
}

#[multiversion(targets("x86_64+avx2"))]
pub(crate) fn activate(row: &mut [f32], function: Activation) {
    /// Twice the square root of 2 over pi: half of 1 + tanh(y) is the sigmoid of 2y.
    const STEEPNESS: f32 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    let values = row.iter_mut();
    match function {
        Activation::Swish(beta) => values.for_each(|x| *x /= 1.0 + exp(-beta * *x)),
        Activation::GeluTanh => {
            values.for_each(|x| *x /= 1.0 + exp(-STEEPNESS * (*x + 0.044715 * x.powi(3))))
        }
        Activation::Gelu => values.for_each(|x| *x *= 0.5 * (1.0 + libm::erff(*x * FRAC_1_SQRT_2))),
        Activation::Relu => values.for_each(|x| *x = if *x < 0.0 { 0.0 } else { *x }),
    }
}

//! The factor `L` of a symmetric matrix `L Lᵀ`, and linear systems with that matrix.

use rayon::prelude::*;

use crate::matrix::{View, add_product, ranges};

/// The side of the blocks in which the factor is computed and used.
const BLOCK: usize = 96;

/// The lower triangular factor of a positive definite matrix.
pub(crate) struct Cholesky {
    size: usize,
    /// The factor, row by row.
    lower: Vec<f32>,
    /// The inverse of each block on the factor's diagonal.
    inverses: Vec<Vec<f32>>,
}

impl Cholesky {
    /// Factors the matrix whose lower triangle `entry` gives. One that is not positive definite gives
    /// values that are not finite.
    pub fn new(size: usize, entry: impl Fn(usize, usize) -> f32 + Sync) -> Self {
        let mut lower = vec![0.0; size * size];
        lower.par_chunks_mut(size).enumerate().for_each(|(row, values)| {
            (0..=row).for_each(|column| values[column] = entry(row, column));
        });
        let mut inverses = Vec::new();
        for block in ranges(0..size, BLOCK) {
            let width = block.len();
            let (diagonal, below) = lower[block.start * size..].split_at_mut(width * size);
            // The block's columns in `rows`, less what the earlier columns account for.
            let remainder = |rows: &[f32], diagonal: &[f32]| {
                let rows = View::new(rows, size);
                let mut rest = rows.columns(block.clone()).to_vec();
                let earlier = View::new(diagonal, size).columns(0..block.start).transposed();
                add_product(&mut rest, width, -1.0, rows.columns(0..block.start), earlier);
                rest
            };
            let put = |rows: &mut [f32], values: &[f32]| {
                for (row, values) in rows.chunks_mut(size).zip(values.chunks(width)) {
                    row[block.clone()].copy_from_slice(values);
                }
            };
            let [factor, inverse] = factor_and_invert(&remainder(diagonal, diagonal), width);
            put(diagonal, &factor);
            below.par_chunks_mut(BLOCK * size).for_each(|rows| {
                let rest = remainder(rows, diagonal);
                put(rows, &View::new(&rest, width).times(View::new(&inverse, width).transposed()));
            });
            inverses.push(inverse);
        }
        Self { size, lower, inverses }
    }

    /// The factor.
    pub fn lower(&self) -> View<'_> {
        View::new(&self.lower, self.size)
    }

    /// Multiplies each of `rows` by the inverse of the matrix.
    pub fn solve(&self, rows: &mut [f32]) {
        let (size, lower) = (self.size, self.lower());
        let blocks: Vec<_> = ranges(0..size, BLOCK).zip(&self.inverses).collect();
        let forward = blocks.iter().map(|(block, inverse)| {
            (
                block,
                0..block.start,
                lower.transposed(),
                View::new(inverse, block.len()).transposed(),
            )
        });
        let backward = blocks.iter().rev().map(|(block, inverse)| {
            (block, block.end..size, lower, View::new(inverse, block.len()))
        });
        for (block, solved, factor, inverse) in forward.chain(backward) {
            let all = View::new(rows, size);
            let mut rest = all.columns(block.clone()).to_vec();
            let coupling = factor.rows(solved.clone()).columns(block.clone());
            add_product(&mut rest, block.len(), -1.0, all.columns(solved), coupling);
            let solution = View::new(&rest, block.len()).times(inverse);
            for (row, values) in rows.chunks_mut(size).zip(solution.chunks(block.len())) {
                row[block.clone()].copy_from_slice(values);
            }
        }
    }
}

/// The factor of a small matrix and the inverse of that factor, worked out in double precision.
fn factor_and_invert(matrix: &[f32], size: usize) -> [Vec<f32>; 2] {
    let mut factor = vec![0.0f64; size * size];
    let mut inverse = vec![0.0f64; size * size];
    for row in 0..size {
        for column in 0..=row {
            let pairs = factor[row * size..][..column].iter().zip(&factor[column * size..]);
            let rest =
                f64::from(matrix[row * size + column]) - pairs.map(|(a, b)| a * b).sum::<f64>();
            factor[row * size + column] =
                if column == row { rest.sqrt() } else { rest / factor[column * size + column] };
        }
        let (above, own) = inverse.split_at_mut(row * size);
        own[row] = 1.0;
        for (earlier, weight) in above.chunks(size).zip(&factor[row * size..]) {
            own[..row].iter_mut().zip(earlier).for_each(|(own, other)| *own -= weight * other);
        }
        own[..=row].iter_mut().for_each(|own| *own /= factor[row * size + row]);
    }
    [factor, inverse].map(|values| values.into_iter().map(|value| value as f32).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_system_of_any_size_is_solved() {
        let mut random = fastrand::Rng::with_seed(1);
        for size in [1, 7, BLOCK, 2 * BLOCK + 5] {
            let mut values =
                |rows| (0..rows * size).map(|_| random.f32() - 0.5).collect::<Vec<_>>();
            let (samples, solution) = (values(2 * size + 8), values(3));
            let matrix = View::new(&samples, size).transposed().times(View::new(&samples, size));
            let mut rows = View::new(&solution, size).times(View::new(&matrix, size));
            Cholesky::new(size, |row, column| matrix[row * size + column]).solve(&mut rows);
            assert!(rows.iter().zip(&solution).all(|(a, b)| (a - b).abs() < 1e-3), "{size}");
        }
    }
}

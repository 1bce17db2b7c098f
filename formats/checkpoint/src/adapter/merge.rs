//! The arithmetic of merging an adapter, in float32.
//!
//! Every sum runs over the rank in order and no product is fused with a sum, so all processors give
//! the same bits, and machines can share what they have packed.

use multiversion::multiversion;

/// The rows and columns that are summed at once: they fill eight of AVX2's registers.
const TILE_ROWS: usize = 4;
const TILE_COLUMNS: usize = 16;

/// A change to a matrix: `scale` times the product of `left` and `right`.
#[derive(Clone, Copy)]
pub struct Update<'a> {
    /// A row of `rank` values for each row of the matrix.
    pub left: &'a [f32],
    /// `rank` rows of the matrix's width.
    pub right: &'a [f32],
    /// The length of the sums.
    pub rank: usize,
    /// The factor on the product.
    pub scale: f32,
}

impl Update<'_> {
    /// Adds the change to `matrix`.
    pub fn add_to(self, matrix: &mut [f32]) {
        #[multiversion(targets("x86_64+avx2"))]
        fn in_vectors(update: Update, matrix: &mut [f32]) {
            update.add_by_tiles(matrix);
        }
        in_vectors(self, matrix);
    }

    #[inline(always)]
    fn add_by_tiles(self, matrix: &mut [f32]) {
        let width = self.right.len() / self.rank;
        let rows = matrix.len() / width;
        let tiled_rows = rows - rows % TILE_ROWS;
        let tiled_columns = width - width % TILE_COLUMNS;
        for column in (0..tiled_columns).step_by(TILE_COLUMNS) {
            for row in (0..tiled_rows).step_by(TILE_ROWS) {
                self.add_tile::<TILE_ROWS, TILE_COLUMNS>(matrix, width, row, column);
            }
        }
        for row in 0..rows {
            for column in if row < tiled_rows { tiled_columns } else { 0 }..width {
                self.add_tile::<1, 1>(matrix, width, row, column);
            }
        }
    }

    #[inline(always)]
    fn add_tile<const ROWS: usize, const COLUMNS: usize>(
        self,
        matrix: &mut [f32],
        width: usize,
        top: usize,
        column: usize,
    ) {
        let lefts: [&[f32]; ROWS] =
            std::array::from_fn(|row| &self.left[(top + row) * self.rank..][..self.rank]);
        let mut sums = [[0_f32; COLUMNS]; ROWS];
        for step in 0..self.rank {
            let right = &self.right[step * width + column..][..COLUMNS];
            for (sums, left) in sums.iter_mut().zip(lefts) {
                sums.iter_mut().zip(right).for_each(|(sum, right)| *sum += left[step] * right);
            }
        }
        for (row, sums) in sums.into_iter().enumerate() {
            let values = &mut matrix[(top + row) * width + column..][..COLUMNS];
            values.iter_mut().zip(sums).for_each(|(value, sum)| *value += sum * self.scale);
        }
    }
}

/// DoRA: gives each row of `matrix` the length in `magnitudes`.
pub fn stretch_rows(matrix: &mut [f32], magnitudes: &[f32]) {
    let width = matrix.len() / magnitudes.len();
    for (row, magnitude) in matrix.chunks_exact_mut(width).zip(magnitudes) {
        let length =
            row.iter().map(|&value| f64::from(value) * f64::from(value)).sum::<f64>().sqrt();
        let factor = magnitude / length as f32;
        row.iter_mut().for_each(|value| *value *= factor);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiles_give_the_bits_of_the_plain_sum_at_any_size() {
        let mut random = fastrand::Rng::with_seed(1);
        for (rows, width, rank) in [(1, 1, 1), (4, 16, 3), (7, 37, 5), (9, 64, 8)] {
            let [left, right, base] = [rows * rank, rank * width, rows * width]
                .map(|count| (0..count).map(|_| random.f32() - 0.5).collect::<Vec<_>>());
            let mut merged = base.clone();
            Update { left: &left, right: &right, rank, scale: 0.3 }.add_to(&mut merged);
            for (at, value) in merged.into_iter().enumerate() {
                let term = |step| left[at / width * rank + step] * right[step * width + at % width];
                assert_eq!(value, base[at] + (0..rank).map(term).sum::<f32>() * 0.3);
            }
        }
    }
}

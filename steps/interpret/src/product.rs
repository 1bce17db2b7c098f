//! Products of rows with a matrix.

use std::ops::Range;

use rayon::prelude::*;

use crate::matrix::Matrix;
use crate::rows::Rows;
use crate::simd::dot;

/// A tile of a product has at most so many tokens and outputs. Its weights become float32 once for
/// all its tokens.
const TILE: [usize; 2] = [1024, 96];
/// Below so many tokens a product waits for memory, so the weights are used row by row as they come.
const FEW_TOKENS: usize = 4;
/// How many outputs a thread takes at a time in a product with few tokens.
const OUTPUTS_PER_TASK: usize = 64;

/// Rows of `width` values, each starting `stride` values after the one before.
#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    pub values: &'a [f32],
    pub rows: usize,
    pub width: usize,
    pub stride: usize,
}

impl<'a> View<'a> {
    /// The part of `whole` that lies in these rows and columns.
    pub fn of(whole: &'a Rows, rows: Range<usize>, columns: Range<usize>) -> Self {
        let values = &whole.values[rows.start * whole.width + columns.start..];
        Self { values, rows: rows.len(), width: columns.len(), stride: whole.width }
    }

    fn is_in_bounds(&self) -> bool {
        self.rows == 0 || (self.rows - 1) * self.stride + self.width <= self.values.len()
    }
}

/// `scale` times the product of `left` and `right`, or of `left` and the transpose of `right`.
pub(crate) fn multiply(left: View, right: View, transposed: bool, scale: f32) -> Rows {
    let ([depth, width], [down, across]) = match transposed {
        true => ([right.width, right.rows], [1, right.stride]),
        false => ([right.rows, right.width], [right.stride, 1]),
    };
    assert!(left.width == depth && left.is_in_bounds() && right.is_in_bounds());
    let mut product = Rows::zeros(left.rows, width);
    // SAFETY: both operands lie within their slices, and `product` has room for the result.
    unsafe {
        gemm::gemm(
            left.rows,
            width,
            depth,
            product.values.as_mut_ptr(),
            1,
            width as isize,
            false,
            left.values.as_ptr(),
            1,
            left.stride as isize,
            right.values.as_ptr(),
            across as isize,
            down as isize,
            0.0,
            scale,
            false,
            false,
            false,
            gemm::Parallelism::None,
        );
    }
    product
}

/// Rows that are put together from tiles, which `compute` makes in parallel. It is given a tile's
/// rows and columns. The `bands` are the rows of the tiles, in order and without gaps.
pub(crate) fn from_tiles(
    bands: &[Range<usize>],
    width: usize,
    tile_width: usize,
    compute: impl Fn(Range<usize>, Range<usize>) -> Rows + Sync,
) -> Rows {
    let mut whole = Rows::zeros(bands.last().map_or(0, |band| band.end), width);
    let mut lines = whole.values.chunks_mut(width);
    let mut tiles = Vec::new();
    for band in bands {
        let first = tiles.len();
        tiles.extend(cut(0..width, tile_width).map(|columns| (band, columns, Vec::new())));
        for line in lines.by_ref().take(band.len()) {
            let parts = tiles[first..].iter_mut().zip(line.chunks_mut(tile_width));
            parts.for_each(|((.., places), part)| places.push(part));
        }
    }
    tiles.into_par_iter().with_max_len(1).for_each(|(band, columns, places)| {
        let tile = compute(band.clone(), columns);
        let parts = places.into_iter().zip(tile.values.chunks(tile.width));
        parts.for_each(|(place, part)| place.copy_from_slice(part));
    });
    whole
}

/// `range` in consecutive parts of at most `length`.
pub(crate) fn cut(range: Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(length).map(move |start| start..end.min(start + length))
}

/// Each row of `x` times `matrix`, which has a row for each output.
pub(crate) fn linear(x: &Rows, matrix: &Matrix) -> Rows {
    let [outputs, inputs] = matrix.size();
    let bands: Vec<_> = cut(0..x.count(), TILE[0]).collect();
    if x.count() < FEW_TOKENS {
        return from_tiles(&bands, outputs, OUTPUTS_PER_TASK, |tokens, outputs| {
            let mut tile = Rows::zeros(tokens.len(), outputs.len());
            let mut weights = vec![0.0; inputs];
            for (column, output) in outputs.enumerate() {
                matrix.read_rows(output, &mut weights);
                for token in tokens.clone() {
                    tile.values[token * tile.width + column] = dot(x.row(token), &weights);
                }
            }
            tile
        });
    }
    from_tiles(&bands, outputs, TILE[1], |tokens, outputs| {
        let mut weights = Rows::zeros(outputs.len(), inputs);
        matrix.read_rows(outputs.start, &mut weights.values);
        let weights = View::of(&weights, 0..outputs.len(), 0..inputs);
        multiply(View::of(x, tokens, 0..inputs), weights, true, 1.0)
    })
}

//! Parts of matrices of float32, and their products.
//!
//! A product runs on the calling thread. Callers cut their work into parts of a fixed size and give
//! those to threads, so that every sum is taken in one order however many threads there are.

use std::ops::Range;

/// A rectangle within a slice.
#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    values: &'a [f32],
    /// The number of rows and of columns.
    shape: [usize; 2],
    /// The distance from a value to that in the next row, and to that in the next column.
    steps: [usize; 2],
}

impl<'a> View<'a> {
    /// All of `values`, as rows of this `width`.
    pub fn new(values: &'a [f32], width: usize) -> Self {
        Self { values, shape: [values.len() / width, width], steps: [width, 1] }
    }

    pub fn transposed(self) -> Self {
        let Self { values, shape: [rows, columns], steps: [down, across] } = self;
        Self { values, shape: [columns, rows], steps: [across, down] }
    }

    pub fn rows(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.shape[0]);
        let values = self.values.get(range.start * self.steps[0]..).unwrap_or_default();
        Self { values, shape: [range.len(), self.shape[1]], ..self }
    }

    pub fn columns(self, range: Range<usize>) -> Self {
        self.transposed().rows(range).transposed()
    }

    /// The product with `right`, row by row.
    pub fn times(self, right: View) -> Vec<f32> {
        let mut product = vec![0.0; self.shape[0] * right.shape[1]];
        add_product(&mut product, right.shape[1], 1.0, self, right);
        product
    }

    /// A copy, row by row.
    pub fn to_vec(self) -> Vec<f32> {
        let [down, across] = self.steps;
        let row = |row| (0..self.shape[1]).map(move |at| self.values[row * down + at * across]);
        (0..self.shape[0]).flat_map(row).collect()
    }
}

/// Adds `factor * left * right` to the rows that start at every `step`th value of `sum`.
pub(crate) fn add_product(sum: &mut [f32], step: usize, factor: f32, left: View, right: View) {
    let ([rows, depth], columns) = (left.shape, right.shape[1]);
    assert_eq!(depth, right.shape[0]);
    if rows == 0 || columns == 0 || depth == 0 {
        return;
    }
    assert!(columns <= step && (rows - 1) * step + columns <= sum.len());
    let [left_down, left_across] = left.steps.map(|step| step as isize);
    let [right_down, right_across] = right.steps.map(|step| step as isize);
    // SAFETY: a view lies within its slice by construction, and the rows of the sum were checked above.
    unsafe {
        gemm::gemm(
            rows,
            columns,
            depth,
            sum.as_mut_ptr(),
            1,
            step as isize,
            true,
            left.values.as_ptr(),
            left_across,
            left_down,
            right.values.as_ptr(),
            right_across,
            right_down,
            1.0,
            factor,
            false,
            false,
            false,
            gemm::Parallelism::None,
        );
    }
}

/// The sum of the products of two lists, in double precision.
pub(crate) fn dot(left: &[f32], right: &[f32]) -> f64 {
    left.iter().zip(right).map(|(&left, &right)| f64::from(left) * f64::from(right)).sum()
}

/// Adds `factor * other` to `sum`.
#[inline(always)]
pub(crate) fn add_scaled(sum: &mut [f32], factor: f32, other: &[f32]) {
    sum.iter_mut().zip(other).for_each(|(sum, other)| *sum += factor * other);
}

/// Consecutive ranges of this `length` that cover `whole`. The last may be shorter.
pub(crate) fn ranges(
    whole: Range<usize>,
    length: usize,
) -> impl DoubleEndedIterator<Item = Range<usize>> {
    whole.clone().step_by(length).map(move |start| start..whole.end.min(start + length))
}

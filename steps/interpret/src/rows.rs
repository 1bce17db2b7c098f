//! The values that flow between steps.

use crate::simd::dot;

/// A matrix of float32, with a row for each token.
#[derive(Clone, Debug, PartialEq)]
pub struct Rows {
    /// The number of values in a row. Never 0.
    pub width: usize,
    /// The values, row by row.
    pub values: Vec<f32>,
}

impl Rows {
    /// So many rows of zeros.
    pub fn zeros(count: usize, width: usize) -> Self {
        Self { width, values: vec![0.0; count * width] }
    }

    /// Token ids or positions, one to a row. Those up to 2^24 are exact.
    pub fn of_numbers(numbers: impl IntoIterator<Item = u32>) -> Self {
        Self { width: 1, values: numbers.into_iter().map(|number| number as f32).collect() }
    }

    /// The rows of `width` values in little-endian `bytes`.
    pub fn from_bytes(width: usize, bytes: &[u8]) -> Self {
        Self { width, values: bytes.as_chunks().0.iter().map(|b| f32::from_le_bytes(*b)).collect() }
    }

    /// The values as little-endian bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.values.iter().map(|value| value.to_le_bytes()).collect::<Vec<_>>().into_flattened()
    }

    /// The number of rows.
    pub fn count(&self) -> usize {
        self.values.len() / self.width
    }

    /// The values of one row.
    pub fn row(&self, index: usize) -> &[f32] {
        &self.values[index * self.width..][..self.width]
    }

    /// The sum over the rows of the length of a row's difference from that in `reference`, as a share
    /// of the length of that row. A row of zeros in `reference` adds nothing.
    pub fn total_error(&self, reference: &Self) -> f64 {
        let error = |index| {
            let theirs = reference.row(index);
            let gaps: Vec<_> = self.row(index).iter().zip(theirs).map(|(a, b)| a - b).collect();
            let [gap, length] = [&gaps[..], theirs].map(|row| f64::from(dot(row, row)));
            if length > 0.0 { (gap / length).sqrt() } else { 0.0 }
        };
        (0..self.count()).map(error).sum()
    }
}

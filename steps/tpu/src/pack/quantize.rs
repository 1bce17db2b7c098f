//! Round-to-nearest quantisation of a matrix in groups, with the compiler's arithmetic.

use multiversion::multiversion;
use serde::{Deserialize, Serialize};

use crate::float::ValueRange;

/// The compiler converts a quotient to a 32-bit integer before it clamps it, which C++ leaves
/// undefined from 2^31 on. That takes a nearly constant group of large values.
const LARGEST_QUOTIENT: f32 = (1 << 30) as f32;

/// Above this scale a subnormal value has the code of zero, flushed or not.
const LARGEST_SUBNORMAL_SENSITIVE_SCALE: f32 = 4.0 * f32::MIN_POSITIVE;

/// The compiler spreads a group's codes over at least this much, however close its values are.
const LEAST_SPREAD: f32 = 1e-5;

/// How a group's values are spread over the codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Spread {
    /// From the least value to the greatest.
    Asymmetric,
    /// Around a zero in the middle of the unsigned codes.
    Symmetric,
    /// Around zero, in two's complement.
    Signed,
}

/// A way to quantise the rows of a matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scheme {
    /// The bits of a code: 4 or 8.
    pub bits: u8,
    /// How many neighbours share a scale and a zero.
    pub group: usize,
    /// How a group's values are spread over the codes.
    pub spread: Spread,
}

impl Scheme {
    /// The zero of every group, unless it depends on the values.
    #[inline(always)]
    pub(crate) fn fixed_zero(self) -> Option<f32> {
        match self.spread {
            Spread::Asymmetric => None,
            Spread::Symmetric => Some((1 << (self.bits - 1)) as f32),
            Spread::Signed => Some(0.0),
        }
    }
}

/// A quantised matrix, or as much of it as has been added.
#[derive(Debug)]
pub struct Quantized {
    /// One byte a value, or two values a byte with the first in the low half.
    pub codes: Vec<u8>,
    /// The scale of each group.
    pub scales: Vec<f32>,
    /// The code that stands for zero in each group.
    pub zeros: Vec<f32>,
    pub(crate) scheme: Scheme,
    pub(crate) range: ValueRange,
    /// Whether the compiler's arithmetic is defined for every group.
    pub(crate) defined: bool,
    /// The codes that are being added, one to a byte.
    unpacked: Vec<u8>,
}

impl Quantized {
    /// An empty matrix with room for `count` values.
    pub fn new(scheme: Scheme, count: usize) -> Self {
        Self {
            codes: Vec::with_capacity(count * usize::from(scheme.bits) / 8),
            scales: Vec::with_capacity(count / scheme.group),
            zeros: Vec::with_capacity(count / scheme.group),
            scheme,
            range: ValueRange::EMPTY,
            defined: true,
            unpacked: Vec::new(),
        }
    }

    /// Adds whole groups.
    pub fn extend(&mut self, values: &[f32]) {
        extend(self, values);
    }
}

#[multiversion(targets = "simd")]
fn extend(matrix: &mut Quantized, values: &[f32]) {
    // With a constant length a group is a few whole vectors, and its loops disappear.
    match matrix.scheme.group {
        32 => add_groups(matrix, values, 32),
        64 => add_groups(matrix, values, 64),
        128 => add_groups(matrix, values, 128),
        group => add_groups(matrix, values, group),
    }
    if matrix.scheme.bits == 4 {
        let pairs = matrix.unpacked.as_chunks().0.iter().map(|pair| u16::from_le_bytes(*pair));
        matrix.codes.extend(pairs.map(|pair| (pair | pair >> 4) as u8));
    } else {
        matrix.codes.extend_from_slice(&matrix.unpacked);
    }
}

#[inline(always)]
fn add_groups(matrix: &mut Quantized, values: &[f32], group: usize) {
    let Scheme { bits, spread, .. } = matrix.scheme;
    let steps = ((1 << bits) - 1) as f32;
    let lowest = if spread == Spread::Signed { -((1 << (bits - 1)) as f32) } else { 0.0 };
    let highest = lowest + steps;

    // Two passes, so that no group's codes wait for the two divisions that give its scale and zero.
    let first = matrix.scales.len();
    for values in values.chunks_exact(group) {
        let range = ValueRange::of(values);
        let scale = match spread {
            Spread::Asymmetric => (range.max() - range.min()).max(LEAST_SPREAD) / steps,
            Spread::Symmetric => 2.0 * range.magnitude() / steps,
            Spread::Signed => range.magnitude() / highest,
        };
        let scale = flush(scale);
        let zero = || clamp(-round(range.min() / scale), 0.0, steps);
        matrix.zeros.push(matrix.scheme.fixed_zero().unwrap_or_else(zero));
        matrix.scales.push(scale);
        matrix.range = matrix.range.join(range);
        let fits = scale == 0.0 || range.magnitude() <= scale * LARGEST_QUOTIENT;
        // That scale may be a subnormal that was rounded up, which the compiler would have flushed.
        matrix.defined &= fits && scale.is_finite() && scale != f32::MIN_POSITIVE;
    }

    matrix.unpacked.resize(values.len(), 0);
    let groups = values.chunks_exact(group).zip(matrix.unpacked.chunks_exact_mut(group));
    let parameters = matrix.scales[first..].iter().zip(&matrix.zeros[first..]);
    for ((values, codes), (scale, zero)) in groups.zip(parameters) {
        let code_of = |value: f32| low_byte(clamp(round(value / scale) + zero, lowest, highest));
        if *scale > LARGEST_SUBNORMAL_SENSITIVE_SCALE {
            codes.iter_mut().zip(values).for_each(|(code, value)| *code = code_of(*value));
        } else if *scale > 0.0 {
            codes.iter_mut().zip(values).for_each(|(code, value)| *code = code_of(flush(*value)));
        } else {
            // The compiler divides by zero, and gives whatever comes of that the lowest code.
            codes.fill(low_byte(lowest));
        }
    }
}

/// Rounds halves away from zero, like `f32::round`, which would not be vectorised.
#[inline(always)]
fn round(value: f32) -> f32 {
    (value + 0.5f32.next_down().copysign(value)).trunc()
}

/// The compiler runs with the processor set to take subnormal numbers for zero.
#[inline(always)]
fn flush(value: f32) -> f32 {
    if value.abs() < f32::MIN_POSITIVE { 0.0 } else { value }
}

#[inline(always)]
fn clamp(value: f32, lowest: f32, highest: f32) -> f32 {
    let raised = if value > lowest { value } else { lowest };
    if raised < highest { raised } else { highest }
}

/// The two's complement of a small whole number: the sum's last mantissa bits hold it.
#[inline(always)]
fn low_byte(whole: f32) -> u8 {
    (whole + (3 << 22) as f32).to_bits() as u8
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_is_that_of_the_standard_library() {
        let halves = (-600..600).map(|twice| twice as f32 / 2.0).chain([8_388_607.5, 8_388_609.0]);
        for value in halves.flat_map(|half| [half.next_down(), half, half.next_up()]) {
            assert_eq!(round(value), value.round(), "{value}");
        }
    }

    #[test]
    fn four_bit_codes_go_two_to_a_byte_with_the_first_in_the_low_half() {
        let mut matrix =
            Quantized::new(Scheme { bits: 4, group: 4, spread: Spread::Asymmetric }, 4);
        matrix.extend(&[-4.0, 11.0, 0.5, -0.5]);
        assert_eq!(
            (matrix.codes, matrix.scales, matrix.zeros),
            (vec![0xF0, 0x35], vec![1.0], vec![4.0])
        );
    }

    #[test]
    fn a_constant_group_of_large_values_is_not_defined() {
        let mut matrix =
            Quantized::new(Scheme { bits: 8, group: 2, spread: Spread::Asymmetric }, 4);
        matrix.extend(&[1.0, 1.0]);
        assert!(matrix.defined);
        matrix.extend(&[-100.0, -100.0]);
        assert!(!matrix.defined);
    }
}

//! Conversions between element types, exactly as the compiler does them, in vector instructions.
//!
//! Every width of vector gives the same bits, since Rust neither reorders nor fuses float operations.

use half::f16;
use half::slice::HalfFloatSliceExt;
use multiversion::multiversion;

use crate::dtype::DType;

/// How many f16 values are converted at a time.
const BATCH: usize = 1024;

/// Replaces `values` by the elements in `bytes`. Only 32-bit integers can lose anything.
#[multiversion(targets = "simd")]
pub(crate) fn widen(dtype: DType, bytes: &[u8], values: &mut Vec<f32>) {
    #[inline(always)]
    fn each<const N: usize>(bytes: &[u8], values: &mut [f32], convert: impl Fn([u8; N]) -> f32) {
        for (value, element) in values.iter_mut().zip(bytes.as_chunks().0) {
            *value = convert(*element);
        }
    }

    values.resize(bytes.len() / dtype.size(), 0.0);
    match dtype {
        DType::F32 => each(bytes, values, f32::from_le_bytes),
        DType::Bf16 => {
            each(bytes, values, |b| f32::from_bits(u32::from(u16::from_le_bytes(b)) << 16))
        }
        DType::F16 => {
            let mut halves = [f16::ZERO; BATCH];
            for (values, bytes) in values.chunks_mut(BATCH).zip(bytes.chunks(2 * BATCH)) {
                for (half, element) in halves.iter_mut().zip(bytes.as_chunks().0) {
                    *half = f16::from_le_bytes(*element);
                }
                halves[..values.len()].convert_to_f32_slice(values);
            }
        }
        DType::U8 => each(bytes, values, |b| u8::from_le_bytes(b).into()),
        DType::I8 => each(bytes, values, |b| i8::from_le_bytes(b).into()),
        DType::U16 => each(bytes, values, |b| u16::from_le_bytes(b).into()),
        DType::I16 => each(bytes, values, |b| i16::from_le_bytes(b).into()),
        DType::U32 => each(bytes, values, |b| u32::from_le_bytes(b) as f32),
        DType::I32 => each(bytes, values, |b| i32::from_le_bytes(b) as f32),
    }
}

/// Replaces `bytes` by `values` as elements of `dtype`, rounded to nearest with ties to even.
#[multiversion(targets = "simd")]
pub(crate) fn narrow(values: &[f32], dtype: DType, bytes: &mut Vec<u8>) {
    #[inline(always)]
    fn each<const N: usize>(values: &[f32], bytes: &mut [u8], convert: impl Fn(f32) -> [u8; N]) {
        for (element, value) in bytes.as_chunks_mut().0.iter_mut().zip(values) {
            *element = convert(*value);
        }
    }

    bytes.resize(values.len() * dtype.size(), 0);
    match dtype {
        DType::F32 => each(values, bytes, f32::to_le_bytes),
        DType::Bf16 => each(values, bytes, |value| to_bf16(value).to_le_bytes()),
        DType::F16 => {
            let mut halves = [f16::ZERO; BATCH];
            for (values, bytes) in values.chunks(BATCH).zip(bytes.chunks_mut(2 * BATCH)) {
                halves[..values.len()].convert_from_f32_slice(values);
                for (element, half) in bytes.as_chunks_mut().0.iter_mut().zip(&halves) {
                    *element = half.to_le_bytes();
                }
            }
        }
        DType::U8 => each(values, bytes, |value| (value as u8).to_le_bytes()),
        DType::I8 => each(values, bytes, |value| (value as i8).to_le_bytes()),
        DType::U16 => each(values, bytes, |value| (value as u16).to_le_bytes()),
        DType::I16 => each(values, bytes, |value| (value as i16).to_le_bytes()),
        DType::U32 => each(values, bytes, |value| (value as u32).to_le_bytes()),
        DType::I32 => each(values, bytes, |value| (value as i32).to_le_bytes()),
    }
}

/// Unlike IEEE rounding, the compiler's turns a subnormal result into zero.
#[inline(always)]
fn to_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7FFF + (bits >> 16 & 1)) >> 16;
    (if rounded & 0x7F80 == 0 { rounded & 0x8000 } else { rounded }) as u16
}

/// The least and the greatest of some values. A NaN counts as lying beyond infinity.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ValueRange {
    low: i32,
    high: i32,
}

impl ValueRange {
    pub const EMPTY: Self = Self { low: i32::MAX, high: i32::MIN };

    /// Compares floats as integers, which unlike a float comparison may be vectorised.
    #[inline(always)]
    pub fn of(values: &[f32]) -> Self {
        let mut range = Self::EMPTY;
        for value in values {
            let rank = flip(value.to_bits() as i32);
            range = Self { low: range.low.min(rank), high: range.high.max(rank) };
        }
        range
    }

    #[inline(always)]
    pub fn join(self, other: Self) -> Self {
        Self { low: self.low.min(other.low), high: self.high.max(other.high) }
    }

    #[inline(always)]
    pub fn min(self) -> f32 {
        f32::from_bits(flip(self.low) as u32)
    }

    #[inline(always)]
    pub fn max(self) -> f32 {
        f32::from_bits(flip(self.high) as u32)
    }

    #[inline(always)]
    pub fn magnitude(self) -> f32 {
        self.min().abs().max(self.max().abs())
    }

    pub fn is_finite(self) -> bool {
        self.low > self.high || (self.min().is_finite() && self.max().is_finite())
    }
}

/// Maps a float's bits to an integer of the same order, and back.
#[inline(always)]
fn flip(bits: i32) -> i32 {
    bits ^ (bits >> 31 & i32::MAX)
}

/// [`ValueRange::of`], for callers that are not vectorised themselves.
#[multiversion(targets = "simd")]
pub(crate) fn range(values: &[f32]) -> ValueRange {
    ValueRange::of(values)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_normal_sixteen_bit_value_survives_widening_and_narrowing() {
        for (dtype, exponent) in [(DType::Bf16, 0x7F80), (DType::F16, 0x7C00)] {
            let normal = (0..=u16::MAX).filter(|bits| ![0, exponent].contains(&(bits & exponent)));
            let bytes: Vec<u8> = normal.flat_map(u16::to_le_bytes).collect();
            let mut values = Vec::new();
            let mut again = Vec::new();
            widen(dtype, &bytes, &mut values);
            narrow(&values, dtype, &mut again);
            assert!(again == bytes, "{dtype:?}");
        }
    }

    #[test]
    fn bf16_ties_go_to_even_and_subnormals_to_zero() {
        let cases = [
            (0x3F80_8000, 0x3F80),
            (0x3F81_8000, 0x3F82),
            (0x8040_0000, 0x8000),
            (0x007F_8000, 0x0080),
        ];
        for (bits, expected) in cases {
            assert_eq!(to_bf16(f32::from_bits(bits)), expected, "{bits:#x}");
        }
    }

    #[test]
    fn a_range_notices_a_nan_of_either_sign_and_infinities() {
        let found = range(&[0.5, -2.0, 1.0]);
        assert_eq!((found.min(), found.max(), found.is_finite()), (-2.0, 1.0, true));
        for bad in [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            assert!(!range(&[0.5, bad, -1.0]).is_finite());
        }
    }
}

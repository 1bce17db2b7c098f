//! Loops that the compiler turns into vector instructions.
//!
//! The versions of a function for different processors give the same bits, since Rust neither reorders
//! nor fuses float operations.

use multiversion::multiversion;

/// How many partial results a sum or a maximum keeps, so that no lane waits for another.
const LANES: usize = 32;

/// The sum of the products of two equally long slices.
#[multiversion(targets("x86_64+avx2"))]
pub(crate) fn dot(a: &[f32], b: &[f32]) -> f32 {
    let (a_chunks, a_rest) = a.as_chunks::<LANES>();
    let (b_chunks, b_rest) = b.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for (a, b) in a_chunks.iter().zip(b_chunks) {
        for lane in 0..LANES {
            sums[lane] += a[lane] * b[lane];
        }
    }
    total(&sums) + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f32>()
}

/// The largest of `values` that is a number.
#[multiversion(targets("x86_64+avx2"))]
pub(crate) fn largest(values: &[f32]) -> f32 {
    let larger = |a: f32, b: f32| if b > a { b } else { a };
    let (chunks, rest) = values.as_chunks::<LANES>();
    let mut found = [f32::NEG_INFINITY; LANES];
    for chunk in chunks {
        for lane in 0..LANES {
            found[lane] = larger(found[lane], chunk[lane]);
        }
    }
    found.iter().chain(rest).copied().fold(f32::NEG_INFINITY, larger)
}

/// Replaces each value by e to the power of it less `shift`, and gives the sum of the results.
#[multiversion(targets("x86_64+avx2"))]
pub(crate) fn exponentiate(values: &mut [f32], shift: f32) -> f32 {
    values.iter_mut().for_each(|value| *value = exp(*value - shift));
    let (chunks, rest) = values.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for chunk in chunks {
        for lane in 0..LANES {
            sums[lane] += chunk[lane];
        }
    }
    total(&sums) + rest.iter().sum::<f32>()
}

/// Inlined, its order of additions would make the compiler shuffle the lanes in the caller's loop.
#[inline(never)]
fn total(sums: &[f32; LANES]) -> f32 {
    let eight: [f32; 8] =
        std::array::from_fn(|i| (sums[i] + sums[i + 16]) + (sums[i + 8] + sums[i + 24]));
    eight.iter().sum()
}

/// e to the power of `x`, within a few units of the last place. `x` is first brought within 60 of
/// zero, since products with anything smaller would be subnormal, and slow.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    /// Adding this leaves a float's nearest whole number in its lowest bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    /// ln 2 in two parts, the first so short that its product with a whole number is exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    /// The Taylor series, from its highest term.
    const SERIES: [f32; 8] =
        [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    let x = x.clamp(-60.0, 60.0);
    let rounded = x * std::f32::consts::LOG2_E + ROUNDER;
    let power = rounded - ROUNDER;
    let rest = x - power * LN_2[0] - power * LN_2[1];
    let series = SERIES[1..].iter().fold(SERIES[0], |sum, term| sum * rest + term);
    series * f32::from_bits(rounded.to_bits().wrapping_add(127) << 23)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_exponential_is_that_of_the_standard_library() {
        for x in (-6000..6000).map(|hundredths| hundredths as f32 / 100.0) {
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 3e-7, "{x}");
        }
        assert!(exp(f32::NAN).is_nan());
    }
}

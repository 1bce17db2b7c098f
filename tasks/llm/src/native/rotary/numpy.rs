//! The float32 cosine and sine of numpy 1.24, with which upstream fills a tower's rotary tables.
//!
//! They are within 1.5 units in the last place. A correctly rounded one gives a neighbouring 16-bit
//! value for about one entry in 100,000, and the tower would then not be upstream's bit for bit.

use std::f32::consts::FRAC_2_PI;

/// Minus half of pi, as the sum of three floats.
const QUARTER_TURN: [u32; 3] = [0xbfc9_0fd8, 0xb4a8_885a, 0xa7c2_34c4];
/// The polynomials in the square of an angle of up to an eighth of a turn, highest power first. The
/// sine's gives the share by which the sine differs from the angle.
const COSINE: [u32; 5] = [0x37cc_730b, 0xbab6_036e, 0x3d2a_aa9e, 0xbf00_0000, 0x3f80_0000];
const SINE: [u32; 5] = [0x363e_9dde, 0xb950_35dd, 0x3c08_88cd, 0xbe2a_aaab, 0];
/// Beyond these angles numpy calls the C library.
const LARGEST_FOR_COSINE: f64 = 71_476.062_5;
const LARGEST_FOR_SINE: f64 = 117_435.992;

pub fn cos(angle: f64) -> f64 {
    if angle.abs() > LARGEST_FOR_COSINE { angle.cos() } else { sine_after(1, angle as f32).into() }
}

pub fn sin(angle: f64) -> f64 {
    if angle.abs() > LARGEST_FOR_SINE { angle.sin() } else { sine_after(0, angle as f32).into() }
}

/// The sine of `angle` and so many further `quarters` of a turn.
fn sine_after(quarters: i32, angle: f32) -> f32 {
    let whole = (angle * FRAC_2_PI).round_ties_even();
    let rest =
        QUARTER_TURN.iter().fold(angle, |rest, part| whole.mul_add(f32::from_bits(*part), rest));
    let polynomial = |terms: [u32; 5]| {
        terms.iter().fold(0.0, |sum: f32, term| sum.mul_add(rest * rest, f32::from_bits(*term)))
    };
    let quarters = whole as i32 + quarters;
    let value =
        if quarters & 1 == 0 { polynomial(SINE).mul_add(rest, rest) } else { polynomial(COSINE) };
    if quarters & 2 == 0 { value } else { 0.0 - value }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_are_within_two_units_in_the_last_place() {
        for step in 0..200_000 {
            let angle = f64::from(step as f32 * 0.7);
            let errors = [cos(angle) - angle.cos(), sin(angle) - angle.sin()];
            assert!(errors.iter().all(|error| error.abs() <= f64::from(f32::EPSILON)), "{angle}");
        }
    }
}

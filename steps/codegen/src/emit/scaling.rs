//! Quantising in fixed point, for a vector unit that has no floats.
//!
//! The floats from a sum, or from an input, to its rounding are close to a straight line. Integers
//! estimate that line, and both stay within [`MARGIN`] of one another. So an estimate that is further
//! than that from a tie rounds to the same integer. The others are left to the floats.

use mlkiln_stablehlo::Tensor;

/// How far an estimate may be from the floats, in steps of the result. The runtime has it too.
const MARGIN: f64 = 1.0 / 1024.0;
/// The relative error of one operation on `f32`s, doubled to cover the errors of errors.
const ROUNDING: f64 = f32::EPSILON as f64;
/// With factors in this range, no float on the way overflows or loses digits that matter.
const FACTORS: std::ops::Range<f64> = 1e-20..1e20;
/// With a steeper line, so many sums may be exact ties that the floats alone are quicker.
const STEEPEST: f64 = 1.0 / 32.0;
const TWO_TO_32: f64 = (1u64 << 32) as f64;

/// An operation of the runtime on `f32`s, with a constant for all channels or for each.
pub type Step<'a> = (&'static str, Option<&'a Tensor>);

/// `factor * x + offset`, kept within `bounds`.
pub struct Line {
    factor: f64,
    offset: f64,
    /// The sum of the sizes of the offset's parts, which may cancel.
    offset_size: f64,
    bounds: [f64; 2],
    /// How many roundings the floats have.
    roundings: usize,
}

/// The element of a constant that belongs to `channel`.
fn of_channel(constant: &Tensor, channel: usize) -> f64 {
    constant.get(channel % constant.ty().count()).to_f64()
}

impl Line {
    /// What `steps`, in their order, do to one channel, if that is a rising line.
    pub fn of(steps: &[Step], channel: usize) -> Option<Self> {
        let bounds = [f64::NEG_INFINITY, f64::INFINITY];
        let roundings = steps.len() + 1;
        let mut line = Self { factor: 1.0, offset: 0.0, offset_size: 0.0, bounds, roundings };
        for &(name, constant) in steps {
            let number = constant.map_or(0.0, |constant| of_channel(constant, channel));
            match name {
                _ if !number.is_finite() => return None,
                "mul" => line.scale(number),
                "div" => line.scale(1.0 / number),
                "add" => line.shift(number),
                "sub" => line.shift(-number),
                "rectify" | "at_least" => line.bounds = line.bounds.map(|it| it.max(number)),
                "at_most" => line.bounds = line.bounds.map(|it| it.min(number)),
                _ => return None,
            }
            FACTORS.contains(&line.factor).then_some(())?;
        }
        Some(line)
    }

    fn scale(&mut self, by: f64) {
        self.factor *= by;
        self.offset *= by;
        self.offset_size *= by;
        self.bounds = self.bounds.map(|bound| bound * by);
    }

    fn shift(&mut self, by: f64) {
        self.offset += by;
        self.offset_size += by.abs();
        self.bounds = self.bounds.map(|bound| bound + by);
    }

    /// The line's bounds once it is rounded and kept within `least..=most`, unless one is in doubt.
    pub fn whole_bounds(&self, [least, most]: [f64; 2]) -> Option<[i64; 2]> {
        let bounds = self.bounds.map(|bound| bound.max(least).min(most));
        let is_sure = |bound: &f64| (bound - bound.round()).abs() < 0.5 - MARGIN;
        bounds.iter().all(is_sure).then(|| bounds.map(|bound| bound.round() as i64))
    }

    /// Whether the floats, and an estimate with this relative error in its factor and this further
    /// error, agree on results up to `reach`. Beyond it, both end at a bound.
    fn is_close(&self, reach: f64, relative: f64, further: f64) -> bool {
        let largest = reach + 1.0 + 2.0 * self.offset_size;
        largest * (self.roundings as f64 * ROUNDING + relative) + further < MARGIN
    }

    /// Whether the runtime's estimate for an `i32` is close enough. It works the line out in `f32`s,
    /// and rounds the factor to units of 2^-32 and the offset to units of 2^-16.
    pub fn suits_sums(&self, reach: f64) -> bool {
        let relative = self.roundings as f64 * ROUNDING + 0.5 / (self.factor * TWO_TO_32);
        self.is_close(reach, relative, 1.0 / 65536.0) && self.factor <= STEEPEST
    }

    /// For an `f32`: the factor's first 32 bits, and what less the input's exponent is the shift
    /// that leaves 16 bits of fraction in the high half of their product with its mantissa.
    pub fn for_floats(&self, reach: f64) -> Option<[i64; 2]> {
        let bits = self.factor.to_bits();
        let mantissa = (bits >> 21) as u32 | 1 << 31;
        let exponent = (bits >> 52) as i64 - 1023;
        let is_close = self.is_close(reach, 4.0 / TWO_TO_32, 2.0 / 65536.0);
        (is_close && self.offset_size == 0.0).then_some([(mantissa as i32).into(), 141 - exponent])
    }
}

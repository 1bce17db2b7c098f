//! Arithmetic that rounds as numpy 1.24 does for upstream's rotary frequencies.
//!
//! A frequency is multiplied by every position, so its last bit shows in the tables. Giving the same
//! model as upstream means rounding at the same steps and to the same width.

use std::ops::{Add, Div, Mul, Sub};

/// A number that is single precision until it meets a double one.
#[derive(Clone, Copy, Debug)]
pub struct Real {
    pub value: f64,
    pub double: bool,
}

impl Real {
    /// A number of config.json. An integer beyond 16 bits makes numpy widen the whole array, so
    /// `100000` and `100000.0` give slightly different tables.
    pub fn from_json(number: &serde_json::Number) -> Self {
        let value = number.as_f64().unwrap_or(f64::NAN);
        Self { value, double: !number.is_f64() && value > f64::from(u16::MAX) }
    }

    pub fn pow(self, exponent: Self, how: Power) -> Self {
        if how == Power::Avx512 && !self.double && !exponent.double {
            return f64::from(avx512_pow(self.value as f32, exponent.value as f32)).into();
        }
        self.apply(exponent, f64::powf)
    }

    /// The value at its own precision.
    pub fn rounded(self) -> f64 {
        if self.double { self.value } else { f64::from(self.value as f32) }
    }

    fn apply(self, other: Self, operation: fn(f64, f64) -> f64) -> Self {
        let double = self.double || other.double;
        let narrow = |value| Self { value, double }.rounded();
        Self { value: narrow(operation(narrow(self.value), narrow(other.value))), double }
    }
}

impl From<f64> for Real {
    fn from(value: f64) -> Self {
        Self { value, double: false }
    }
}

macro_rules! operator {
    ($($name:ident $method:ident),*) => {$(
        impl<T: Into<Real>> $name<T> for Real {
            type Output = Real;
            fn $method(self, other: T) -> Real {
                self.apply(other.into(), f64::$method)
            }
        }
    )*};
}
operator!(Add add, Sub sub, Mul mul, Div div);

/// Which single-precision power numpy uses. They differ in the last bit for one input in five.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Power {
    /// The C library's, which rounds to nearest.
    Nearest,
    /// The vector routine that numpy picks on processors with AVX-512.
    Avx512,
}

impl Power {
    /// The one that upstream would use on this machine.
    pub fn of_host() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx512vl") && is_x86_feature_detected!("avx512bw") {
            return Self::Avx512;
        }
        Self::Nearest
    }
}

/// `base` to the power `y`, for `base > 1` and `0 <= y < 1`, with the roundings of Intel's SVML
/// routine: a logarithm kept as two floats, then a table of sixteenths and a cubic.
fn avx512_pow(base: f32, y: f32) -> f32 {
    use std::f32::consts::LOG2_E;
    const LOG_SERIES: [f32; 5] =
        [0.288_627_77, -0.360_747_72, 0.480_898_35, -LOG2_E / 2.0, 1.925_982_2e-8];
    const EXP_SERIES: [f32; 3] = [0.056_721_49, 0.240_178_76, f32::from_bits(0x3f31_7222)];
    let series = |terms: &[f32], x: f32| terms.iter().fold(0.0, |sum, &term| x.mul_add(sum, term));
    let toward_zero = |exact: f64| {
        let near = exact as f32;
        if f64::from(near).abs() > exact.abs() { f32::from_bits(near.to_bits() - 1) } else { near }
    };

    // base = 2^exponent * (1 + rest) / reciprocal, with a reciprocal of few bits.
    let exponent = (base.to_bits() >> 23) as i32 - 126;
    let mantissa = base / 2f32.powi(exponent);
    let reciprocal = (32.0 / mantissa).round() / 32.0;
    let rest = mantissa.mul_add(reciprocal, -1.0);
    let known = -f64::from(reciprocal).log2();
    let known_high = (known * 65536.0).round() / 65536.0;
    let start = exponent as f32 + known_high as f32;
    let coarse = rest.mul_add(LOG2_E, start);
    let fine = rest.mul_add(series(&LOG_SERIES, rest), (known - known_high) as f32);
    let log_high = coarse + fine;
    let log_low = (fine - (log_high - coarse)) + rest.mul_add(LOG2_E, start - coarse);

    let product = toward_zero(f64::from(log_high) * f64::from(y));
    let error =
        toward_zero(f64::from(y) * f64::from(log_low) + f64::from(y.mul_add(log_high, -product)));
    let power = toward_zero(f64::from(product) + f64::from(error));
    let whole = (power * 16.0).floor() / 16.0;
    let fraction = (power - whole) + (error - (power - product));
    let step = f64::from(whole).exp2() as f32;
    (step * fraction).mul_add(series(&EXP_SERIES, fraction), step)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Where numpy 1.24.3 on a processor with AVX-512 does not give the nearest float, for the
    /// exponents of a head of 128.
    #[test]
    fn the_vector_power_is_off_where_numpys_is() {
        let cases: [(f64, &[usize]); 5] = [
            (1e4, &[7, 10, 14, 25, 27, 28, 45, 47, 54, 59, 63]),
            (1e5, &[8, 14, 20, 30, 33, 35, 36, 39, 47, 55, 63]),
            (5e5, &[2, 6, 7, 15, 21, 25, 35, 38, 42, 46, 48, 51, 62]),
            (1e6, &[3, 18, 25, 30, 36, 37, 41, 42, 43, 49, 52, 54, 55, 58, 59]),
            (5e6, &[6, 15, 16, 32, 33, 38, 41, 44, 47, 50, 55, 56]),
        ];
        for (base, expected) in cases {
            let bits = |i: usize, how| {
                (Real::from(base).pow((i as f64 / 64.0).into(), how).value as f32).to_bits()
            };
            let distance = |i: usize| bits(i, Power::Avx512).abs_diff(bits(i, Power::Nearest));
            assert_eq!(
                (0..64).filter(|&i| distance(i) > 0).collect::<Vec<_>>(),
                expected,
                "{base}"
            );
            assert!((0..64).all(|i| distance(i) <= 1));
        }
    }
}

//! Arithmetic that rounds as numpy 1.24 does for upstream's rotary frequencies.
//!
//! A frequency is multiplied by every position, so its last bit shows in the tables. Giving the same
//! model as upstream means rounding at the same steps and to the same width. Each step rounds to
//! nearest, on every processor.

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

    /// The power, computed in double precision and then rounded to nearest.
    pub fn pow(self, exponent: Self) -> Self {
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

#[cfg(test)]
mod tests {
    use super::*;

    /// numpy on a processor with AVX-512 is one bit off for each of these. The expected values were
    /// worked out to 60 digits.
    #[test]
    fn a_power_is_the_nearest_float() {
        for (base, sixty_fourths, bits) in [
            (1e4, 7, 0x402f4244),
            (1e4, 63, 0x46074e93),
            (1e5, 8, 0x4086f161),
            (5e5, 2, 0x3fc0e30d),
            (1e6, 37, 0x4537eba3),
            (5e6, 56, 0x4931843b),
        ] {
            let power = Real::from(base).pow((f64::from(sixty_fourths) / 64.0).into());
            assert_eq!((power.value as f32).to_bits(), bits, "{base} to {sixty_fourths}/64");
        }
    }
}

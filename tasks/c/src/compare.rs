//! Comparing a model's output with the expected one.

use anyhow::{Result, bail, ensure};
use mlkiln_stablehlo::{Number, Tensor};

/// Checks that `|got - expected| <= tolerance * (1 + |expected|)` for each element, and gives the
/// least tolerance that would pass. A NaN matches only a NaN, and an infinity only itself.
pub fn compare(got: &Tensor, expected: &Tensor, tolerance: f64) -> Result<f64> {
    compare_beyond(got, expected, tolerance, None)
}

/// Like [`compare`], but only the error beyond each element's `allowance` counts.
pub fn compare_beyond(
    got: &Tensor,
    expected: &Tensor,
    tolerance: f64,
    allowance: Option<&Tensor>,
) -> Result<f64> {
    let beyond = |index, error: f64| {
        (error - allowance.map_or(0.0, |allowance| allowance.get(index).to_f64())).max(0.0)
    };
    let ty = got.ty();
    ensure!(ty.shape == expected.ty().shape, "it is {ty}, but {} is expected", expected.ty());
    let error = |index| match (got.get(index), expected.get(index)) {
        (Number::Integer(a), Number::Integer(b)) => {
            beyond(index, (a - b).abs() as f64) / (1.0 + b.abs() as f64)
        }
        (a, b) => match (a.to_f64(), b.to_f64()) {
            (a, b) if a == b || (a.is_nan() && b.is_nan()) => 0.0,
            (a, b) if a.is_finite() && b.is_finite() => {
                beyond(index, (a - b).abs()) / (1.0 + b.abs())
            }
            _ => f64::INFINITY,
        },
    };
    let mut wrong = 0;
    let mut worst = (0, 0.0);
    for (index, error) in (0..ty.count()).map(|index| (index, error(index))) {
        wrong += usize::from(error > tolerance);
        if error > worst.1 {
            worst = (index, error);
        }
    }
    if wrong == 0 {
        return Ok(worst.1);
    }
    let strides = mlkiln_stablehlo::strides(&ty.shape);
    let index = worst.0;
    let place: Vec<_> =
        strides.iter().zip(&ty.shape).map(|(&stride, n)| index / stride as usize % n).collect();
    bail!(
        "{wrong} of {} values are outside the tolerance {tolerance:e}; the worst, at {place:?}, is {} where {} is expected, an error of {:.1e}",
        ty.count(),
        got.get(index),
        expected.get(index),
        worst.1
    )
}

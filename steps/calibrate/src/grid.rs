//! The values that a group of weights can take, and the grids that are worth trying for one.

use half::{bf16, f16};
use mlkiln_tpu::DType;
use mlkiln_tpu::pack::{Scheme, Spread};

/// How many grids are tried for a group. They are tried side by side, in vector registers.
pub(crate) const TRIALS: usize = 32;

/// The compiler spreads a group's codes over at least 1e-5. Twice that stays above it when rounded.
const LEAST_SPAN: f32 = 2e-5;

/// How a matrix is stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Format {
    /// The bits, the group size and the kind of zero point.
    pub scheme: Scheme,
    /// The type of the scales: bf16 or f16.
    pub scales: DType,
}

/// The whole multiples of `scale` from `lowest` to `highest`. Each multiple is called a level.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Grid {
    pub scale: f32,
    pub lowest: f32,
    pub highest: f32,
}

/// The places of the weights that take a grid's lowest and highest level, unless another has by then.
///
/// Plain rounding takes its grid from the extremes of a group. So it finds a chosen grid again only
/// if the group reaches both ends of that grid, or one end if the grid is centred on zero.
#[derive(Clone, Copy)]
pub(crate) struct Ends {
    pub lowest: Option<usize>,
    pub highest: Option<usize>,
}

impl Format {
    /// The number of steps from the lowest level to the highest.
    pub(crate) fn steps(self) -> f32 {
        let codes = 1u32 << self.scheme.bits;
        (codes - if self.scheme.spread == Spread::Signed { 2 } else { 1 }) as f32
    }

    /// `scale` as the chip holds it.
    pub(crate) fn rounded(self, scale: f32) -> f32 {
        match self.scales {
            DType::F16 => f16::from_f32(scale).to_f32(),
            _ => bf16::from_f32(scale).to_f32(),
        }
    }

    /// The grids to try for a group, from a little wider than its `values` to a quarter narrower at
    /// 4 bits. `reach` is a factor on how much is cut off.
    pub(crate) fn grids(self, values: &[f32], reach: f32) -> ([Grid; TRIALS], Ends) {
        let by_value = |a: &usize, b: &usize| values[*a].total_cmp(&values[*b]);
        let least = (0..values.len()).min_by(by_value).unwrap_or(0);
        let greatest = (0..values.len()).max_by(by_value).unwrap_or(0);
        let (low, high) = (values[least].min(0.0), values[greatest].max(0.0));
        let steps = self.steps();
        // `rank` goes from 0 to 1. Grids that cut off little are the likeliest, and lie closest.
        let scale = |span: f32, rank: f32| {
            let steps_cut_off = -0.6 + reach * rank * (2.5 + 3.5 * rank);
            self.rounded((span / (steps + steps_cut_off)).max(LEAST_SPAN / steps))
        };
        if self.scheme.spread == Spread::Asymmetric {
            let grid = |trial: usize| {
                let scale = scale(high - low, (trial / 2) as f32 / (TRIALS / 2 - 1) as f32);
                let centred = (low + high) / (2.0 * scale) - steps / 2.0;
                let lowest = (centred.floor() + (trial % 2) as f32).clamp(-steps, 0.0);
                Grid { scale, lowest, highest: lowest + steps }
            };
            return (
                std::array::from_fn(grid),
                Ends { lowest: Some(least), highest: Some(greatest) },
            );
        }
        let highest = (steps / 2.0).floor();
        let grid = |trial: usize| {
            let scale = scale(2.0 * high.max(-low), trial as f32 / (TRIALS - 1) as f32 * 1.2 - 0.2);
            Grid { scale, lowest: highest - steps, highest }
        };
        let is_low = -low > high;
        let ends = Ends { lowest: is_low.then_some(least), highest: (!is_low).then_some(greatest) };
        (std::array::from_fn(grid), ends)
    }
}

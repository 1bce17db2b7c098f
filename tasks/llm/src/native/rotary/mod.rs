//! Rotary position tables, for each scaling that upstream knows.
//!
//! Where upstream would ignore a scaling and so build a wrong model, it is refused.

mod numpy;
mod real;

use std::f64::consts::TAU;

use anyhow::{Result, anyhow, bail, ensure};
use serde::Serialize;
use serde_json::Map;

use crate::native::json::Object;
use real::Real;

/// All that the tables depend on.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Rotary {
    positions: u64,
    /// Radians per position, for each pair of a head's values.
    frequencies: Vec<f64>,
    /// A factor on every entry.
    gain: f64,
    /// Whether angles are computed in double precision.
    double: bool,
    /// Whether a row holds each angle twice, once for each half of a head.
    repeats: bool,
    /// Whether the entries are numpy's, and not the correctly rounded ones.
    is_as_numpy: bool,
}

/// One of the two tables.
#[derive(Clone, Copy, Serialize)]
pub enum Wave {
    Cosine,
    Sine,
}

impl Rotary {
    /// Reads `rope_parameters`, or `rope_theta` and `rope_scaling` as they were before transformers 5.
    /// `context` is the model's `max_position_embeddings`, and `positions` the length of the tables.
    pub fn read(config: Object, head_dim: u64, context: u64, positions: u64) -> Result<Self> {
        let none = Map::new();
        let rope = config.object("rope_parameters")?.or(config.object("rope_scaling")?);
        let rope = rope.unwrap_or(Object(&none));
        let kind = rope.text("rope_type")?.or(rope.text("type")?).unwrap_or("default");
        let theta = rope.number("rope_theta")?.or(config.number("rope_theta")?);
        let theta = theta.map_or(10000.0.into(), Real::from_json);
        ensure!(theta.value > 1.0 && theta.value < 1e30, "`rope_theta` must be between 1 and 1e30");
        let part = config.float("partial_rotary_factor")?.or(rope.float("partial_rotary_factor")?);
        let part = part.unwrap_or(1.0);
        ensure!(
            part == 1.0 || (kind == "proportional" && part < 1.0),
            "a `partial_rotary_factor` of {part} is not supported"
        );
        let original = "original_max_position_embeddings";
        let trained = config.number(original)?.or(rope.number(original)?);
        let scaling = Scaling {
            rope,
            theta,
            periods: (0..head_dim / 2)
                .map(|i| theta.pow(Real::from(2.0 * i as f64) / head_dim as f64))
                .collect(),
            trained: Real::from_json(trained.unwrap_or(&context.into())),
            context: context as f64,
            positions: positions as f64,
        };
        let (frequencies, gain) = match kind {
            "default" | "mrope" => (scaling.divided(1.0), 1.0),
            "linear" => (scaling.divided(rope.need("factor", Object::float)?), 1.0),
            "llama3" => (scaling.llama3()?, 1.0),
            "yarn" => scaling.yarn()?,
            "longrope" => scaling.longrope()?,
            "proportional" => {
                let mut all = scaling.divided(rope.float("factor")?.unwrap_or(1.0));
                let rotated = (part * head_dim as f64 / 2.0) as usize;
                all[rotated..].iter_mut().for_each(|frequency| frequency.value = 0.0);
                (all, 1.0)
            }
            "dynamic" => {
                ensure!(
                    positions <= context,
                    "dynamic scaling changes with the length of the text, which a fixed table cannot; \
                     use a seq_length of at most {context}"
                );
                (scaling.divided(1.0), 1.0)
            }
            _ => bail!("rope type {kind:?} is not supported"),
        };
        let double = frequencies.iter().any(|frequency| frequency.double);
        let frequencies: Vec<f64> = frequencies.into_iter().map(Real::rounded).collect();
        ensure!(
            frequencies.iter().chain([&gain]).all(|n| n.abs() < 1e20),
            "they give a frequency or a gain that is not a usable number"
        );
        Ok(Self { positions, frequencies, gain, double, repeats: true, is_as_numpy: false })
    }

    /// The tables of a vision tower, in which half of a head follows a patch's row and half its column.
    pub fn of_tower(head_dim: u64, positions: u64) -> Result<Self> {
        let plain = Self::read(Object(&Map::new()), head_dim / 2, positions, positions)?;
        Ok(Self { is_as_numpy: true, ..plain.without_repeat() })
    }

    /// The same tables with each angle once, for a net that repeats them itself.
    pub fn without_repeat(self) -> Self {
        Self { repeats: false, ..self }
    }

    /// The number of entries for one position.
    pub fn width(&self) -> u64 {
        self.frequencies.len() as u64 * if self.repeats { 2 } else { 1 }
    }

    /// The cosine or the sine of every angle: a row for each position.
    pub fn table(&self, wave: Wave) -> Vec<f32> {
        let function: fn(f64) -> f64 = match (wave, self.is_as_numpy) {
            (Wave::Cosine, false) => f64::cos,
            (Wave::Sine, false) => f64::sin,
            (Wave::Cosine, true) => numpy::cos,
            (Wave::Sine, true) => numpy::sin,
        };
        let real = |value| Real { value, double: self.double };
        let mut table = Vec::with_capacity((self.positions * self.width()) as usize);
        for position in 0..self.positions {
            let row = table.len();
            table.extend(self.frequencies.iter().map(|&frequency| {
                let angle = real(frequency) * position as f64;
                (real(function(angle.value)) * self.gain).value as f32
            }));
            if self.repeats {
                table.extend_from_within(row..);
            }
        }
        table
    }
}

/// What the scalings start from.
struct Scaling<'a> {
    rope: Object<'a>,
    theta: Real,
    /// Positions per radian, unscaled.
    periods: Vec<Real>,
    /// The context length before scaling.
    trained: Real,
    /// The context length after scaling.
    context: f64,
    positions: f64,
}

fn inverse(x: Real) -> Real {
    Real::from(1.0) / x
}

impl Scaling<'_> {
    fn divided(&self, factor: f64) -> Vec<Real> {
        self.periods.iter().map(|&period| inverse(period) / factor).collect()
    }

    fn factor(&self) -> Result<f64> {
        Ok(self.rope.float("factor")?.unwrap_or(self.context / self.trained.value))
    }

    /// Slow pairs are slowed further, fast ones kept, and those between are blended.
    fn llama3(&self) -> Result<Vec<Real>> {
        let need = |key| self.rope.need(key, Object::float);
        let (factor, low, high) =
            (need("factor")?, need("low_freq_factor")?, need("high_freq_factor")?);
        let scale = |frequency: Real| {
            let wavelength = Real::from(TAU) / frequency;
            let mut scaled = if wavelength.value > self.trained.value / low {
                frequency / factor
            } else if wavelength.value < self.trained.value / high {
                frequency
            } else {
                let blend = (self.trained / wavelength - low) / (high - low);
                (Real::from(1.0) - blend) * frequency / factor + blend * frequency
            };
            scaled.double |= self.trained.double;
            scaled
        };
        Ok(self.divided(1.0).into_iter().map(scale).collect())
    }

    fn yarn(&self) -> Result<(Vec<Real>, f64)> {
        let factor = self.factor()?;
        let nonzero = |key| anyhow::Ok(self.rope.float(key)?.filter(|&n| n != 0.0));
        let growth = |rate: f64| if factor <= 1.0 { 1.0 } else { 0.1 * rate * factor.ln() + 1.0 };
        let gain = match (
            self.rope.float("attention_factor")?,
            nonzero("mscale")?,
            nonzero("mscale_all_dim")?,
        ) {
            (Some(gain), ..) => gain,
            (None, Some(rate), Some(all)) => growth(rate) / growth(all),
            _ => growth(1.0),
        };
        let width = 2.0 * self.periods.len() as f64;
        let pair_turning = |turns: f64| {
            width * (self.trained.value / (turns * TAU)).ln() / (2.0 * self.theta.value.ln())
        };
        let mut first = pair_turning(nonzero("beta_fast")?.unwrap_or(32.0));
        let mut last = pair_turning(nonzero("beta_slow")?.unwrap_or(1.0));
        if self.rope.flag("truncate")?.unwrap_or(true) {
            (first, last) = (first.floor(), last.ceil());
        }
        let (first, last) = (first.max(0.0), last.min(width - 1.0));
        let last = if first == last { last + 0.001 } else { last };
        let scale = |(pair, &period): (usize, &Real)| {
            let ramp = ((Real::from(pair as f64) - first) / (last - first)).value.clamp(0.0, 1.0);
            let kept = Real::from(1.0) - ramp;
            inverse(period * factor) * (Real::from(1.0) - kept) + inverse(period) * kept
        };
        Ok((self.periods.iter().enumerate().map(scale).collect(), gain))
    }

    fn longrope(&self) -> Result<(Vec<Real>, f64)> {
        let key = if self.positions > self.trained.value { "long_factor" } else { "short_factor" };
        let factors = self.rope.need(key, Object::floats)?;
        if factors.len() != self.periods.len() {
            return Err(anyhow!(
                "`{key}` has {} entries, not {}",
                factors.len(),
                self.periods.len()
            ));
        }
        let growth = self.factor()?.max(1.0).ln() / self.trained.value.ln();
        let gain = self.rope.float("attention_factor")?.unwrap_or((1.0 + growth).sqrt());
        let scale = |(&period, factor): (&Real, f64)| inverse(period * f64::from(factor as f32));
        Ok((self.periods.iter().zip(factors).map(scale).collect(), gain))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read(config: Value) -> Result<Rotary> {
        Rotary::read(Object(config.as_object().unwrap()), 4, 2, 3)
    }

    #[test]
    fn a_row_holds_each_angle_twice() {
        let table = read(json!({"rope_theta": 4.0})).unwrap().table(Wave::Sine);
        assert_eq!(table[8..], [2f32.sin(), 1f32.sin(), 2f32.sin(), 1f32.sin()]);
    }

    #[test]
    fn both_spellings_give_the_same_tables() {
        let old = json!({"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2.0}});
        let new =
            json!({"rope_parameters": {"rope_type": "linear", "rope_theta": 5e5, "factor": 2.0}});
        assert_eq!(read(old).unwrap(), read(new).unwrap());
    }

    #[test]
    fn scalings_that_no_table_can_hold_are_refused() {
        for (config, expected) in [
            (json!({"rope_scaling": {"type": "su"}}), "\"su\""),
            (json!({"rope_scaling": {"type": "dynamic"}}), "at most 2"),
            (json!({"rope_scaling": {"type": "linear", "factor": 0}}), "not a usable number"),
            (json!({"rope_scaling": {"type": "longrope", "long_factor": [1]}}), "1 entries, not 2"),
            (json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        ] {
            let error = read(config).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}

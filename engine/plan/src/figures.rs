//! The figures of `eval` and `estimate`: their names, their wording, and limits on them.

use anyhow::{Result, bail, ensure};
use mlkiln_cache::Size;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The entry of a target's provenance that holds the [`Figures`] which its build measured.
pub const EVAL: &str = "eval";
/// The entry of a target's provenance that holds the [`Figures`] of its size, memory and speed.
pub const ESTIMATE: &str = "estimate";
/// The entry of a target's provenance that lists the programs which can run it on a device.
pub const RUNTIMES: &str = "runtimes";

/// A target's answer to `--json`. Tables show those entries that are among the [`FIELDS`].
pub type Figures = Map<String, Value>;

/// What `eval` or `estimate` found for one target.
#[derive(Clone, Debug, Default)]
pub struct Measured {
    /// The target's index in [`BuildFile::targets`](crate::BuildFile::targets).
    pub target: usize,
    /// The figures, by name.
    pub figures: Figures,
    /// Where the error comes from, in the order of the model. The page plots it whenever it is
    /// given; the table and the JSON show it with `--layers`.
    pub layers: Vec<LayerError>,
    /// Lines for the reader below the table, such as the worst samples or what ran the model.
    pub details: Vec<String>,
}

/// How far one layer of the built model is from the reference's. Each error is the length of a
/// difference, as a share of the length of the reference's value.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LayerError {
    /// The layer's name, such as `block_3`.
    pub name: String,
    /// The error of its output, with that of all layers before it.
    pub error: f64,
}

/// A figure that tables show.
#[derive(Debug)]
pub struct Field {
    /// The figure's name among the [`Figures`].
    pub name: &'static str,
    /// The heading of its column.
    pub heading: &'static str,
    /// A value in the reader's words.
    pub show: fn(f64) -> String,
}

/// The figures that tables show, in the order of their columns.
#[rustfmt::skip]
pub const FIELDS: &[Field] = &[
    Field { name: "kl", heading: "KL", show: divergence },
    Field { name: "cosine", heading: "Cosine", show: |value| format!("{value:.5}") },
    Field { name: "top1", heading: "Top-1", show: percent },
    Field { name: "perplexity", heading: "Perplexity", show: |value| format!("{value:.2}") },
    Field { name: "reference_perplexity", heading: "Reference", show: |value| format!("{value:.2}") },
    Field { name: "accuracy", heading: "Accuracy", show: percent },
    Field { name: "reference_accuracy", heading: "Reference", show: percent },
    Field { name: "tokens", heading: "Tokens", show: |value| value.to_string() },
    Field { name: "samples", heading: "Samples", show: |value| value.to_string() },
    Field { name: "bmodel_bytes", heading: "Size", show: bytes },
    Field { name: "device_bytes", heading: "Device memory", show: bytes },
    Field { name: "tokens_per_second", heading: "Tokens/s", show: |value| format!("{value:.1}") },
    Field { name: "first_token_seconds", heading: "First token", show: |value| format!("{value:.3} s") },
];

/// Four decimals, or six for what would show as next to nothing.
fn divergence(value: f64) -> String {
    format!("{value:.0$}", if value < 0.001 { 6 } else { 4 })
}

fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}

fn bytes(count: f64) -> String {
    Size(count as u64).to_string()
}

impl Field {
    /// This field's value among `figures`, if it is there.
    pub fn of(&self, figures: &Figures) -> Option<f64> {
        figures.get(self.name)?.as_f64()
    }
}

/// A key of a target's `eval` table that bounds a figure: `max_NAME` or `min_NAME`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Limit {
    /// The key, such as `max_kl` or `min_top1`.
    pub key: &'static str,
    /// The key's value.
    pub bound: f64,
}

impl Limit {
    /// Says how `figures` miss this limit, if they do. A figure that is absent or no number misses.
    pub fn miss(&self, figures: &Figures) -> Option<String> {
        let Self { key, bound } = *self;
        let (side, name) = key.split_once('_').expect("a limit's key starts with max_ or min_");
        let Some(value) = figures.get(name).and_then(Value::as_f64) else {
            return Some(format!("{name} is not a number, and `eval.{key}` is {bound}"));
        };
        let (holds, word) =
            if side == "max" { (value <= bound, "above") } else { (value >= bound, "below") };
        // Four decimals, or as many more as tell the figure from the limit.
        let rounded = (4..17).map(|decimals| format!("{value:.decimals$}"));
        let is_telling = |text: &String| {
            text.parse::<f64>()
                .is_ok_and(|shown| shown.partial_cmp(&bound) == value.partial_cmp(&bound))
        };
        let shown = rounded.into_iter().find(is_telling);
        let shown = shown.unwrap_or_else(|| value.to_string());
        (!holds).then(|| format!("{name} is {shown}, {word} `eval.{key}` = {bound}"))
    }

    /// Fails with each figure that misses its limit, and then `advice` on what to try.
    pub fn check_all(limits: &[Self], figures: &Figures, advice: &str) -> Result<()> {
        ensure!(!limits.is_empty(), "a gate has no limit to check");
        let misses: Vec<_> = limits.iter().filter_map(|limit| limit.miss(figures)).collect();
        if !misses.is_empty() {
            bail!("{}; {advice}", misses.join(", and "));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn miss(key: &'static str, bound: f64, figures: Value) -> Option<String> {
        Limit { key, bound }.miss(figures.as_object().unwrap())
    }

    #[test]
    fn a_limit_holds_up_to_its_bound() {
        assert_eq!(miss("max_kl", 0.1, json!({"kl": 0.1})), None);
        assert_eq!(miss("min_top1", 0.9, json!({"top1": 0.9})), None);
        let above = miss("max_kl", 0.1, json!({"kl": 0.100_004}));
        assert_eq!(above.unwrap(), "kl is 0.100004, above `eval.max_kl` = 0.1");
        let tiny = miss("max_kl", 0.000_01, json!({"kl": 0.000_03}));
        assert_eq!(tiny.unwrap(), "kl is 0.00003, above `eval.max_kl` = 0.00001");
        let below = miss("min_top1", 0.9, json!({"top1": 0.5}));
        assert_eq!(below.unwrap(), "top1 is 0.5000, below `eval.min_top1` = 0.9");
    }

    #[test]
    fn a_figure_that_is_no_number_misses() {
        assert!(miss("max_kl", 0.1, json!({"kl": f64::NAN})).is_some());
        assert!(miss("min_cosine", 0.1, json!({})).is_some());
    }
}

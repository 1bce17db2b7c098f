//! A target's keys `eval` and `reference`.

use anyhow::{Result, bail};
use mlkiln_plan::figures::Limit;
use mlkiln_plan::{Planner, Settings};

use crate::text::Text;

/// How many tokens are measured unless a key or a flag says otherwise.
const DEFAULT_TOKENS: u64 = 2048;

/// The keys that bound a figure, each with its highest value and what to write.
const LIMITS: [(&str, f64, &str); 2] = [
    ("max_kl", f64::INFINITY, "write a number of nats, such as 0.1"),
    ("min_top1", 1.0, "write a share from 0 to 1, such as 0.9 for 90%"),
];

/// What to measure a target on.
pub struct Request {
    pub text: Text,
    /// How many of the text's first tokens.
    pub tokens: usize,
}

impl Request {
    /// The `text` and number of `tokens` that are given, or else those of the target's `eval`.
    pub fn read(
        planner: &Planner,
        settings: &Settings,
        text: Option<Text>,
        tokens: Option<u64>,
    ) -> Result<Self> {
        let table = settings.table("eval");
        let text = match (text, &table) {
            (None, Some(table)) => Text::of(planner, table, "text")?,
            (given, _) => given,
        };
        let Some(text) = text else {
            let message = format_args!("there is no text to measure {} on", settings.name());
            bail!(settings.problem("eval", message).help(
                "write eval = { text = \"held_out.txt\" }, or pass --text FILE to `mlkiln eval`"
            ));
        };
        let tokens = tokens.or_else(|| table?.integer("tokens")).unwrap_or(DEFAULT_TOKENS);
        Ok(Self { text, tokens: tokens as usize })
    }
}

/// The limits in the target's `eval`.
pub fn limits(settings: &Settings) -> Result<Vec<Limit>> {
    let Some(table) = settings.table("eval") else { return Ok(Vec::new()) };
    let mut limits = Vec::new();
    for (key, highest, help) in LIMITS {
        let Some(bound) = table.float(key) else { continue };
        if !(0.0..=highest).contains(&bound) {
            bail!(table.problem(key, format_args!("`{key}` cannot be {bound}")).help(help));
        }
        limits.push(Limit { key, bound });
    }
    Ok(limits)
}

//! A table of keys, and the check of a model's settings against it.

use anyhow::{Result, bail};
use serde_json::{Map, Value};

/// What becomes of a key.
#[derive(Clone, Copy)]
pub enum Treatment {
    /// The code that reads the key carries it out, or refuses its value.
    CarriedOut,
    /// The key changes nothing that the bmodel computes.
    Harmless,
    /// The key is refused for this reason, unless it is false or empty.
    Refused(&'static str),
    /// The key is refused unless it has one of these values, in any letter case.
    Only(&'static [&'static str]),
}

/// The keys of one source of settings.
pub struct Table {
    /// Keys, separated by white space, and what becomes of them.
    pub rows: &'static [(Treatment, &'static str)],
    /// Whether a key in no row might change the arithmetic, and so is refused.
    pub is_unknown_refused: fn(&str) -> bool,
}

impl Table {
    /// Fails at the first of `settings` that would be passed over.
    pub fn check(&self, settings: &Map<String, Value>) -> Result<()> {
        for (key, value) in settings.iter().filter(|(_, value)| !value.is_null()) {
            let row = self.rows.iter().find(|row| row.1.split_whitespace().any(|name| name == key));
            match row.map(|row| row.0) {
                Some(Treatment::Refused(reason)) if !is_off(value) => {
                    bail!("`{key}` is not supported: {reason}")
                }
                Some(Treatment::Only(allowed)) => {
                    let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
                    if !allowed.iter().any(|one| one.eq_ignore_ascii_case(&text)) {
                        bail!(
                            "`{key}` is {text}, and only {} is supported; use a model without it",
                            allowed.join(" or ")
                        );
                    }
                }
                None if (self.is_unknown_refused)(key) => bail!(
                    "`{key}` is not known, and may change what the model computes; use a model \
                     without it"
                ),
                _ => {}
            }
        }
        Ok(())
    }
}

/// Whether a value is false or empty.
fn is_off(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(entries) => entries.is_empty(),
        other => *other == false,
    }
}

//! Typed reading of config.json, with errors that name the key.

use anyhow::{Result, anyhow};
use mlkiln_checkpoint::json::whole;
use serde_json::{Map, Number, Value};

/// An object of config.json. A key whose value is `null` counts as absent.
#[derive(Clone, Copy)]
pub struct Object<'a>(pub &'a Map<String, Value>);

impl<'a> Object<'a> {
    pub fn get(self, key: &str) -> Option<&'a Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    fn typed<T>(
        self,
        key: &str,
        kind: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let read =
            |value| read(value).ok_or_else(|| anyhow!("`{key}` must be {kind}, but is {value}"));
        self.get(key).map(read).transpose()
    }

    pub fn text(self, key: &str) -> Result<Option<&'a str>> {
        self.typed(key, "a string", Value::as_str)
    }

    pub fn flag(self, key: &str) -> Result<Option<bool>> {
        self.typed(key, "true or false", Value::as_bool)
    }

    pub fn integer(self, key: &str) -> Result<Option<i64>> {
        self.typed(key, "a whole number", whole)
    }

    /// A whole number from 1 to `limit`.
    pub fn count(self, key: &str, limit: u64) -> Result<Option<u64>> {
        let kind = format!("a whole number from 1 to {limit}");
        self.typed(key, &kind, |value| {
            u64::try_from(whole(value)?).ok().filter(|n| (1..=limit).contains(n))
        })
    }

    /// A number that is not negative.
    pub fn number(self, key: &str) -> Result<Option<&'a Number>> {
        self.typed(key, "a number, 0 or more", |value| {
            value.as_number().filter(|n| n.as_f64().is_some_and(|n| n >= 0.0))
        })
    }

    pub fn float(self, key: &str) -> Result<Option<f64>> {
        Ok(self.number(key)?.and_then(Number::as_f64))
    }

    pub fn floats(self, key: &str) -> Result<Option<Vec<f64>>> {
        self.typed(key, "a list of numbers", |value| {
            value.as_array()?.iter().map(Value::as_f64).collect()
        })
    }

    /// A list of whole numbers that are not negative, and fit 32 bits.
    pub fn indices(self, key: &str) -> Result<Option<Vec<u64>>> {
        let index = |item| u32::try_from(whole(item)?).ok().map(u64::from);
        self.typed(key, "a list of whole numbers", |value| {
            value.as_array()?.iter().map(index).collect()
        })
    }

    /// An object that is not empty.
    pub fn object(self, key: &str) -> Result<Option<Object<'a>>> {
        Ok(self
            .typed(key, "an object", Value::as_object)?
            .filter(|map| !map.is_empty())
            .map(Object))
    }

    /// What `read` finds at a key that must be there.
    pub fn need<T>(self, key: &str, read: impl Fn(Self, &str) -> Result<Option<T>>) -> Result<T> {
        read(self, key)?.ok_or_else(|| anyhow!("`{key}` is missing"))
    }
}

//! A model's JSON files: config.json, and the index of its shards.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

/// The file that describes a model's architecture.
pub const CONFIG: &str = "config.json";
/// Far above the index of the largest model.
pub(crate) const MAX_BYTES: u64 = 100 << 20;
/// How a file starts that Git LFS has not yet replaced with its content.
pub(crate) const LFS_POINTER: &[u8] = b"version https://git-lfs";
/// What Python writes for numbers that JSON does not have.
const NOT_FINITE: &[&str] = &["NaN", "Infinity", "-Infinity"];

/// Reads a file that holds one JSON object, with or without a byte order mark. Python's `NaN` and
/// `Infinity` become strings, so they are an error only where a number is needed.
pub fn parse(
    read: impl Fn(Range<u64>) -> Result<Vec<u8>>,
    file_size: u64,
) -> Result<Map<String, Value>> {
    ensure!(file_size <= MAX_BYTES, "it is larger than {} MB", MAX_BYTES >> 20);
    let bytes = read(0..file_size)?;
    ensure!(
        !bytes.starts_with(LFS_POINTER),
        "it is a Git LFS pointer; run `git lfs pull` in its folder"
    );
    serde_json::from_slice(&quote_not_finite(without_mark(&bytes)))
        .context("it is not a JSON object")
}

/// A file's bytes after its byte order mark, if it has one.
pub(crate) fn without_mark(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

/// A whole number, which may be written as `8192.0`.
pub fn whole(value: &Value) -> Option<i64> {
    let is_whole = |number: &f64| number.fract() == 0.0 && number.abs() < i64::MAX as f64;
    value.as_i64().or_else(|| Some(value.as_f64().filter(is_whole)? as i64))
}

/// Puts each word of [`NOT_FINITE`] that is outside a string into quotes.
fn quote_not_finite(mut text: &[u8]) -> Vec<u8> {
    let mut quoted = Vec::with_capacity(text.len());
    let mut in_string = false;
    while let Some(&byte) = text.first() {
        let is_next = |word: &&&str| !in_string && text.starts_with(word.as_bytes());
        if let Some(word) = NOT_FINITE.iter().find(is_next) {
            quoted.extend(format!("\"{word}\"").bytes());
            text = &text[word.len()..];
            continue;
        }
        in_string ^= byte == b'"';
        let (taken, rest) = text.split_at(if byte == b'\\' { text.len().min(2) } else { 1 });
        quoted.extend(taken);
        text = rest;
    }
    quoted
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_order_mark_is_skipped() {
        let text = "\u{feff}{\"a\": 1}";
        assert_eq!(parse(|_| Ok(text.into()), text.len() as u64).unwrap()["a"], 1);
    }

    #[test]
    fn numbers_are_read_as_python_writes_them() {
        let text = r#"{"a": [NaN, -Infinity], "b": "\" NaN \\", "c": Infinity, "d": 8192.0}"#;
        let read = parse(|_| Ok(text.into()), text.len() as u64).unwrap();
        assert_eq!(read["a"], serde_json::json!(["NaN", "-Infinity"]));
        assert_eq!(read["b"], "\" NaN \\");
        assert_eq!([&read["c"], &read["d"], &0.5.into()].map(whole), [None, Some(8192), None]);
    }

    #[test]
    fn a_huge_file_is_refused_unread() {
        let error = parse(|_| panic!("the file was read"), MAX_BYTES + 1).unwrap_err();
        assert!(error.to_string().contains("larger than 100 MB"));
    }
}

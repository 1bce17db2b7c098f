//! A model's JSON files: config.json, and the index of its shards.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

/// The file that describes a model's architecture.
pub const CONFIG: &str = "config.json";
/// Far above the index of the largest model.
const MAX_BYTES: u64 = 100 << 20;

/// Reads a file that holds one JSON object, with or without a byte order mark.
pub fn parse(
    read: impl Fn(Range<u64>) -> Result<Vec<u8>>,
    file_size: u64,
) -> Result<Map<String, Value>> {
    ensure!(file_size <= MAX_BYTES, "it is larger than {} MB", MAX_BYTES >> 20);
    let bytes = read(0..file_size)?;
    ensure!(
        !bytes.starts_with(b"version https://git-lfs"),
        "it is a Git LFS pointer; run `git lfs pull` in its folder"
    );
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    serde_json::from_slice(text).context("it is not a JSON object")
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
    fn a_huge_file_is_refused_unread() {
        let error = parse(|_| panic!("the file was read"), MAX_BYTES + 1).unwrap_err();
        assert!(error.to_string().contains("larger than 100 MB"));
    }
}

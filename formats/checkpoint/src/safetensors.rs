//! The header of a safetensors file.
//!
//! A header that is returned describes the whole file: every tensor lies inside it and has the size
//! that its shape and type need. The tensors' bytes are not read.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

/// The format's own limit on a header.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// The format's types that no front end can take.
const UNSUPPORTED: &[&str] = &["F4", "F6_E2M3", "F6_E3M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "C64"];

/// The type of a tensor's elements, named as in the format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Dtype {
    BF16,
    F16,
    F32,
    F64,
    #[serde(rename = "F8_E4M3")]
    F8E4M3,
    #[serde(rename = "F8_E5M2")]
    F8E5M2,
    #[serde(rename = "F8_E8M0")]
    F8E8M0,
    #[serde(rename = "BOOL")]
    Bool,
    I8,
    U8,
    I16,
    U16,
    I32,
    U32,
    I64,
    U64,
}

impl Dtype {
    /// The bytes of one element.
    pub fn width(self) -> u64 {
        match self {
            Self::F8E4M3 | Self::F8E5M2 | Self::F8E8M0 | Self::Bool | Self::I8 | Self::U8 => 1,
            Self::BF16 | Self::F16 | Self::I16 | Self::U16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F64 | Self::I64 | Self::U64 => 8,
        }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{self:?}")
    }
}

/// Where a tensor lies in its file.
#[derive(Debug)]
pub struct Entry {
    /// The name that the tensor is stored under.
    pub name: String,
    /// The type of the tensor's elements.
    pub dtype: Dtype,
    /// The tensor's dimensions.
    pub shape: Vec<u64>,
    /// Where the tensor's bytes start, from the start of the file.
    pub offset: u64,
    /// The length of the tensor's bytes.
    pub size: u64,
}

/// A tensor as the header's JSON describes it.
#[derive(Deserialize)]
struct Described {
    dtype: Dtype,
    shape: Vec<u64>,
    data_offsets: (u64, u64),
}

/// Lists the tensors of a file, in the order in which they lie. `read` gives a range of the file.
pub fn parse(read: impl Fn(Range<u64>) -> Result<Vec<u8>>, file_size: u64) -> Result<Vec<Entry>> {
    let cut_short = |needed: u64| {
        format!(
            "it is cut short: it has {file_size} bytes and needs {needed}; download or copy it again"
        )
    };
    ensure!(file_size >= 8, cut_short(8));
    let length: [u8; 8] = read(0..8)?.as_slice().try_into()?;
    ensure!(
        &length != b"version ",
        "it is a Git LFS pointer, not the weights; run `git lfs pull` in its folder"
    );
    let length = u64::from_le_bytes(length);
    ensure!(
        length <= MAX_HEADER_BYTES,
        "it is not a safetensors file: it starts with no header length"
    );
    let start = 8 + length;
    ensure!(start <= file_size, cut_short(start));
    let header: BTreeMap<String, serde_json::Value> = serde_json::from_slice(&read(8..start)?)
        .context("it is not a safetensors file: its header is damaged")?;

    let mut entries = Vec::with_capacity(header.len());
    for (name, described) in header.into_iter().filter(|(name, _)| name != "__metadata__") {
        if let Some(dtype) = UNSUPPORTED.iter().find(|dtype| described["dtype"] == **dtype) {
            bail!(
                "tensor {name} has the type {dtype}, which is not supported; use a checkpoint in \
                 16-bit floats, GPTQ or AWQ"
            );
        }
        let Described { dtype, shape, data_offsets: (from, to) } =
            serde_json::from_value(described)
                .with_context(|| format!("its header is damaged at tensor {name}"))?;
        let needed = shape.iter().try_fold(dtype.width(), |size, &n| size.checked_mul(n));
        match (to.checked_sub(from), start.checked_add(to)) {
            (Some(size), Some(_)) if Some(size) == needed => {
                entries.push(Entry { name, dtype, shape, offset: start + from, size });
            }
            _ => bail!(
                "its header is damaged: bytes {from} to {to} cannot hold tensor {name}, {dtype} {shape:?}"
            ),
        }
    }
    entries.sort_by_key(|entry| (entry.offset, entry.size));
    let mut end = start;
    for entry in &entries {
        ensure!(
            entry.offset >= end,
            "its header is damaged: tensor {} overlaps another",
            entry.name
        );
        end = entry.offset + entry.size;
    }
    ensure!(end <= file_size, cut_short(end));
    Ok(entries)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(header: &str, data: usize) -> Vec<u8> {
        [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![0; data]].concat()
    }

    fn entries(bytes: &[u8]) -> Result<Vec<Entry>> {
        parse(
            |range| Ok(bytes[range.start as usize..range.end as usize].to_vec()),
            bytes.len() as u64,
        )
    }

    fn error(bytes: &[u8]) -> String {
        format!("{:#}", entries(bytes).unwrap_err())
    }

    const GOOD: &str = r#"{"__metadata__":{"format":"pt"},
        "a":{"dtype":"F32","shape":[],"data_offsets":[12,16]},
        "b":{"dtype":"BF16","shape":[2,3],"data_offsets":[0,12]}}"#;

    #[test]
    fn tensors_come_in_file_order() {
        let bytes = file(GOOD, 16);
        let found = entries(&bytes).unwrap();
        let start = 8 + GOOD.len() as u64;
        let places: Vec<_> = found.iter().map(|e| (&*e.name, e.offset, e.size)).collect();
        assert_eq!(places, [("b", start, 12), ("a", start + 12, 4)]);
    }

    #[test]
    fn a_file_cut_anywhere_says_so() {
        let bytes = file(GOOD, 16);
        for length in 0..bytes.len() {
            assert!(error(&bytes[..length]).contains("cut short"), "at {length}");
        }
    }

    #[test]
    fn damaged_headers_are_refused() {
        for (from, to) in [
            ("[2,3]", "[2,4]"),
            ("[2,3]", "[4294967296,4294967296]"),
            ("[12,16]", "[16,12]"),
            ("[12,16]", "[10,14]"),
            ("[12,16]", "[18446744073709551611,18446744073709551615]"),
            ("BF16", "BF17"),
            ("}}", "}"),
        ] {
            assert!(error(&file(&GOOD.replace(from, to), 16)).contains("damaged"), "{to}");
        }
        assert!(error(&file(&GOOD.replace("BF16", "F4"), 16)).contains("type F4, which is not"));
        assert!(error(b"<!DOCTYPE html>").contains("not a safetensors file"));
    }

    #[test]
    fn whatever_is_accepted_of_a_mutated_file_lies_inside_it() {
        let (mut random, mut accepted) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..5000 {
            let mut bytes = file(GOOD, 16);
            for _ in 0..random.usize(1..4) {
                let (at, any) = (random.usize(..bytes.len()), random.u8(..));
                bytes[at] =
                    *random.choice(&[any, b'0', b'9', b'-', b' ', b',', b'[', b'"']).unwrap();
            }
            for entry in entries(&bytes).unwrap_or_default() {
                assert!(entry.offset + entry.size <= bytes.len() as u64);
                assert_eq!(entry.size, entry.shape.iter().product::<u64>() * entry.dtype.width());
                accepted += 1;
            }
        }
        assert!(accepted > 100, "{accepted}");
    }

    #[test]
    fn an_absurd_header_is_refused_unread() {
        let length = |range: Range<u64>| {
            assert_eq!(range, 0..8);
            Ok((MAX_HEADER_BYTES + 1).to_le_bytes().to_vec())
        };
        assert!(parse(length, u64::MAX).is_err());
        assert!(error(&file(&format!("{{\"a\":{}", "[".repeat(100_000)), 0)).contains("damaged"));
    }
}

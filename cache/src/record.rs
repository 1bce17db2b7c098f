//! The result of a node, and its one format for the store, remotes and bundles.
//!
//! A record is the line `mlkiln-result 1 CHECK` followed by JSON. `CHECK` covers the key and the
//! JSON, so a record that was cut, altered or filed under another key is a miss.

use std::fmt;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Blob, CacheKey, Digest, Tree, tree_digest};

const MAGIC: &[u8] = b"mlkiln-result 1 ";
const HEADER_LENGTH: usize = MAGIC.len() + 64 + 1;

/// What a node produced.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    /// The output files, by path.
    pub outputs: Tree,
    /// A small value that dependents can read without fetching a blob.
    #[serde(skip_serializing_if = "serde_json::Value::is_null")]
    pub facts: serde_json::Value,
    /// What the node's commands printed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub log: Option<Blob>,
    /// Whether a command ran where it could have read undeclared files.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub unconfined: bool,
    /// What the work told the user. It is shown again with each use of the result.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    /// The time and memory that the node took.
    pub cost: Cost,
}

/// What a run took.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cost {
    /// Wall time.
    pub seconds: f32,
    /// The time of the helper nodes that this run was the first to need, which a hit saves as well.
    pub helper_seconds: f32,
    /// The largest resident size of the run's processes, in bytes.
    pub peak_memory: u64,
}

/// Why the store has no record for a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Miss {
    /// There is no such entry.
    Absent,
    /// The entry exists, but fails its check.
    Damaged,
}

impl fmt::Display for Miss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Absent => "no such result",
            Self::Damaged => "the result is damaged, or names a path outside its folder",
        })
    }
}

impl std::error::Error for Miss {}

impl Record {
    /// The largest encoded record that is read: room for about a million files.
    pub const MAX_SIZE: u64 = 256 << 20;

    /// Identifies the outputs and facts, but not the log or the cost. Dependents are keyed on this.
    pub fn digest(&self) -> Digest {
        Digest::of_value("record", &(tree_digest(&self.outputs), self.facts.to_string()))
    }

    /// The facts, as the type that they were stored from.
    pub fn facts<T: DeserializeOwned>(&self) -> Result<T> {
        T::deserialize(&self.facts).context("a cached result holds facts of another form")
    }

    /// The sections of all outputs, with repeats.
    pub fn sections(&self) -> impl Iterator<Item = Blob> {
        self.outputs.values().flat_map(|content| content.sections.iter().copied())
    }

    /// Every blob that the record names: the sections, then the log.
    pub fn blobs(&self) -> impl Iterator<Item = Blob> {
        self.sections().chain(self.log)
    }

    /// The bytes to store under `key`.
    pub fn encode(&self, key: CacheKey) -> Vec<u8> {
        let body = serde_json::to_vec(self).expect("a record has only string keys");
        [MAGIC, check(key, &body).hex().as_bytes(), b"\n", &body].concat()
    }

    /// Reads what [`encode`](Self::encode) wrote for the same key.
    pub fn decode(key: CacheKey, bytes: &[u8]) -> Result<Self, Miss> {
        let (header, body) = bytes.split_at_checked(HEADER_LENGTH).ok_or(Miss::Damaged)?;
        let stated = header.strip_prefix(MAGIC).and_then(|rest| rest.strip_suffix(b"\n"));
        if bytes.len() as u64 > Self::MAX_SIZE || stated != Some(check(key, body).hex().as_bytes())
        {
            return Err(Miss::Damaged);
        }
        let record: Self = serde_json::from_slice(body).map_err(|_| Miss::Damaged)?;
        let mut folders = record.outputs.keys().flat_map(|path| path.folders());
        if folders.any(|folder| record.outputs.contains_key(folder)) {
            return Err(Miss::Damaged);
        }
        drop(folders);
        Ok(record)
    }
}

fn check(key: CacheKey, body: &[u8]) -> Digest {
    blake3::keyed_hash(key.0.as_bytes(), body).into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::TreePath;

    fn sample() -> (CacheKey, Record) {
        let outputs = Tree::from([(TreePath::new("a/b").unwrap(), Blob::of(b"x").into())]);
        (CacheKey::of("test", &1), Record { outputs, facts: 7.into(), ..Record::default() })
    }

    #[test]
    fn every_cut_and_every_altered_byte_is_a_miss() {
        let (key, record) = sample();
        let bytes = record.encode(key);
        assert_eq!(Record::decode(key, &bytes), Ok(record));
        for at in 0..bytes.len() {
            let mut altered = bytes.clone();
            altered[at] ^= 1;
            assert_eq!(Record::decode(key, &altered), Err(Miss::Damaged));
            assert_eq!(Record::decode(key, &bytes[..at]), Err(Miss::Damaged));
        }
    }

    #[test]
    fn a_record_under_another_key_is_a_miss() {
        let (key, record) = sample();
        assert_eq!(
            Record::decode(CacheKey::of("test", &2), &record.encode(key)),
            Err(Miss::Damaged)
        );
    }

    #[test]
    fn a_well_signed_record_cannot_name_a_path_outside_its_folder() {
        let (key, _) = sample();
        let body = br#"{"outputs":{"../x":{"sections":[]}}}"#;
        let bytes = [MAGIC, check(key, body).hex().as_bytes(), b"\n", body].concat();
        assert_eq!(Record::decode(key, &bytes), Err(Miss::Damaged));
    }

    #[test]
    fn a_file_cannot_also_be_a_folder() {
        let (key, mut record) = sample();
        record.outputs.insert(TreePath::new("a").unwrap(), Blob::of(b"y").into());
        assert_eq!(Record::decode(key, &record.encode(key)), Err(Miss::Damaged));
    }
}

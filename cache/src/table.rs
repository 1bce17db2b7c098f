//! Indexes: binary files that only save time, and may be deleted or damaged at any moment.

use std::path::Path;

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::write_atomically;

/// Reads an index. One that is missing, damaged or of another `format` is `None`.
pub fn load_table<T: DeserializeOwned>(path: &Path, format: &str) -> Option<T> {
    let bytes = std::fs::read(path).ok()?;
    let (stated, body) = bytes.split_first_chunk::<32>()?;
    (check(format, body) == *stated).then(|| postcard::from_bytes(body).ok()).flatten()
}

/// Replaces an index. `format` names the type of `table`, with a version.
pub fn save_table(path: &Path, format: &str, table: &impl Serialize) -> Result<()> {
    write_atomically(path, &encode_table(format, table)?)
}

/// The bytes of an index.
pub(crate) fn encode_table(format: &str, table: &impl Serialize) -> Result<Vec<u8>> {
    let mut bytes = postcard::to_extend(table, vec![0; 32])?;
    let check = check(format, &bytes[32..]);
    bytes[..32].copy_from_slice(&check);
    Ok(bytes)
}

fn check(format: &str, body: &[u8]) -> [u8; 32] {
    blake3::keyed_hash(blake3::hash(format.as_bytes()).as_bytes(), body).into()
}

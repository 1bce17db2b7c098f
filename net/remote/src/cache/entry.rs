//! A record as an `ActionResult`, the one form in which every back end holds it.
//!
//! The record is the action's standard output. Each chunk of each blob is an output file named
//! `BLAKE3.INDEX`. That translates between the two hashes, and shows a server that evicts which
//! chunks a result needs.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use mlkiln_cache::{Blob, CacheKey, Record};
use prost::Message;

use crate::proto::api::{Action, Command, OutputFile};
use crate::proto::{ActionResult, Digest};

/// Blobs travel in chunks of this size. A chunk is held in memory, tried again as a whole, and well
/// below any server's limit.
pub const CHUNK: u64 = 8 << 20;

/// A larger record is stored beside its result, not in it. That costs a request to read, and keeps
/// the result small that a build with nothing to do asks for.
pub const MAX_INLINE: usize = 32 << 10;

/// The SHA-256 digests of a blob's chunks.
pub type Chunks = Arc<[Digest]>;

/// The encoded action that stands for `key`, and its command. Nobody runs it.
pub fn action(key: CacheKey) -> [Vec<u8>; 2] {
    let command = Command { arguments: vec!["mlkiln-result-1".to_owned()], ..Command::default() };
    let command = command.encode_to_vec();
    let action = Action {
        command_digest: Some(Digest::of(&command).to_api()),
        input_root_digest: Some(Digest::of(b"").to_api()),
        salt: key.0.as_bytes().to_vec(),
        ..Action::default()
    };
    [action.encode_to_vec(), command]
}

/// The output files for these blobs.
pub fn files(blobs: &BTreeMap<Blob, Chunks>) -> Vec<OutputFile> {
    let file = |blob, index, chunk: &Digest| OutputFile {
        path: name(blob, index),
        digest: Some(chunk.to_api()),
        ..OutputFile::default()
    };
    let of_blob = |(&blob, chunks): (&Blob, &Chunks)| -> Vec<_> {
        chunks.iter().enumerate().map(|(index, chunk)| file(blob, index, chunk)).collect()
    };
    blobs.iter().flat_map(of_blob).collect()
}

/// The chunks of each blob of `record`, or `None` if `result` does not list them properly.
pub fn chunks(result: &ActionResult, record: &Record) -> Option<BTreeMap<Blob, Chunks>> {
    let listed: HashMap<_, _> =
        result.output_files.iter().map(|file| (&file.path, &file.digest)).collect();
    let of_blob = |blob: Blob| {
        let chunk = |index: u64| {
            let chunk = Digest::from_field(listed.get(&name(blob, index as usize))?)?;
            (chunk.size == CHUNK.min(blob.size - index * CHUNK)).then_some(chunk)
        };
        Some((blob, (0..blob.size.div_ceil(CHUNK)).map(chunk).collect::<Option<_>>()?))
    };
    record.blobs().map(of_blob).collect()
}

/// The first chunk of `blob`, if `result` lists it.
pub fn first_chunk(result: &ActionResult, blob: Blob) -> Option<Digest> {
    let path = name(blob, 0);
    Digest::from_field(&result.output_files.iter().find(|file| file.path == path)?.digest)
}

fn name(blob: Blob, index: usize) -> String {
    format!("{}.{index:06}", blob.digest)
}

//! Shrinking a shared cache that is a folder. Servers evict by themselves.
//!
//! Results go first and chunks after them, so a reader meets at worst a lost blob, and makes it.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail, ensure};
use mlkiln_cache::{CacheKey, Collected, Limits, Usage};
use mlkiln_plan::Problem;
use prost::Message;

use super::entry;
use crate::address::{Address, Scheme};
use crate::proto::{ActionResult, Digest};

/// An upload writes its chunks before its result. So long, a chunk that no result names is spared.
const UPLOAD_TIME: Duration = Duration::from_secs(6 * 3600);

/// A result or a chunk.
struct Stored {
    hash: String,
    path: PathBuf,
    size: u64,
    written: SystemTime,
}

/// A shared cache that can be cleaned up from here.
pub struct SharedFolder(PathBuf);

impl SharedFolder {
    /// The folder of a `file://` URL. Any other is refused.
    pub fn at(url: &str) -> Result<Self> {
        let address = Address::parse(url).map_err(|error| {
            Problem::new(format_args!("the URL of the remote cache cannot be used: {error}"))
        })?;
        if address.scheme != Scheme::File {
            let problem =
                Problem::new(format_args!("cannot clean up {address}, which is no folder"));
            bail!(problem.help(
                "use the server's own eviction, such as a bucket's lifecycle rule; or leave out \
                 --remote-cache to clean up this machine's cache"
            ));
        }
        let folder = std::path::absolute(&address.path)?;
        ensure!(folder.is_dir(), "the shared cache {} does not exist", folder.display());
        Ok(Self(folder))
    }

    /// Keeps the most recently uploaded results within `limits`, and the chunks that they name.
    pub fn collect(&self, limits: Limits<'_>, dry_run: bool) -> Result<Collected> {
        let hash_of = |key: &CacheKey| Digest::of(&entry::action(*key)[0]).hash;
        let only: Option<HashSet<_>> = limits.only.map(|keys| keys.iter().map(hash_of).collect());
        let is_older = |file: &Stored, age| file.written.elapsed().is_ok_and(|found| found > age);
        let mut results = list(&self.0.join("ac"));
        results.sort_by_key(|result| std::cmp::Reverse(result.written));
        let chunks = list(&self.0.join("cas"));
        let sizes: HashMap<_, _> = chunks.iter().map(|chunk| (&chunk.hash, chunk.size)).collect();

        let mut collected = Collected::default();
        let mut settle = |file: &Stored, keep: bool, count: fn(&mut Usage) -> &mut u64| {
            if !keep && !dry_run {
                match fs_err::remove_file(&file.path) {
                    Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
                        return Err(error);
                    }
                    _ => {}
                }
            }
            let usage = if keep { &mut collected.kept } else { &mut collected.removed };
            *count(usage) += 1;
            usage.bytes += file.size;
            Ok(())
        };
        let mut named = HashSet::new();
        let mut released = HashSet::new();
        let mut room = limits.size;
        for result in &results {
            let own = chunks_of(&fs_err::read(&result.path)?);
            let new = own.iter().flatten().filter(|chunk| !named.contains(*chunk));
            let size = result.size + new.filter_map(|chunk| sizes.get(chunk)).sum::<u64>();
            let keep = own.is_some()
                && size <= room
                && !limits.age.is_some_and(|age| is_older(result, age))
                && only.as_ref().is_none_or(|only| only.contains(&result.hash));
            settle(result, keep, |usage| &mut usage.results)?;
            room -= if keep { size } else { 0 };
            if keep { &mut named } else { &mut released }.extend(own.into_iter().flatten());
        }
        for chunk in &chunks {
            let may_be_arriving = !released.contains(&chunk.hash) && !is_older(chunk, UPLOAD_TIME);
            settle(chunk, named.contains(&chunk.hash) || may_be_arriving, |it| &mut it.blobs)?;
        }
        Ok(collected)
    }
}

/// The hashes of the chunks that an encoded result names, unless it is damaged.
fn chunks_of(bytes: &[u8]) -> Option<HashSet<String>> {
    let result = ActionResult::decode(bytes).ok()?;
    let digests =
        result.output_files.iter().map(|file| &file.digest).chain([&result.stdout_digest]);
    Some(digests.filter_map(Digest::from_field).map(|digest| digest.hash).collect())
}

/// The files `ab/HASH` of an area. Whatever else lies there is not the cache's.
fn list(area: &Path) -> Vec<Stored> {
    let entries = |folder: &Path| folder.read_dir().into_iter().flatten().flatten();
    let stored =
        |entry: std::fs::DirEntry| {
            let hash = entry.file_name().into_string().ok()?;
            let found = entry.metadata().ok().filter(|found| found.is_file())?;
            let written = found.modified().ok()?;
            (hash.len() == 64 && hash.bytes().all(|byte| byte.is_ascii_hexdigit()))
                .then(|| Stored { hash, path: entry.path(), size: found.len(), written })
        };
    entries(area).flat_map(|folder| entries(&folder.path())).filter_map(stored).collect()
}

//! Part of a cache as one file, for CI systems that keep files between runs but offer no server.
//!
//! A bundle is a tar archive: an empty `mlkiln-bundle-1`, then `blobs/DIGEST`, then `results/KEY`.
//! It is trusted no more than a server: every entry is checked, and none is ever used as a path.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use mlkiln_cache::{Blob, CacheKey, Lost, Record, Size, Store};

const MARK: &str = "mlkiln-bundle-1";
const BLOCK: u64 = 512;

/// What was written or read.
#[derive(Debug, Default)]
pub struct Moved {
    /// How many results.
    pub results: usize,
    /// The bundle's size.
    pub bytes: u64,
    /// The bytes of the blobs that did not fit.
    pub left_out: u64,
}

/// Writes the local results under `keys` to `path`, in at most `limit` bytes.
///
/// Every record goes in, since one key leads to the next through them. Then come the blobs of each
/// of `outputs` that fits whole, and then the other results', those that save most time a byte first.
pub fn export(
    store: &Store,
    keys: &[CacheKey],
    outputs: &[Vec<Blob>],
    limit: u64,
    path: &Path,
) -> Result<Moved> {
    let records: BTreeMap<_, _> =
        keys.iter().filter_map(|&key| Some((key, store.local_record(key).ok()?))).collect();
    let encoded: Vec<_> = records.iter().map(|(&key, record)| (key, record.encode(key))).collect();
    let mut bytes =
        3 * BLOCK + encoded.iter().map(|(_, bytes)| footprint(bytes.len() as u64)).sum::<u64>();
    ensure!(
        bytes <= limit,
        "the results alone, without any file, take {}; raise --max-size",
        Size(bytes)
    );

    let worth = |record: &Record| {
        f64::from(record.cost.seconds)
            / (record.blobs().map(|blob| blob.size as f64).sum::<f64>() + 1.0)
    };
    let mut others: Vec<_> = records.values().collect();
    others.sort_by(|a, b| worth(b).total_cmp(&worth(a)));
    let groups =
        outputs.iter().cloned().chain(others.iter().map(|record| record.blobs().collect()));
    let (mut chosen, mut refused) = (BTreeSet::new(), BTreeSet::new());
    for group in groups {
        let new: BTreeSet<_> =
            group.into_iter().filter(|&blob| !chosen.contains(&blob) && store.has(blob)).collect();
        let more = new.iter().map(|blob| footprint(blob.size)).sum::<u64>();
        if bytes + more <= limit {
            bytes += more;
            chosen.extend(new);
        } else {
            refused.extend(new);
        }
    }

    let partial = path.with_added_extension(format!("{}.partial", std::process::id()));
    let written = loop {
        match write(store, &chosen, &encoded, &partial) {
            // A damaged blob shows only at its end, and the archive has no way to take it back.
            Err(error) if Lost::behind(&error).is_some_and(|Lost(blob)| chosen.remove(&blob)) => {}
            other => break other.and_then(|()| Ok(fs_err::rename(&partial, path)?)),
        }
    };
    written.inspect_err(|_| drop(fs_err::remove_file(&partial)))?;
    let left_out = refused.difference(&chosen).map(|blob| blob.size).sum();
    Ok(Moved { results: records.len(), bytes: fs_err::metadata(path)?.len(), left_out })
}

fn write(
    store: &Store,
    blobs: &BTreeSet<Blob>,
    records: &[(CacheKey, Vec<u8>)],
    path: &Path,
) -> Result<()> {
    fs_err::create_dir_all(path.parent().unwrap_or(path))?;
    let mut archive =
        tar::Builder::new(BufWriter::with_capacity(1 << 18, fs_err::File::create(path)?));
    let mut append = |name: &str, size: u64, reader: &mut dyn Read| {
        mlkiln_exec::check_interrupt()?;
        let mut header = tar::Header::new_gnu();
        header.set_size(size);
        header.set_mode(0o644);
        anyhow::Ok(archive.append_data(&mut header, name, reader)?)
    };
    append(MARK, 0, &mut io::empty())?;
    for &blob in blobs {
        let mut reader = BufReader::with_capacity(1 << 18, store.reader(blob)?);
        append(&format!("blobs/{}", blob.digest), blob.size, &mut reader)?;
    }
    for (key, bytes) in records {
        append(&format!("results/{key}"), bytes.len() as u64, &mut &bytes[..])?;
    }
    Ok(archive.into_inner()?.flush()?)
}

/// Adds what the bundle at `path` holds to `store`. What precedes any damage is kept.
pub fn import(store: &Store, path: &Path) -> Result<Moved> {
    let file = fs_err::File::open(path)?;
    let mut moved = Moved { bytes: file.metadata()?.len(), ..Moved::default() };
    let mut archive = tar::Archive::new(BufReader::with_capacity(1 << 18, file));
    let mut entries = archive.entries()?.raw(true);
    let is_bundle = entries
        .next()
        .is_some_and(|first| first.is_ok_and(|first| *first.path_bytes() == *MARK.as_bytes()));
    ensure!(
        is_bundle,
        "{} was not written by `mlkiln cache export`, or by a newer one",
        path.display()
    );
    for entry in entries {
        mlkiln_exec::check_interrupt()?;
        let read = entry.map_err(anyhow::Error::from).and_then(|entry| read(store, entry));
        moved.results +=
            read.with_context(|| format!("cannot import all of {}", path.display()))?;
    }
    Ok(moved)
}

/// Stores one entry, and gives how many results that was.
fn read(store: &Store, mut entry: tar::Entry<'_, impl Read>) -> Result<usize> {
    let (name, size) = (String::from_utf8_lossy(&entry.path_bytes()).into_owned(), entry.size());
    match name.split_once('/').and_then(|(area, hex)| Some((area, hex.parse().ok()?))) {
        Some(("blobs", digest)) => {
            let mut writer = store.writer()?;
            io::copy(&mut BufReader::with_capacity(1 << 18, entry), &mut writer)?;
            writer.finish_as(Blob { digest, size }).context("it is damaged or cut short")?;
            Ok(0)
        }
        Some(("results", digest)) if size <= Record::MAX_SIZE => {
            let (key, mut bytes) = (CacheKey(digest), Vec::new());
            entry.read_to_end(&mut bytes)?;
            let record = Record::decode(key, &bytes)?;
            // A result of this machine's may have other bytes, on which its dependents are keyed.
            if !store.local_record(key).is_ok_and(|own| own.sections().all(|blob| store.has(blob)))
            {
                store.put_local_record(key, &record)?;
            }
            Ok(1)
        }
        _ => bail!("it holds {name:?}, which is neither a blob nor a result"),
    }
}

/// The bytes that an entry takes in the archive.
fn footprint(size: u64) -> u64 {
    BLOCK + size.next_multiple_of(BLOCK)
}

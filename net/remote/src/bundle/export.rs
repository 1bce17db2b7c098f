//! Choosing what goes into a bundle, and writing it so that a failure leaves the old one.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use fs_err::os::unix::fs::OpenOptionsExt;
use mlkiln_cache::{Blob, CacheKey, Lost, Record, Size, Store, replace_file};

use super::format::{EMPTY_SIZE, MARK, Moved, footprint};

/// As many links in a row as Linux follows.
const MAX_LINKS: usize = 40;

/// Writes the local results under `keys` to `path`, in at most `limit` bytes. A link is
/// followed, a pipe or device is written to, and a file is replaced only by a whole bundle.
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
    let record_bytes =
        EMPTY_SIZE + encoded.iter().map(|(_, bytes)| footprint(bytes.len() as u64)).sum::<u64>();
    ensure!(
        record_bytes <= limit,
        "the results alone, without any file, take {}; raise --max-size",
        Size(record_bytes)
    );

    let worth = |record: &Record| {
        f64::from(record.cost.seconds)
            / (record.blobs().map(|blob| blob.size as f64).sum::<f64>() + 1.0)
    };
    let mut others: Vec<_> = records.values().collect();
    others.sort_by(|a, b| worth(b).total_cmp(&worth(a)));
    let groups =
        outputs.iter().cloned().chain(others.iter().map(|record| record.blobs().collect()));
    let mut bytes = record_bytes;
    let mut chosen = BTreeSet::new();
    let mut refused = BTreeSet::new();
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

    if path.metadata().is_ok_and(|found| !found.is_file()) {
        // What went into a pipe cannot be taken back, so damaged blobs must be found first.
        chosen.retain(|&blob| store.check(blob).is_ok());
        write(store, &chosen, &encoded, path)?;
    } else {
        ensure_replaceable(path)?;
        replace(store, &mut chosen, &encoded, &follow_links(path)?)?;
    }
    let left_out = refused.difference(&chosen).map(|blob| blob.size).sum();
    let bytes = record_bytes + chosen.iter().map(|blob| footprint(blob.size)).sum::<u64>();
    Ok(Moved { results: records.len(), bytes, left_out })
}

/// Refuses to replace a file that does not start as a bundle does.
fn ensure_replaceable(path: &Path) -> Result<()> {
    let mut start = Vec::new();
    if path.exists() {
        fs_err::File::open(path)?.take(MARK.len() as u64).read_to_end(&mut start)?;
    }
    ensure!(
        MARK.as_bytes().starts_with(&start),
        "{} is not a bundle, and is left as it was; name another file",
        path.display()
    );
    Ok(())
}

/// Where `path` leads, even if no file is there yet.
fn follow_links(path: &Path) -> Result<PathBuf> {
    let mut end = path.to_owned();
    for _ in 0..=MAX_LINKS {
        let Ok(target) = std::fs::read_link(&end) else { return Ok(end) };
        end.pop();
        end.push(target);
    }
    bail!("{} is a link that leads in a circle; remove it", path.display())
}

/// Writes the bundle beside `path`, and moves it there. Damaged blobs are taken out of `blobs`.
fn replace(
    store: &Store,
    blobs: &mut BTreeSet<Blob>,
    records: &[(CacheKey, Vec<u8>)],
    path: &Path,
) -> Result<()> {
    loop {
        match replace_file(path, |aside| write(store, blobs, records, aside)) {
            // A damaged blob shows only at its end, and the archive has no way to take it back.
            Err(error) if Lost::behind(&error).is_some_and(|Lost(blob)| blobs.remove(&blob)) => {}
            written => return written,
        }
    }
}

fn write(
    store: &Store,
    blobs: &BTreeSet<Blob>,
    records: &[(CacheKey, Vec<u8>)],
    path: &Path,
) -> Result<()> {
    // A bundle holds weights, so a new one is as private as the cache.
    let file =
        fs_err::File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?;
    let mut sink = BufWriter::with_capacity(1 << 18, file);
    // A dropped builder writes the end mark, which would pass an interrupted bundle off as whole.
    let mut archive = std::mem::ManuallyDrop::new(tar::Builder::new(&mut sink));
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
    archive.finish()?;
    Ok(sink.flush()?)
}

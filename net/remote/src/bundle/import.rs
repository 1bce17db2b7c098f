//! Reading a bundle into the store, checking every entry and that the end is there.

use std::io::{self, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use mlkiln_cache::{Blob, CacheKey, Record, Store};

use super::format::{BLOCK, EMPTY_SIZE, MARK, Moved, footprint};

/// Adds what the bundle at `path` holds to `store`. What precedes any damage is kept.
/// Results that were evicted here are left out.
pub fn import(store: &Store, path: &Path) -> Result<Moved> {
    let file = fs_err::File::open(path)?;
    let mut moved = Moved { bytes: EMPTY_SIZE, ..Moved::default() };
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
    let incomplete = || format!("cannot import all of {}", path.display());
    for entry in entries {
        mlkiln_exec::check_interrupt()?;
        let entry = entry.with_context(incomplete)?;
        let size = entry.size();
        moved.results += read(store, entry).with_context(incomplete)?;
        moved.bytes += footprint(size);
    }
    check_end(archive.into_inner()).with_context(incomplete)?;
    Ok(moved)
}

/// Checks what follows the last entry. `tar` stops at the end of the file just as it does after
/// the first block of zeros, so only the second block shows that nothing was cut off.
fn check_end(rest: BufReader<impl Read>) -> Result<()> {
    let mut zeros = 0;
    for byte in rest.bytes() {
        ensure!(byte? == 0, "it is damaged: data follows its end mark");
        zeros += 1;
    }
    ensure!(zeros >= BLOCK, "it is cut short; copy or export it again");
    Ok(())
}

/// Stores one entry, and gives how many results that was.
fn read(store: &Store, mut entry: tar::Entry<'_, impl Read>) -> Result<usize> {
    let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
    let size = entry.size();
    match name.split_once('/').and_then(|(area, hex)| Some((area, hex.parse().ok()?))) {
        Some(("blobs", digest)) => {
            let mut writer = store.writer()?;
            io::copy(&mut BufReader::with_capacity(1 << 18, entry), &mut writer)?;
            writer.finish_as(Blob { digest, size }).context("it is damaged or cut short")?;
            Ok(0)
        }
        Some(("results", digest)) if size <= Record::MAX_SIZE => {
            let key = CacheKey(digest);
            let mut bytes = Vec::new();
            entry.read_to_end(&mut bytes)?;
            let record = Record::decode(key, &bytes)?;
            if store.is_evicted(key) {
                return Ok(0);
            }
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bundle::export;

    #[test]
    fn a_bundle_that_is_cut_anywhere_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(&folder.path().join("cache")).unwrap();
        let key = CacheKey::of("test", &());
        let record = Record { log: Some(store.put(b"log").unwrap()), ..Record::default() };
        store.put_record(key, &record).unwrap();
        let path = folder.path().join("bundle");
        let written = export(&store, &[key], &[], u64::MAX, &path).unwrap();
        let whole = std::fs::read(&path).unwrap();
        let read = import(&store, &path).unwrap();
        assert_eq!((read.results, read.bytes, written.bytes), (1, whole.len() as u64, read.bytes));
        let file = std::fs::File::options().write(true).open(&path).unwrap();
        for length in (0..read.bytes).rev() {
            file.set_len(length).unwrap();
            assert!(import(&store, &path).is_err(), "cut at {length}");
        }
    }
}

//! Unpacks part of a wheel on all cores.
//!
//! Only regular files are made, and only below the destination: a wheel holds no links, and a name
//! that climbs out is refused before anything is written.

use std::collections::BTreeMap;
use std::io::{BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, anyhow, ensure};
use fs_err as fs;
use fs_err::os::unix::fs::OpenOptionsExt;
use zip::ZipArchive;

use crate::patch::{Patch, copy_patched};

/// The most that a wheel may unpack to. The largest in use, tpu_mlir, takes 1 GB.
const MAX_BYTES: u64 = 64 << 30;

/// Every file gets this modification time, so that a write shows in its stamp however soon it comes.
const MODIFIED: Duration = Duration::from_secs(1_000_000_000);

type Archive = ZipArchive<BufReader<fs::File>>;

struct WheelFile {
    index: usize,
    path: PathBuf,
    size: u64,
    executable: bool,
}

/// The files of a wheel that are to be installed.
pub(crate) struct Selection<'a> {
    wheel: &'a Path,
    entries: Vec<WheelFile>,
}

impl<'a> Selection<'a> {
    /// Picks the files below `root`, but for those in `omit`, which is relative to `root`.
    pub fn new(wheel: &'a Path, root: &str, omit: &[&str]) -> Result<Selection<'a>> {
        let mut archive = open(wheel)?;
        let mut entries = Vec::new();
        for index in 0..archive.len() {
            let file = archive.by_index_raw(index)?;
            let name = file.name()?;
            ensure!(
                !name.starts_with('/') && !name.split('/').any(|part| part == ".."),
                "{} holds a file outside its own folder, `{name}`",
                wheel.display()
            );
            ensure!(!file.is_symlink(), "{} holds a link, `{name}`", wheel.display());
            if let Ok(path) = Path::new(&*name).strip_prefix(root)
                && !file.is_dir()
                && !omit.iter().any(|omitted| path == Path::new(omitted))
            {
                let executable = file.unix_mode().is_some_and(|mode| mode & 0o111 != 0);
                entries.push(WheelFile {
                    index,
                    path: path.to_owned(),
                    size: file.size(),
                    executable,
                });
            }
        }
        // Largest first, so that no thread is left alone with a large file at the end.
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.size));
        let selection = Selection { wheel, entries };
        ensure!(selection.size() <= MAX_BYTES, "{} unpacks to over 64 GiB", wheel.display());
        Ok(selection)
    }

    pub fn size(&self) -> u64 {
        self.entries.iter().fold(0, |sum, entry| sum.saturating_add(entry.size))
    }

    pub fn contains(&self, path: &str) -> bool {
        self.entries.iter().any(|entry| entry.path == Path::new(path))
    }

    /// Writes the files below `dir`, with `patch` applied, and returns the BLAKE3 hash of each.
    /// `progress` is told of every run of bytes, and can stop the work with an error.
    pub fn unpack(
        &self,
        dir: &Path,
        patch: Option<Patch>,
        progress: &(dyn Fn(u64) -> Result<()> + Sync),
    ) -> Result<BTreeMap<PathBuf, [u8; 32]>> {
        let next = AtomicUsize::new(0);
        let work = || {
            let mut archive = open(self.wheel)?;
            let mut hashes = Vec::new();
            while let Some(entry) = self.entries.get(next.fetch_add(1, Ordering::Relaxed)) {
                let hash = extract(&mut archive, entry, dir, patch, progress)
                    .inspect_err(|_| next.store(self.entries.len(), Ordering::Relaxed))
                    .with_context(|| format!("cannot unpack {}", self.wheel.display()))?;
                hashes.push((entry.path.clone(), hash));
            }
            anyhow::Ok(hashes)
        };
        let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get().min(16));
        std::thread::scope(|scope| {
            let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
            let mut hashes = BTreeMap::new();
            for worker in workers {
                hashes.extend(worker.join().map_err(|_| anyhow!("unpacking panicked"))??);
            }
            Ok(hashes)
        })
    }
}

fn open(wheel: &Path) -> Result<Archive> {
    ZipArchive::new(BufReader::with_capacity(1 << 15, fs::File::open(wheel)?))
        .with_context(|| format!("{} is not a whole wheel", wheel.display()))
}

fn extract(
    archive: &mut Archive,
    entry: &WheelFile,
    dir: &Path,
    patch: Option<Patch>,
    progress: &dyn Fn(u64) -> Result<()>,
) -> Result<[u8; 32]> {
    let WheelFile { index, path, size, executable } = entry;
    write_file(archive.by_index(*index)?, *size, &dir.join(path), *executable, patch, progress)
}

/// Makes one file of an install from the `size` bytes of `reader`, and returns its BLAKE3 hash.
pub(crate) fn write_file(
    reader: impl Read,
    size: u64,
    path: &Path,
    executable: bool,
    patch: Option<Patch>,
    progress: &dyn Fn(u64) -> Result<()>,
) -> Result<[u8; 32]> {
    fs::create_dir_all(path.parent().context("an installed file has no folder")?)?;
    let mode = if executable { 0o755 } else { 0o644 };
    let mut file = fs::OpenOptions::new().write(true).create_new(true).mode(mode).open(path)?;
    let mut hasher = blake3::Hasher::new();
    copy_patched(reader, patch, |bytes| {
        hasher.update(bytes);
        ensure!(hasher.count() <= size, "{} is longer than declared", path.display());
        file.write_all(bytes)?;
        progress(bytes.len() as u64)
    })?;
    file.file().set_modified(UNIX_EPOCH + MODIFIED)?;
    Ok(hasher.finalize().into())
}

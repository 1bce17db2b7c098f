//! Digests of the user's files, remembered so that an unchanged file is not read again.
//!
//! A digest is remembered under the file's [`Stamp`], and only if every later change must show in
//! that stamp: the file has settled, and its mapped pages have been flushed before it was hashed.
//! A large file has an index of its own, which all projects share and which is written at once.
//! Small files share one table per project, because opening an index would cost as much as
//! hashing them.

use std::collections::{BTreeMap, HashMap};
use std::fs::{File, Metadata};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use rayon::prelude::*;

use crate::source::Observation;
use crate::stamp::FileId;
use crate::verified::copy_range;
use crate::writeback::flush_mapped_writes;
use crate::{Changed, Digest, Source, Stamp, TreePath, load_table, save_table};

const LARGE: u64 = 1 << 20;
const SMALL_FORMAT: &str = "small file digests 2";
const LARGE_FORMAT: &str = "large file digests 2";

/// The table of small files drops unused rows when it holds this many more than twice the used.
const SPARE_ROWS: usize = 200_000;

type Slices = HashMap<Range<u64>, Digest>;

/// What this process has learnt.
#[derive(Default)]
struct State {
    /// Small files that were hashed.
    small: HashMap<FileId, (Stamp, Digest)>,
    /// Whether the table on disk lacks some of `small`.
    dirty: bool,
    /// Large files that were too fresh to remember.
    fresh: Vec<(PathBuf, Stamp, Vec<Range<u64>>)>,
}

struct Row {
    stamp: Stamp,
    digest: Digest,
    used: AtomicBool,
    disproved: AtomicBool,
}

/// Turns files into [`Source`]s.
pub struct Files {
    large_folder: PathBuf,
    small_path: PathBuf,
    /// The table as earlier builds left it. Threads read it without a lock.
    loaded: HashMap<FileId, Row>,
    state: Mutex<State>,
    /// Files whose bytes turned out not to match their digest.
    disproved: Arc<Mutex<Vec<FileId>>>,
}

impl Files {
    pub(crate) fn load(large_folder: PathBuf, small_path: PathBuf) -> Self {
        let rows: Vec<(Stamp, Digest)> = load_table(&small_path, SMALL_FORMAT).unwrap_or_default();
        let row = |(stamp, digest): (Stamp, _)| {
            (stamp.id, Row { stamp, digest, used: false.into(), disproved: false.into() })
        };
        let loaded = rows.into_iter().map(row).collect();
        Self {
            large_folder,
            small_path,
            loaded,
            state: Mutex::default(),
            disproved: Arc::default(),
        }
    }

    /// The whole file at `path`, as a source. Links are followed.
    pub fn file(&self, path: &Path) -> Result<Source> {
        self.file_with(path.to_owned(), &fs_err::metadata(path)?)
    }

    /// Like [`file`](Self::file), for a caller that has just read the metadata.
    pub fn file_with(&self, path: PathBuf, metadata: &Metadata) -> Result<Source> {
        ensure_regular(&path, metadata)?;
        let stamp = Stamp::of(metadata);
        if let Some(digest) = self.recall_small(stamp) {
            return Ok(Source::local(self.observe(path, stamp, true), 0..stamp.size, digest));
        }
        let file = self.open(&path)?;
        let whole = 0..file.size();
        if file.size() >= LARGE {
            return Ok(file.slices(&[whole])?.remove(0));
        }
        let digest = file.hash(whole.clone())?;
        file.check_unchanged()?;
        if file.observed.stamp_is_reliable {
            let mut state = self.state.lock();
            state.small.insert(file.observed.stamp.id, (file.observed.stamp, digest));
            state.dirty = true;
        }
        Ok(Source::local(file.observed, whole, digest))
    }

    /// Opens a file, to read its header and take slices of the same version of it.
    pub fn open(&self, path: &Path) -> Result<OpenFile<'_>> {
        // Opening a pipe would block.
        ensure_regular(path, &fs_err::metadata(path)?)?;
        let now = SystemTime::now();
        let file = fs_err::File::open(path)?.into_file();
        let stamp = Stamp::of(&file.metadata()?);
        let reliable = stamp.is_settled(now) && flush_mapped_writes(&file);
        let observed = self.observe(path.to_owned(), stamp, reliable);
        Ok(OpenFile { files: self, file, observed })
    }

    /// Every file below `folder` that `keep` accepts, with links followed. `keep` sees folders too.
    pub fn tree(
        &self,
        folder: &Path,
        keep: impl Fn(&Path) -> bool,
    ) -> Result<BTreeMap<TreePath, Source>> {
        let walk = walkdir::WalkDir::new(folder).follow_links(true).min_depth(1).into_iter();
        let mut paths = Vec::new();
        for entry in walk.filter_entry(|entry| keep(entry.path())) {
            let entry = entry.with_context(|| format!("cannot list {}", folder.display()))?;
            if !entry.file_type().is_dir() {
                paths.push(entry.into_path());
            }
        }
        paths
            .par_iter()
            .map(|path| Ok((TreePath::below(folder, path)?, self.file(path)?)))
            .collect()
    }

    /// Writes down what was learnt. A large file that has settled since it was hashed is hashed
    /// once more, so that the next build need not read it.
    pub fn save(&self) -> Result<()> {
        let fresh = std::mem::take(&mut self.state.lock().fresh);
        for (path, stamp, ranges) in fresh {
            if let Ok(file) = self.open(&path)
                && file.observed.stamp_is_reliable
                && file.observed.stamp == stamp
            {
                let _ = file.slices(&ranges);
            }
        }
        let mut state = self.state.lock();
        for id in self.disproved.lock().drain(..) {
            state.dirty |= state.small.remove(&id).is_some();
            if let Some(row) = self.loaded.get(&id) {
                row.disproved.store(true, Relaxed);
                state.dirty = true;
            }
            let _ = std::fs::remove_file(self.index_of(id));
        }
        if !std::mem::take(&mut state.dirty) {
            return Ok(());
        }
        let is_current =
            |row: &&Row| !row.disproved.load(Relaxed) && !state.small.contains_key(&row.stamp.id);
        let old: Vec<_> = self.loaded.values().filter(is_current).collect();
        let used = old.iter().filter(|row| row.used.load(Relaxed)).count() + state.small.len();
        let keep_all = old.len() + state.small.len() <= 2 * used + SPARE_ROWS;
        let kept = old.into_iter().filter(|row| keep_all || row.used.load(Relaxed));
        let rows: Vec<_> =
            kept.map(|row| (row.stamp, row.digest)).chain(state.small.values().copied()).collect();
        save_table(&self.small_path, SMALL_FORMAT, &rows)
    }

    fn recall_small(&self, stamp: Stamp) -> Option<Digest> {
        if let Some(row) = self.loaded.get(&stamp.id)
            && row.stamp == stamp
            && !row.disproved.load(Relaxed)
        {
            row.used.store(true, Relaxed);
            return Some(row.digest);
        }
        let (learnt, digest) = *self.state.lock().small.get(&stamp.id)?;
        (learnt == stamp).then_some(digest)
    }

    fn observe(&self, path: PathBuf, stamp: Stamp, stamp_is_reliable: bool) -> Arc<Observation> {
        Arc::new(Observation { path, stamp, stamp_is_reliable, disproved: self.disproved.clone() })
    }

    fn index_of(&self, (device, inode): FileId) -> PathBuf {
        self.large_folder.join(format!("{device:x}-{inode:x}"))
    }
}

fn ensure_regular(path: &Path, metadata: &Metadata) -> Result<()> {
    if metadata.is_dir() {
        bail!("{} is a folder, where a file is needed", path.display());
    }
    ensure!(metadata.is_file(), "{} is a pipe, socket or device, not a file", path.display());
    Ok(())
}

/// One version of a file.
pub struct OpenFile<'a> {
    files: &'a Files,
    file: File,
    observed: Arc<Observation>,
}

impl OpenFile<'_> {
    /// The file's length in bytes.
    pub fn size(&self) -> u64 {
        self.observed.stamp.size
    }

    /// The bytes in `range`. A later call of [`slices`](Self::slices) fails if they have changed.
    pub fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        self.ensure_holds(&range)?;
        let mut bytes = vec![0; usize::try_from(range.end - range.start)?];
        self.file.read_exact_at(&mut bytes, range.start).with_context(|| self.unreadable())?;
        Ok(bytes)
    }

    /// A source for each range. Those not remembered are hashed in parallel.
    pub fn slices(&self, ranges: &[Range<u64>]) -> Result<Vec<Source>> {
        ranges.iter().try_for_each(|range| self.ensure_holds(range))?;
        let stamp = self.observed.stamp;
        let index = self.files.index_of(self.observed.stamp.id);
        let remembered = load_table::<(Stamp, Slices)>(&index, LARGE_FORMAT);
        let mut known =
            remembered.filter(|(old, _)| *old == stamp).map(|r| r.1).unwrap_or_default();
        let unknown: Vec<_> = ranges.iter().filter(|range| !known.contains_key(range)).collect();
        if !unknown.is_empty() {
            let hash = |range: &&Range<u64>| Ok(((*range).clone(), self.hash((*range).clone())?));
            known.extend(unknown.par_iter().map(hash).collect::<Result<Vec<_>>>()?);
        }
        self.check_unchanged()?;
        if !unknown.is_empty() && self.observed.stamp_is_reliable {
            // Failing to remember only costs time.
            let _ = save_table(&index, LARGE_FORMAT, &(stamp, &known));
        } else if !unknown.is_empty() {
            self.files.state.lock().fresh.push((
                self.observed.path.clone(),
                stamp,
                ranges.to_vec(),
            ));
        }
        let source =
            |range: &Range<u64>| Source::local(self.observed.clone(), range.clone(), known[range]);
        Ok(ranges.iter().map(source).collect())
    }

    fn hash(&self, range: Range<u64>) -> Result<Digest> {
        copy_range(&self.file, range, &mut std::io::sink()).with_context(|| self.unreadable())
    }

    fn ensure_holds(&self, range: &Range<u64>) -> Result<()> {
        ensure!(
            range.start <= range.end && range.end <= self.size(),
            "{} is cut short: it has {} bytes, but bytes {range:?} are needed",
            self.observed.path.display(),
            self.size()
        );
        Ok(())
    }

    fn check_unchanged(&self) -> Result<()> {
        let now = Stamp::of(&self.file.metadata()?);
        ensure!(now == self.observed.stamp, Changed(self.observed.path.clone()));
        Ok(())
    }

    fn unreadable(&self) -> String {
        format!("cannot read {}", self.observed.path.display())
    }
}

//! The store: results by key, in a folder that builds, projects and users share.

use std::collections::{HashMap, HashSet};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use parking_lot::{Mutex, MutexGuard};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::layout::{DIGESTS, Layout, PROJECTS, TMP, touch};
use crate::{Blob, CacheKey, Digest, Files, KeyLock, Miss, Record, Scratch, private_temp_dir};

/// Marking a use writes an inode, which would double the time of a very large no-op build. So only
/// a process's first hits always mark it; later ones do when the mark is [`USE_INTERVAL`] old.
const EXACT_USES: u32 = 1000;
const USE_INTERVAL: Duration = Duration::from_secs(3600);

/// Where a result was found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// In the cache folder.
    Local,
    /// In the shared cache.
    Remote,
}

/// A shared cache. It is never trusted: records pass [`Record::decode`] and blobs pass
/// [`BlobWriter::finish_as`](crate::BlobWriter::finish_as).
///
/// An implementation turns a server's faults into misses and a warning. It returns an error only
/// when the build must stop.
pub trait Remote: Send + Sync {
    /// The result stored under `key`, without its blobs.
    fn record(&self, key: CacheKey) -> Result<Option<Record>>;

    /// Brings `blobs` into `store`. Those that cannot be had are left out.
    fn download(&self, store: &Store, blobs: &[Blob]) -> Result<()>;

    /// Queues a result for upload, its blobs first.
    fn upload(&self, store: &Store, key: CacheKey, record: &Record);

    /// Announces a result that was found locally, which the remote may lack.
    fn offer(&self, _store: &Store, _key: CacheKey, _record: &Record) {}

    /// Whether the user has been warned of a fault, which then explains any lost blob.
    fn has_warned(&self) -> bool {
        false
    }

    /// Waits for the uploads.
    fn finish(&self) -> Result<()>;
}

/// A handle on a cache folder. Clones share one session.
#[derive(Clone)]
pub struct Store(Arc<Session>);

struct Session {
    folder: PathBuf,
    layout: Layout,
    /// The folder that was asked for, if it can only be read.
    read_only: Option<Layout>,
    scratch: Scratch,
    remote: OnceLock<Arc<dyn Remote>>,
    /// Whether [`Store::only_look`] has been called.
    only_looks: AtomicBool,
    hits: AtomicU32,
    memos: Mutex<Vec<CacheKey>>,
    /// The bytes of the blobs that are [held](Store::hold).
    held: Mutex<HashMap<Blob, Arc<[u8]>>>,
    /// Blobs that failed their check in the read-only folder, where they cannot be deleted.
    damaged_read_only: Mutex<HashSet<PathBuf>>,
}

impl Store {
    /// Opens or creates the cache in `folder`. If that cannot be written to, it is still read, and
    /// new results go to [a private folder](Self::folder).
    pub fn open(folder: &Path) -> Result<Self> {
        let mut folder = std::path::absolute(folder)?;
        let mut read_only = None;
        let layout = match Layout::create(&folder) {
            Err(error) if is_refusal(&error) && folder.is_dir() => {
                read_only = Some(Layout::at(&folder));
                let name = Digest::of(folder.as_os_str().as_bytes()).short();
                folder = private_temp_dir(&std::env::temp_dir())?.join(format!("cache-{name}"));
                Layout::create(&folder)
            }
            other => other,
        };
        let advice =
            || format!("cannot use {} as the cache; set MLKILN_CACHE_DIR", folder.display());
        let layout = layout.with_context(advice)?;
        let scratch = Scratch::open(&layout.root.join(TMP)).with_context(advice)?;
        layout.show_session(scratch.path());
        Ok(Self(Arc::new(Session {
            folder,
            layout,
            read_only,
            scratch,
            remote: OnceLock::new(),
            only_looks: AtomicBool::new(false),
            hits: AtomicU32::new(0),
            memos: Mutex::default(),
            held: Mutex::default(),
            damaged_read_only: Mutex::default(),
        })))
    }

    /// The folder that is written to.
    pub fn folder(&self) -> &Path {
        &self.0.folder
    }

    /// Whether the folder given to [`open`](Self::open) can only be read.
    pub fn is_read_only(&self) -> bool {
        self.0.read_only.is_some()
    }

    /// This process's temporary folder, on the cache's file system.
    pub fn scratch(&self) -> &Scratch {
        &self.0.scratch
    }

    /// Puts a shared cache behind this one. Only the first call has an effect.
    pub fn set_remote(&self, remote: Arc<dyn Remote>) {
        let _ = self.0.remote.set(remote);
    }

    /// Says that this session builds nothing, and so fetches no result's files.
    pub fn only_look(&self) {
        self.0.only_looks.store(true, Ordering::Relaxed);
    }

    /// Whether a result of the shared cache gets a copy on this machine. In a session that
    /// [only looks](Self::only_look), one with files does not: a later command without the shared
    /// cache would take it for built.
    pub fn keeps_copy_of(&self, record: &Record) -> bool {
        !self.0.only_looks.load(Ordering::Relaxed) || record.blobs().next().is_none()
    }

    /// The shared cache, if there is one.
    pub fn remote(&self) -> Option<&dyn Remote> {
        self.0.remote.get().map(Arc::as_ref)
    }

    /// The folder for what this user's builds of `project` remember. It may be deleted at any time.
    pub fn project_folder(&self, project: &Path) -> PathBuf {
        self.0.layout.of_project(PROJECTS, project)
    }

    /// The path of a small file that concerns the whole cache.
    pub fn marker(&self, name: &str) -> PathBuf {
        self.0.layout.root.join(name)
    }

    /// The remembered file digests, as seen from `project`.
    pub fn files(&self, project: &Path) -> Files {
        Files::load(self.0.layout.root.join(DIGESTS), self.project_folder(project).join("digests"))
    }

    /// The result for `key` on this machine. Its blobs may be missing.
    pub fn local_record(&self, key: CacheKey) -> Result<Record, Miss> {
        match (self.read_record(&self.0.layout, key), &self.0.read_only) {
            (Err(Miss::Absent), Some(layout)) if !self.is_evicted(key) => {
                self.read_record(layout, key)
            }
            (found, _) => found,
        }
    }

    /// The result for `key`, here or in the shared cache. Its blobs are fetched when they are read.
    pub fn record(&self, key: CacheKey) -> Result<Result<(Record, Origin), Miss>> {
        let local = self.local_record(key);
        match (&local, self.remote()) {
            (Ok(record), Some(remote)) => remote.offer(self, key, record),
            (Err(_), Some(remote)) if !self.is_evicted(key) => {
                if let Some(record) = remote.record(key)? {
                    if self.keeps_copy_of(&record) {
                        self.put_local_record(key, &record)?;
                    }
                    return Ok(Ok((record, Origin::Remote)));
                }
            }
            _ => {}
        }
        Ok(local.map(|record| (record, Origin::Local)))
    }

    /// Publishes a result whose blobs have been stored, here and in the shared cache.
    pub fn put_record(&self, key: CacheKey, record: &Record) -> Result<()> {
        self.put_local_record(key, record)?;
        if let Some(remote) = self.remote() {
            remote.upload(self, key, record);
        }
        Ok(())
    }

    /// Publishes a result on this machine only.
    pub fn put_local_record(&self, key: CacheKey, record: &Record) -> Result<()> {
        let (path, mut file) = self.new_file()?;
        file.write_all(&record.encode(key))?;
        self.0.layout.publish(&path, &self.0.layout.result(key))?;
        let _ = std::fs::remove_file(self.0.layout.eviction(key));
        Ok(())
    }

    /// A small value cached under `key`, here or in the shared cache; `make` runs if neither has it.
    pub fn memo<T>(&self, key: CacheKey, make: impl FnOnce() -> Result<T>) -> Result<T>
    where
        T: Serialize + DeserializeOwned,
    {
        if let Some(value) = self.recall(key)? {
            return Ok(value);
        }
        let value = make()?;
        self.remember(key, &value)?;
        Ok(value)
    }

    /// The value that [`memo`](Self::memo) or [`remember`](Self::remember) stored under `key`.
    pub fn recall<T: DeserializeOwned>(&self, key: CacheKey) -> Result<Option<T>> {
        let value = self.record(key)?.ok().and_then(|(record, _)| record.facts().ok());
        Ok(value.inspect(|_| self.0.note_memo(key)))
    }

    /// Stores a small value under `key`, here and in the shared cache.
    pub fn remember(&self, key: CacheKey, value: &impl Serialize) -> Result<()> {
        self.0.note_memo(key);
        self.put_record(key, &Record { facts: serde_json::to_value(value)?, ..Record::default() })
    }

    /// The keys that [`memo`](Self::memo) has been asked for, which an export needs besides nodes.
    pub fn memo_keys(&self) -> Vec<CacheKey> {
        self.0.memos.lock().clone()
    }

    /// Takes `key` for this thread, unless another thread or process has it.
    pub fn try_lock(&self, key: CacheKey) -> Result<Option<KeyLock>> {
        KeyLock::try_acquire(self.0.layout.open_locks()?, key).with_context(|| self.cannot_lock())
    }

    /// Takes `key` for this thread, waiting for whoever has it.
    pub fn lock(&self, key: CacheKey) -> Result<KeyLock> {
        KeyLock::acquire(self.0.layout.open_locks()?, key).with_context(|| self.cannot_lock())
    }

    /// The id of the process that has taken `key`, if any has.
    pub fn holder_of(&self, key: CacheKey) -> Option<u32> {
        KeyLock::holder(&self.0.layout.open_locks().ok()?, key)
    }

    fn cannot_lock(&self) -> String {
        format!("cannot lock files in {}; put the cache on a local disk", self.folder().display())
    }

    /// Whether `key` was [evicted](Self::evict) by hand and has not been made since.
    pub fn is_evicted(&self, key: CacheKey) -> bool {
        self.0.layout.eviction(key).exists()
    }

    fn read_record(&self, layout: &Layout, key: CacheKey) -> Result<Record, Miss> {
        let mut file = layout.results.open(key.0).ok_or(Miss::Absent)?;
        let found = rustix::fs::fstat(&file).map_err(|_| Miss::Damaged)?;
        if found.st_size as u64 > Record::MAX_SIZE {
            return Err(Miss::Damaged);
        }
        let mut bytes = vec![0; found.st_size as usize];
        file.read_exact(&mut bytes).map_err(|_| Miss::Damaged)?;
        let record = Record::decode(key, &bytes)?;
        if self.should_mark_use(found.st_mtime) {
            let _ = touch(&file);
        }
        Ok(record)
    }

    /// Whether to note the use of a result that was last marked at `marked`, in Unix seconds.
    fn should_mark_use(&self, marked: i64) -> bool {
        // Past the first hits, threads only read the counter, and so do not contend for it.
        if self.0.hits.load(Ordering::Relaxed) < EXACT_USES {
            if self.0.hits.fetch_add(1, Ordering::Relaxed) + 1 == EXACT_USES {
                self.0.scratch.claim_uses_before_start(USE_INTERVAL);
            }
            return true;
        }
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64;
        !(0..=USE_INTERVAL.as_secs() as i64).contains(&now.saturating_sub(marked))
    }

    /// A new file that can be moved into the cache.
    pub(crate) fn new_file(&self) -> io::Result<(PathBuf, fs_err::File)> {
        let path = self.0.scratch.fresh_path();
        let file = fs_err::File::create(&path)?;
        self.0.layout.share(file.file());
        Ok((path, file))
    }

    pub(crate) fn held(&self) -> MutexGuard<'_, HashMap<Blob, Arc<[u8]>>> {
        self.0.held.lock()
    }

    pub(crate) fn damaged_read_only(&self) -> MutexGuard<'_, HashSet<PathBuf>> {
        self.0.damaged_read_only.lock()
    }

    pub(crate) fn layout(&self) -> &Layout {
        &self.0.layout
    }

    /// The folders to read from, the writable one first.
    pub(crate) fn layouts(&self) -> impl Iterator<Item = &Layout> {
        std::iter::once(&self.0.layout).chain(&self.0.read_only)
    }
}

impl Session {
    fn note_memo(&self, key: CacheKey) {
        self.memos.lock().push(key);
    }
}

fn is_refusal(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem)
}

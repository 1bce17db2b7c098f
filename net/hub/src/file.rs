//! One file of a pinned revision, fetched when its bytes are first needed.

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, anyhow, bail, ensure};
use fs_err as fs;
use mlkiln_cache::{CacheKey, Fetch, Record, Stamp, Store, flush_mapped_writes};
use mlkiln_plan::{NotDownloaded, is_only_looking};

use crate::client::Client;
use crate::download::download_range;
use crate::listing::ListedFile;
use crate::repository::Repository;

/// What the files of one snapshot have in common.
pub(crate) struct Origin {
    pub client: Arc<Client>,
    pub store: Store,
    pub repository: Repository,
    pub commit: String,
    pub label: String,
}

/// A file on the hub, whose content is known by its hash before it is downloaded.
pub struct HubFile {
    /// The file's path in its [`Snapshot`](crate::Snapshot).
    pub name: String,
    /// The length in bytes.
    pub size: u64,
    entry: ListedFile,
    origin: Arc<Origin>,
    path: OnceLock<Result<PathBuf, String>>,
}

impl HubFile {
    pub(crate) fn new(entry: ListedFile, origin: Arc<Origin>) -> HubFile {
        HubFile { name: entry.name.clone(), size: entry.size, entry, origin, path: OnceLock::new() }
    }

    /// The same file under its path below `folder`, if it lies there.
    pub(crate) fn below(&self, folder: &str) -> Option<HubFile> {
        let name = self.name.strip_prefix(folder)?.strip_prefix('/')?.to_owned();
        Some(HubFile { name, ..HubFile::new(self.entry.clone(), self.origin.clone()) })
    }

    /// Identifies the file's bytes: `sha256:HEX` or `git:HEX`. A memo about them can be keyed on this.
    pub fn id(&self) -> String {
        self.entry.checksum.to_string()
    }

    /// The file's path in the hub's cache, once the file there is known to match [`id`](Self::id).
    /// Only the first call does any work, even if that fails.
    pub fn fetch(&self) -> Result<PathBuf> {
        if is_only_looking() && !self.is_downloaded() {
            bail!(NotDownloaded { size: self.size });
        }
        let path = self.path.get_or_init(|| self.provide().map_err(|error| format!("{error:#}")));
        path.clone().map_err(|message| anyhow!(message))
    }

    /// Whether the hub's cache on this machine has the file.
    pub fn is_downloaded(&self) -> bool {
        self.cached_path().exists()
    }

    /// The bytes in `range`, without a download of the others. Only a whole file can be held against
    /// its hash, so no result may depend on them.
    pub fn peek(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let Origin { client, repository, commit, label, .. } = &*self.origin;
        let mut bytes = vec![0; usize::try_from(range.end - range.start)?];
        if self.is_downloaded() {
            fs::File::open(self.cached_path())?.file().read_exact_at(&mut bytes, range.start)?;
        } else {
            ensure!(!is_only_looking(), NotDownloaded { size: self.size });
            download_range(client, repository.name(), commit, &self.entry, range.start, &mut bytes)
                .with_context(|| format!("cannot read {} of {label}", self.name))?;
        }
        Ok(bytes)
    }

    fn cached_path(&self) -> PathBuf {
        self.origin.repository.snapshot(&self.origin.commit).join(&self.entry.name)
    }

    fn provide(&self) -> Result<PathBuf> {
        let Origin { client, store, repository, commit, label } = &*self.origin;
        let path = self.cached_path();
        let downloaded = repository
            .ensure(client, commit, &self.entry)
            .with_context(|| format!("cannot download {} of {label}", self.name))?;
        // People do edit files in their cache, and disks fill up, so a name proves nothing.
        let now = std::time::SystemTime::now();
        let file = fs::File::open(&path)?;
        let stamp = Stamp::of(&file.metadata()?);
        let checked = CacheKey::of("hub file matches", &(self.id(), stamp));
        if store.local_record(checked).is_ok() {
            return Ok(path);
        }
        // A download is dated in the past, so it need not settle.
        let stamp_is_reliable =
            (downloaded || stamp.is_settled(now)) && flush_mapped_writes(file.file());
        if !downloaded {
            self.check(&path)?;
        }
        if stamp_is_reliable {
            store.put_local_record(checked, &Record::default())?;
        }
        Ok(path)
    }

    fn check(&self, path: &Path) -> Result<()> {
        ensure!(
            self.entry.is_at(path)?,
            "{} is not the file that {} has at its pinned commit: it was edited or damaged\n\
             delete {} to download it again; or, to build with the edit, set `model` to its folder",
            path.display(),
            self.origin.label,
            fs::canonicalize(path)?.display()
        );
        Ok(())
    }
}

impl Fetch for HubFile {
    fn fetch(&self) -> Result<PathBuf> {
        HubFile::fetch(self)
    }
}

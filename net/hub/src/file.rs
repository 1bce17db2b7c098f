//! One file of a pinned revision, fetched when its bytes are first needed.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, anyhow, bail, ensure};
use fs_err as fs;
use mlkiln_cache::{CacheKey, Fetch, Record, Stamp, Store, flush_mapped_writes};
use mlkiln_plan::{NotDownloaded, is_only_looking};

use crate::client::Client;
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
        let Origin { repository, commit, .. } = &*self.origin;
        if is_only_looking() && !repository.snapshot(commit).join(&self.entry.name).exists() {
            bail!(NotDownloaded { size: self.size });
        }
        let path = self.path.get_or_init(|| self.provide().map_err(|error| format!("{error:#}")));
        path.clone().map_err(|message| anyhow!(message))
    }

    fn provide(&self) -> Result<PathBuf> {
        let Origin { client, store, repository, commit, label } = &*self.origin;
        let path = repository.snapshot(commit).join(&self.entry.name);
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

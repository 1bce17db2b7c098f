//! One model's folders in the user's ModelScope cache.
//!
//! ```text
//! models/ORG--NAME/snapshots/REVISION/FILE   the client's files, under the revision as it was asked for
//! models/ORG/NAME/FILE                       the same for older clients, also below hub/
//! models/ORG--NAME/refs/REVISION             mlkiln's own: the commit that the revision named last
//! models/ORG--NAME/listings/COMMIT.json      mlkiln's own: the hash and size of each file
//! .lock/file_HASH.lock                       held while a file is downloaded
//! ```
//!
//! A branch's folder changes when the branch moves, so mlkiln reads the snapshot of the commit. The
//! two share their files through hard links, and neither program downloads what the other has.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use fs_err as fs;
use sha2::{Digest, Sha256};

use crate::listing::ListedFile;

pub(crate) struct Folders {
    cache: PathBuf,
    repo: String,
    revision: String,
}

impl Folders {
    pub fn new(cache: &Path, repo: &str, revision: &str) -> Self {
        Self { cache: cache.to_owned(), repo: repo.to_owned(), revision: revision.to_owned() }
    }

    /// The folder that holds `snapshots`.
    pub fn model(&self) -> PathBuf {
        self.cache.join("models").join(self.repo.replace('/', "--"))
    }

    /// Notes the files of `commit`, so that they need not be hashed to be listed offline.
    pub fn keep_listing(&self, commit: &str, files: &[ListedFile]) -> Result<()> {
        let pins: BTreeMap<_, _> = files.iter().map(|file| (&file.name, file.pin())).collect();
        mlkiln_cache::write_atomically(&self.listing_path(commit), &serde_json::to_vec(&pins)?)
    }

    /// What [`keep_listing`](Self::keep_listing) noted.
    pub fn listing(&self, commit: &str) -> Result<Vec<ListedFile>> {
        let pins: BTreeMap<String, String> =
            serde_json::from_slice(&fs::read(self.listing_path(commit))?)?;
        pins.iter().map(|(name, pin)| ListedFile::from_pin(name, pin)).collect()
    }

    fn listing_path(&self, commit: &str) -> PathBuf {
        self.model().join(format!("listings/{commit}.json"))
    }

    /// The client's folder for the revision, if it has any file.
    pub fn clients_copy(&self) -> Option<PathBuf> {
        Some(self.clients_folder()).filter(|folder| has_files(folder))
    }

    /// Puts `entry` into the snapshot of `commit`, by calling `download` if no copy is here. Returns
    /// whether it was downloaded.
    pub fn ensure(
        &self,
        commit: &str,
        entry: &ListedFile,
        download: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<bool> {
        let snapshots = self.model().join("snapshots");
        let path = snapshots.join(commit).join(&entry.name);
        let holder = format!("another download of {}", entry.name);
        let _lock = mlkiln_exec::lock_file(&self.lock(&entry.name), &holder)?;
        if path.exists() {
            return Ok(false);
        }
        fs::create_dir_all(path.parent().unwrap_or(&snapshots))?;
        let clients = self.clients_folder().join(&entry.name);
        let others = fs::read_dir(&snapshots)?.flatten().map(|it| it.path().join(&entry.name));
        let copy =
            [clients.clone()].into_iter().chain(others).find(|it| entry.is_at(it).unwrap_or(false));
        match &copy {
            Some(copy) => {
                fs::hard_link(copy, &path).or_else(|_| fs::copy(copy, &path).map(drop))?
            }
            None => download(&path)?,
        }
        // A file that the client has stays. Without hard links, the client downloads its own.
        fs::create_dir_all(clients.parent().unwrap_or(&snapshots))?;
        fs::hard_link(&path, clients).ok();
        Ok(copy.is_none())
    }

    /// Where the client keeps the revision: in an older client's folder, if that has any file.
    fn clients_folder(&self) -> PathBuf {
        let (owner, name) = self.repo.split_once('/').unwrap_or(("", &self.repo));
        let older = ["models", "hub/models"]
            .map(|models| self.cache.join(models).join(owner).join(name.replace('.', "___")));
        let current = || self.model().join("snapshots").join(&self.revision);
        older.into_iter().find(|folder| has_files(folder)).unwrap_or_else(current)
    }

    fn lock(&self, file: &str) -> PathBuf {
        let key = ["modelscope-hub-download-lock-v2", "file", "model", &self.repo, file].join("\0");
        self.cache.join(format!(".lock/file_{}.lock", hex::encode(Sha256::digest(key))))
    }
}

fn has_files(folder: &Path) -> bool {
    folder.read_dir().is_ok_and(|mut all| all.next().is_some())
}

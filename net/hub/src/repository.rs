//! One model's folder in the user's Hugging Face cache, laid out and locked as the hub's own
//! client does, so that each finds what the other has downloaded.
//!
//! ```text
//! models--ORG--NAME/blobs/HASH
//! models--ORG--NAME/snapshots/COMMIT/FILE -> ../../blobs/HASH
//! models--ORG--NAME/refs/BRANCH
//! .locks/models--ORG--NAME/HASH.lock
//! ```
//!
//! ModelScope's cache has no blobs. [`Folders`] fills its snapshots, and its refs are mlkiln's own.

use std::path::{Path, PathBuf};

use anyhow::Result;
use fs_err as fs;

use crate::checksum::{Checksum, Hasher};
use crate::client::Client;
use crate::download::download;
use crate::environment::Environment;
use crate::hub::Hub;
use crate::listing::ListedFile;
use crate::modelscope::cache::Folders;
use crate::spec::{Spec, is_hex};

pub(crate) struct Repository {
    repo: String,
    dir: PathBuf,
    locks: PathBuf,
    model_scope: Option<Folders>,
}

impl Repository {
    pub fn new(env: &Environment, spec: &Spec) -> Repository {
        let repo = spec.repo();
        let name = format!("models--{}", repo.replace('/', "--"));
        let locks = env.cache.join(".locks").join(&name);
        let model_scope =
            (env.hub == Hub::ModelScope).then(|| Folders::new(&env.cache, repo, spec.revision()));
        let dir = model_scope.as_ref().map_or_else(|| env.cache.join(name), Folders::model);
        Repository { repo: repo.to_owned(), dir, locks, model_scope }
    }

    /// `ORG/NAME`.
    pub fn name(&self) -> &str {
        &self.repo
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.dir.join("snapshots").join(commit)
    }

    /// The commit that `revision` named when the hub was last asked, if any file of it is known here.
    pub fn cached_commit(&self, revision: &str) -> Option<String> {
        let named = fs::read_to_string(self.dir.join("refs").join(revision));
        let commit = named.as_deref().unwrap_or(revision).trim();
        let is_here = || match &self.model_scope {
            Some(folders) => folders.listing(commit).is_ok(),
            None => fs::read_dir(self.snapshot(commit)).is_ok_and(|mut all| all.next().is_some()),
        };
        (is_hex(commit, 40) && is_here()).then(|| commit.to_owned())
    }

    /// The folder into which the hub's client has downloaded the revision without noting its commit.
    pub fn copy_without_commit(&self) -> Option<PathBuf> {
        self.model_scope.as_ref()?.clients_copy()
    }

    /// Points `revision` at `commit`, as the hub's client does whenever the hub has answered.
    ///
    /// That client calls a ref without a snapshot corrupt, so the snapshot comes first. It gets
    /// every file that is already here from another commit, since a build that finds its results
    /// cached fetches none of them.
    pub fn move_ref(&self, revision: &str, commit: &str, files: &[ListedFile]) -> Result<()> {
        match &self.model_scope {
            Some(folders) => folders.keep_listing(commit, files)?,
            None => fs::create_dir_all(self.snapshot(commit))?,
        }
        for file in files.iter().filter(|file| self.blob(file).exists()) {
            // A link that is there already stays.
            self.link(commit, file).ok();
        }
        let path = self.dir.join("refs").join(revision);
        if revision != commit && !fs::read_to_string(&path).is_ok_and(|old| old == commit) {
            mlkiln_cache::write_atomically(&path, commit.as_bytes())?;
        }
        Ok(())
    }

    fn blob(&self, file: &ListedFile) -> PathBuf {
        self.dir.join("blobs").join(file.checksum.hex())
    }

    /// Makes `file` appear in the snapshot of `commit`, as a link to its blob.
    fn link(&self, commit: &str, file: &ListedFile) -> std::io::Result<()> {
        let path = self.snapshot(commit).join(&file.name);
        fs::create_dir_all(path.parent().unwrap_or(&self.dir))?;
        let up = "../".repeat(file.name.split('/').count() + 1);
        fs::os::unix::fs::symlink(format!("{up}blobs/{}", file.checksum.hex()), path)
    }

    /// The files of `commit` that are known without the hub. Of Hugging Face, these are the downloaded ones.
    pub fn cached_files(&self, commit: &str) -> Result<Vec<ListedFile>> {
        if let Some(folders) = &self.model_scope {
            return folders.listing(commit);
        }
        let dir = self.snapshot(commit);
        let mut entries = Vec::new();
        for found in walkdir::WalkDir::new(&dir).sort_by_file_name() {
            let path = found?.into_path();
            let (Some(name), true) = (path.strip_prefix(&dir)?.to_str(), path.is_file()) else {
                continue;
            };
            let blob = fs::read_link(&path).unwrap_or_default();
            let checksum = match blob.file_name().and_then(|hex| Checksum::from_hex(hex.to_str()?))
            {
                Some(checksum) => checksum,
                None => {
                    let mut hasher = Hasher::sha256();
                    hasher.read(fs::File::open(&path)?)?;
                    hasher.finish()
                }
            };
            entries.push(ListedFile::new(name.to_owned(), fs::metadata(&path)?.len(), checksum)?);
        }
        Ok(entries)
    }

    /// Puts a file in its snapshot. Returns whether it was downloaded, and so checked, just now.
    pub fn ensure(&self, client: &Client, commit: &str, entry: &ListedFile) -> Result<bool> {
        let path = self.snapshot(commit).join(&entry.name);
        if path.exists() {
            return Ok(false);
        }
        let download_to = |path: &Path| download(client, &self.repo, commit, entry, path);
        if let Some(folders) = &self.model_scope {
            return folders.ensure(commit, entry, download_to);
        }
        let hex = entry.checksum.hex();
        let holder = format!("another download of {}", entry.name);
        let _lock = mlkiln_exec::lock_file(&self.locks.join(format!("{hex}.lock")), &holder)?;
        if path.exists() {
            return Ok(false);
        }
        let blob = self.blob(entry);
        let downloaded = !blob.exists();
        if downloaded {
            fs::create_dir_all(self.dir.join("blobs"))?;
            download_to(&blob)?;
        }
        if path.is_symlink() && !path.exists() {
            fs::remove_file(&path)?;
        }
        if self.link(commit, entry).is_err() && !path.exists() {
            // On a file system without links, the snapshot holds the files themselves.
            fs::rename(&blob, &path)?;
        }
        Ok(downloaded)
    }
}

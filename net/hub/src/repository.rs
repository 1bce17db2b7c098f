//! One model's folder in the user's Hugging Face cache, laid out and locked as the hub's own
//! client does, so that each finds what the other has downloaded.
//!
//! ```text
//! models--ORG--NAME/blobs/HASH
//! models--ORG--NAME/snapshots/COMMIT/FILE -> ../../blobs/HASH
//! models--ORG--NAME/refs/BRANCH
//! .locks/models--ORG--NAME/HASH.lock
//! ```

use std::io::{Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail, ensure};
use fs_err as fs;
use mlkiln_exec::Meter;

use crate::checksum::{Checksum, Hasher};
use crate::client::Client;
use crate::listing::ListedFile;
use crate::retry::Retries;
use crate::spec::is_hex;

pub(crate) struct Repository {
    repo: String,
    dir: PathBuf,
    locks: PathBuf,
}

impl Repository {
    pub fn new(cache: &Path, repo: &str) -> Repository {
        let name = format!("models--{}", repo.replace('/', "--"));
        let locks = cache.join(".locks").join(&name);
        Repository { repo: repo.to_owned(), dir: cache.join(name), locks }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.dir.join("snapshots").join(commit)
    }

    /// The commit that `revision` named when the hub was last asked, if any file of it is here.
    pub fn cached_commit(&self, revision: &str) -> Option<String> {
        let named = fs::read_to_string(self.dir.join("refs").join(revision));
        let commit = named.as_deref().unwrap_or(revision).trim();
        let has_files =
            || fs::read_dir(self.snapshot(commit)).is_ok_and(|mut all| all.next().is_some());
        (is_hex(commit, 40) && has_files()).then(|| commit.to_owned())
    }

    /// Points `revision` at `commit`, as the hub's client does whenever the hub has answered.
    ///
    /// That client calls a ref without a snapshot corrupt, so the snapshot comes first. It gets
    /// every file that is already here from another commit, since a build that finds its results
    /// cached fetches none of them.
    pub fn move_ref(&self, revision: &str, commit: &str, files: &[ListedFile]) -> Result<()> {
        fs::create_dir_all(self.snapshot(commit))?;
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

    /// Those files of `commit` that have been downloaded.
    pub fn cached_files(&self, commit: &str) -> Result<Vec<ListedFile>> {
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
        let hex = entry.checksum.hex();
        let holder = format!("another download of {}", entry.name);
        let _lock = mlkiln_exec::lock_file(&self.locks.join(format!("{hex}.lock")), &holder)?;
        if path.exists() {
            return Ok(false);
        }
        let blob = self.blob(entry);
        let downloaded = !blob.exists();
        if downloaded {
            self.download(client, commit, entry, &blob)?;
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

    fn download(
        &self,
        client: &Client,
        commit: &str,
        entry: &ListedFile,
        blob: &Path,
    ) -> Result<()> {
        fs::create_dir_all(self.dir.join("blobs"))?;
        let partial = blob.with_extension("incomplete");
        let mut file =
            fs::OpenOptions::new().read(true).append(true).create(true).open(&partial)?;
        let label = format!("{} of {}", entry.name, self.repo);
        mlkiln_exec::status("Downloading", &label);
        let meter = Meter::new(&label, Some(entry.size));
        meter.advance(file.metadata()?.len());
        let mut retries = Retries::default();
        let mut furthest = file.metadata()?.len();
        loop {
            let had = file.metadata()?.len();
            match self.transfer(client, commit, entry, &mut file, &meter) {
                Ok(checksum) if checksum == entry.checksum => break,
                // What an earlier attempt left may be the bad part.
                Ok(_) if had > 0 => file.set_len(0)?,
                Ok(checksum) => {
                    fs::remove_file(&partial)?;
                    bail!(
                        "the download hashes to {checksum}, not to {}; try again, and check any \
                         mirror in HF_ENDPOINT",
                        entry.checksum
                    );
                }
                Err(error) => {
                    // A long download may break often; it is given up only once it stands still.
                    if file.metadata()?.len() > furthest {
                        furthest = file.metadata()?.len();
                        retries = Retries::default();
                    }
                    retries.pause_after(error)?;
                }
            }
        }
        // With a time in the past, an edit shows in the file's stamp however soon it comes.
        file.file().set_modified(SystemTime::now() - Duration::from_secs(10))?;
        file.sync_data()?;
        Ok(fs::rename(partial, blob)?)
    }

    /// Completes `file`, and returns the hash of all of it.
    fn transfer(
        &self,
        client: &Client,
        commit: &str,
        entry: &ListedFile,
        file: &mut fs::File,
        meter: &Meter,
    ) -> Result<Checksum> {
        let mut hasher = entry.checksum.hasher(entry.size);
        file.rewind()?;
        let mut done = hasher.read(&mut *file)?;
        if done >= entry.size {
            return Ok(hasher.finish());
        }
        let (start, mut body) = client.open(&self.repo, commit, &entry.name, done)?;
        if start != done {
            file.set_len(0)?;
            (hasher, done) = (entry.checksum.hasher(entry.size), 0);
        }
        let mut buffer = vec![0; 1 << 18];
        while done < entry.size {
            mlkiln_exec::check_interrupt()?;
            let count = body.read(&mut buffer).map_err(|error| client.unreachable(error))?;
            ensure!(count > 0, client.unreachable("the download was cut short"));
            hasher.update(&buffer[..count]);
            file.write_all(&buffer[..count])?;
            done += count as u64;
            meter.advance(count as u64);
        }
        Ok(hasher.finish())
    }
}

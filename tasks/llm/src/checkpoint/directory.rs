//! The files of a model or an adapter, wherever they lie: in a folder, on the hub, or among another
//! target's outputs.
//!
//! The last two are pinned: their files are known by their content before they are fetched. What is
//! read of them is a cached result, so a warm cache is used without fetching a single one.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use mlkiln_cache::{Blob, CacheKey, Digest, Fetch, Files, OpenFile, Source, Store};
use mlkiln_checkpoint::{json, runtime_files};
use mlkiln_plan::{NotDownloaded, Planner};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The files at the top level of a folder, and in the folders there that a runtime may need.
#[derive(Clone)]
pub struct Directory {
    /// What messages call it.
    pub name: String,
    /// The files' paths.
    pub paths: BTreeSet<String>,
    /// The cache.
    pub store: Store,
    files: Arc<Files>,
    place: Place,
}

#[derive(Clone)]
enum Place {
    /// An absolute path. The files may be links, as in the hub's cache.
    Local(PathBuf),
    Pinned(BTreeMap<String, PinnedFile>),
}

/// A file that need not be on this machine.
#[derive(Clone)]
pub struct PinnedFile {
    /// Stands for its bytes.
    pub id: String,
    pub size: u64,
    pub origin: Arc<dyn Fetch>,
}

impl Directory {
    /// The local `folder`.
    pub fn local(planner: &Planner, name: &str, folder: &Path) -> Result<Self> {
        let mut paths = BTreeSet::new();
        for below in [""].iter().chain(runtime_files::FOLDERS) {
            if below.is_empty() || folder.join(below).is_dir() {
                for entry in fs_err::read_dir(folder.join(below))? {
                    let path = Path::new(below).join(entry?.file_name());
                    paths.extend(
                        path.to_str().filter(|_| !folder.join(&path).is_dir()).map(str::to_owned),
                    );
                }
            }
        }
        Ok(Self::new(planner, name, paths, Place::Local(folder.to_owned())))
    }

    /// The folder that holds `files`, each under its path there.
    pub fn pinned(planner: &Planner, name: &str, mut files: BTreeMap<String, PinnedFile>) -> Self {
        files.retain(|path, _| !path.contains('/') || runtime_files::is_needed(path));
        Self::new(planner, name, files.keys().cloned().collect(), Place::Pinned(files))
    }

    fn new(planner: &Planner, name: &str, paths: BTreeSet<String>, place: Place) -> Self {
        let name = name.trim_end_matches('/').to_owned();
        Self { name, paths, store: planner.store().clone(), files: planner.files().clone(), place }
    }

    /// The same folder with only these files, so that no other enters a key or a download's size.
    pub fn only(&self, paths: &[String]) -> Self {
        let mut part = self.clone();
        part.paths.retain(|path| paths.contains(path));
        part
    }

    /// The names of the files at the top level.
    pub fn names(&self) -> BTreeSet<String> {
        self.paths.iter().filter(|path| !path.contains('/')).cloned().collect()
    }

    /// Equal for two directories that are one folder, or pin the same files.
    pub fn identity(&self) -> Digest {
        match &self.place {
            Place::Local(folder) => {
                let real = folder.canonicalize().unwrap_or_else(|_| folder.clone());
                Digest::of(real.as_os_str().as_encoded_bytes())
            }
            Place::Pinned(files) => {
                let ids: Vec<_> = self.paths.iter().map(|path| (path, &files[path].id)).collect();
                Digest::of_value("pinned files", &ids)
            }
        }
    }

    /// What messages call one of its files.
    pub fn label(&self, file: &str) -> String {
        if self.name.is_empty() { file.to_owned() } else { format!("{}/{file}", self.name) }
    }

    /// The context of an error in one of its files.
    pub fn unusable(&self, file: &str) -> String {
        format!("cannot use {}", self.label(file))
    }

    /// What `read` finds in the files, and the bytes of the slices that it took. `subject` tells this
    /// from other results of the same files.
    pub fn index<T: Serialize + DeserializeOwned>(
        &self,
        subject: &str,
        read: impl FnOnce(&mut Reading) -> Result<T>,
    ) -> Result<(T, Slices)> {
        let mut reading = Reading { directory: self, taken: Vec::new() };
        let Place::Pinned(files) = &self.place else {
            let found = read(&mut reading)?;
            return Ok((found, Slices(reading.taken.into_iter().map(|slice| slice.1).collect())));
        };
        let key =
            CacheKey::of("model index", &(crate::logic::CHECKPOINT, subject, self.identity()));
        let remembered = self.store.memo(key, || {
            let found = read(&mut reading)?;
            let place = |(file, source): (String, Source)| (file, source.offset(), source.blob());
            Ok((found, reading.taken.into_iter().map(place).collect::<Vec<(_, _, Blob)>>()))
        });
        let (found, places) = remembered.map_err(|error| match error.is::<NotDownloaded>() {
            true => {
                NotDownloaded { size: self.paths.iter().map(|path| files[path].size).sum() }.into()
            }
            false => error,
        })?;
        let source = |(file, offset, blob): (String, _, _)| {
            let file = files.get(&file).with_context(|| self.lacks(&file))?;
            Ok(Source::pinned(file.origin.clone(), offset, blob))
        };
        Ok((found, Slices(places.into_iter().map(source).collect::<Result<_>>()?)))
    }

    fn path(&self, file: &str) -> Result<PathBuf> {
        match &self.place {
            Place::Local(folder) => Ok(folder.join(file)),
            Place::Pinned(files) => {
                files.get(file).with_context(|| self.lacks(file))?.origin.fetch()
            }
        }
    }

    fn lacks(&self, file: &str) -> String {
        format!("{} has no file {file}", self.name)
    }
}

/// Reads files for [`Directory::index`].
pub struct Reading<'a> {
    pub directory: &'a Directory,
    /// Each slice so far, with the path of its file.
    taken: Vec<(String, Source)>,
}

/// Stands for some bytes of a file in a result that can be cached.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Slice(usize);

/// The bytes that the [`Slice`]s of one result stand for.
pub struct Slices(Vec<Source>);

impl Slices {
    pub fn get(&self, slice: Slice) -> Result<Source> {
        self.0.get(slice.0).cloned().context("the cached index of a model is damaged")
    }
}

impl<'a> Reading<'a> {
    /// Opens a file, which is fetched if need be.
    pub fn open(&self, file: &str) -> Result<OpenFile<'a>> {
        self.directory.files.open(&self.directory.path(file)?)
    }

    /// At most so many bytes from the start of a file.
    pub fn start(&self, file: &str, most: u64) -> Result<Vec<u8>> {
        let file = self.open(file)?;
        file.read(0..file.size().min(most))
    }

    /// A file that holds one JSON object.
    pub fn json(&self, file: &str) -> Result<Map<String, Value>> {
        let read =
            self.open(file).and_then(|file| json::parse(|range| file.read(range), file.size()));
        read.with_context(|| self.directory.unusable(file))
    }

    /// Hashes `ranges` of the file that has been `opened`.
    pub fn slices(
        &mut self,
        file: &str,
        opened: &OpenFile,
        ranges: &[Range<u64>],
    ) -> Result<Vec<Slice>> {
        Ok(opened.slices(ranges)?.into_iter().map(|source| self.take(file, source)).collect())
    }

    /// Hashes a whole file.
    pub fn whole(&mut self, file: &str) -> Result<Slice> {
        let source = self.directory.files.file(&self.directory.path(file)?)?;
        Ok(self.take(file, source))
    }

    fn take(&mut self, file: &str, source: Source) -> Slice {
        self.taken.push((file.to_owned(), source));
        Slice(self.taken.len() - 1)
    }
}

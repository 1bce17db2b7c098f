//! What `stat` said of each delivered file, so that an untouched output costs one `stat`.
//!
//! This only saves time, which is why it may live in the cache: without it, files are written again.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::Result;
use mlkiln_cache::{Content, Digest, Stamp, Tree, TreePath, load_table, save_table};
use mlkiln_plan::MANIFEST;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

const FORMAT: &str = "deliveries 2";

/// A file as mlkiln left it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Written {
    /// Identifies what the file was made from: a [`Content`], or a manifest's ingredients.
    pub origin: Digest,
    /// The digest of the file's bytes.
    pub digest: Digest,
    /// `None` if a later change might not show in the stamp.
    stamp: Option<Stamp>,
}

/// A [`Written`] file that has not reached its place, and so has no stamp yet.
pub struct Unstamped {
    origin: Digest,
    pub digest: Digest,
    /// The modification time that the file keeps until someone writes to it.
    modified: Option<SystemTime>,
}

/// A delivered folder as mlkiln left it.
#[derive(Serialize, Deserialize)]
pub struct Delivered {
    /// Sorted by path.
    pub files: Vec<(TreePath, Written)>,
    pub manifest: Written,
}

type Table = HashMap<String, Arc<Delivered>>;

/// The folders that one project delivered with one cache.
pub struct Stamps {
    path: PathBuf,
    loaded: Table,
    changed: Mutex<Table>,
}

impl Stamps {
    /// Reads the stamps from a project's folder in the cache.
    pub fn load(state: &Path) -> Self {
        let path = state.join("deliveries");
        let loaded = load_table(&path, FORMAT).unwrap_or_default();
        Self { path, loaded, changed: Mutex::default() }
    }

    /// What an earlier build left in `folder`.
    pub fn earlier(&self, folder: &str) -> Option<&Delivered> {
        self.loaded.get(folder).map(Arc::as_ref)
    }

    /// What this build left in `folder`, or else an earlier one.
    pub fn get(&self, folder: &str) -> Option<Arc<Delivered>> {
        let changed = self.changed.lock().get(folder).cloned();
        changed.or_else(|| self.loaded.get(folder).cloned())
    }

    pub fn set(&self, folder: &str, delivered: Delivered) {
        let mut changed = self.changed.lock();
        changed.insert(folder.to_owned(), Arc::new(delivered));
    }

    /// Adds this build's stamps to those that other builds have saved meanwhile.
    pub fn save(&self) -> Result<()> {
        let changed = self.changed.lock().clone();
        if changed.is_empty() {
            return Ok(());
        }
        let mut all: Table = load_table(&self.path, FORMAT).unwrap_or_default();
        all.extend(changed);
        save_table(&self.path, FORMAT, &all)
    }
}

impl Delivered {
    /// Whether `folder` holds exactly the outputs `tree`, under the manifest written for them.
    pub fn is_untouched(&self, folder: &Path, tree: &Tree) -> bool {
        self.files.len() == tree.len()
            && self.files.iter().zip(tree).all(|((path, written), (wanted, content))| {
                path == wanted && written.unchanged(content, &folder.join(path)).is_some()
            })
            && self.manifest.is_at(&folder.join(MANIFEST))
    }

    pub fn file(&self, path: &TreePath) -> Option<&Written> {
        let at = self.files.binary_search_by(|(known, _)| known.cmp(path)).ok()?;
        Some(&self.files[at].1)
    }
}

/// Identifies all that decides the delivered form of `content`.
pub fn origin_of(content: &Content) -> Digest {
    if content.private { Digest::of_value("private", &content.digest()) } else { content.digest() }
}

impl Written {
    /// Whether the file at `path` is this one, and has not been touched.
    pub fn is_at(&self, path: &Path) -> bool {
        path.symlink_metadata().is_ok_and(|found| self.stamp == Some(Stamp::of(&found)))
    }

    /// The file at `path`, if it was made from `content` and has not been touched since.
    pub fn unchanged(&self, content: &Content, path: &Path) -> Option<Unstamped> {
        if self.origin != origin_of(content) {
            return None;
        }
        let found = path.symlink_metadata().ok()?;
        let is_same = match found.is_dir() {
            true => *content == Content::folder(),
            false => self.stamp == Some(Stamp::of(&found)),
        };
        let modified = found.modified().ok();
        is_same.then_some(Unstamped { origin: self.origin, digest: self.digest, modified })
    }
}

impl Unstamped {
    /// Marks a file that has just been written, so that any later write shows in its stamp.
    ///
    /// A write within the same tick of the kernel's clock would keep a fresh file's times. So the
    /// file gets the exact time, to the nanosecond, which no later write is given. A file system
    /// that rounds this time yields no stamp, and its files are delivered each time.
    pub fn mark(file: &Path, origin: Digest, digest: Digest) -> Result<Self> {
        let now = SystemTime::now();
        let marked = fs_err::File::open(file)?.file().set_modified(now);
        Ok(Self { origin, digest, modified: marked.ok().map(|()| now) })
    }

    /// Takes the stamp of the file, which is now at `path`. Linking and renaming change a stamp.
    pub fn stamp(self, path: &Path) -> Written {
        let found = path.symlink_metadata().ok();
        let unwritten = found.filter(|found| found.modified().ok() == self.modified);
        let stamp = unwritten.map(|found| Stamp::of(&found));
        Written { origin: self.origin, digest: self.digest, stamp }
    }
}

//! Puts outputs into `out/`.
//!
//! Files are written aside and renamed, so none is ever seen half made. A folder's manifest is
//! withdrawn before its first file is replaced and rewritten after the last. Files that an earlier
//! delivery made and this one does not are removed; other people's files are left alone.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::SystemTime;

use anyhow::{Context, Result};
use mlkiln_cache::{
    CacheKey, Content, Digest, Mode, Scratch, Stamp, Store, Tree, TreePath, ensure_space,
    load_table, save_table,
};
use mlkiln_plan::MANIFEST;
use serde::{Deserialize, Serialize};

use crate::manifest;

const FORMAT: &str = "deliveries 1";
/// The name, in an output folder, under which files are written before they are moved into place.
pub const PARTIAL: &str = ".mlkiln-partial";

/// A file as mlkiln left it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Written {
    /// What it was made from.
    origin: Digest,
    /// The digest of its bytes.
    pub digest: Digest,
    /// `None` if a later change might not show in it.
    stamp: Option<Stamp>,
}

/// One output folder as mlkiln left it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Delivered {
    pub files: BTreeMap<TreePath, Written>,
    manifest: Option<Written>,
}

/// What a project has delivered, so that an untouched output costs one `stat`.
pub struct Deliveries {
    store: Store,
    path: PathBuf,
    before: HashMap<String, Delivered>,
    changed: Mutex<HashMap<String, Delivered>>,
}

impl Deliveries {
    pub fn load(store: &Store, state: &Path) -> Self {
        let path = state.join("deliveries");
        let before = load_table(&path, FORMAT).unwrap_or_default();
        Self { store: store.clone(), path, before, changed: Mutex::default() }
    }

    /// Makes `folder`, which this project knows as `name`, hold `tree`.
    pub fn deliver(&self, name: &str, folder: &Path, tree: &Tree) -> Result<()> {
        let before = self.before.get(name);
        let intact = |path: &TreePath, content: &Content| {
            before?
                .files
                .get(path)
                .filter(|written| written.is_intact(content.digest(), &folder.join(path)))
                .copied()
        };
        if before.is_some_and(|before| before.files.len() == tree.len())
            && tree.iter().all(|(path, content)| intact(path, content).is_some())
        {
            return Ok(());
        }
        let _only_writer = self.store.lock(CacheKey::of("delivery", &folder.to_string_lossy()))?;
        let (mut files, mut due) = (BTreeMap::new(), Vec::new());
        for (path, content) in tree {
            match intact(path, content) {
                Some(written) => drop(files.insert(path.clone(), written)),
                None => due.push((path, content)),
            }
        }
        let mut stale = manifest::files_listed_in(folder);
        stale.extend(before.into_iter().flat_map(|before| before.files.keys().cloned()));
        stale.retain(|path| !tree.contains_key(path));

        let partial = folder.join(PARTIAL);
        let replaced = self.replace(folder, &due, &stale, tree);
        Scratch::remove(&partial);
        files.extend(replaced.with_context(|| format!("cannot deliver to {}", folder.display()))?);
        self.note(name, Delivered { files, manifest: None });
        Ok(())
    }

    fn replace(
        &self,
        folder: &Path,
        due: &[(&TreePath, &Content)],
        stale: &[TreePath],
        tree: &Tree,
    ) -> Result<Vec<(TreePath, Written)>> {
        let partial = folder.join(PARTIAL);
        Scratch::remove(&partial);
        let _ = std::fs::remove_file(&partial);
        fs_err::create_dir_all(&partial)?;
        ensure_space(
            folder,
            due.iter().map(|(_, content)| content.size()).fold(0, u64::saturating_add),
        )?;
        self.store
            .prefetch(due.iter().flat_map(|(_, content)| content.sections.iter().copied()))?;
        let mut made = Vec::new();
        for (number, (_, content)) in due.iter().enumerate() {
            mlkiln_exec::check_interrupt()?;
            let aside = partial.join(number.to_string());
            made.push((self.store.write_file(content, &aside)?, aside));
        }
        fs_err::write(partial.join(MANIFEST), manifest::provisional(tree.keys().chain(stale))?)?;
        fs_err::rename(partial.join(MANIFEST), folder.join(MANIFEST))?;
        remove_listed(folder, stale)?;
        let place =
            |((path, content), (digest, aside)): (&(&TreePath, &Content), (Digest, PathBuf))| {
                let destination = folder.join(path);
                if let Some(inner) = path.folders().next_back() {
                    fs_err::create_dir_all(folder.join(inner))?;
                }
                let stamp = if content.mode == Mode::Folder {
                    fs_err::create_dir_all(&destination).map(|()| None)?
                } else {
                    let _ = std::fs::remove_dir(&destination);
                    move_in(&aside, &destination)?
                };
                Ok(((*path).clone(), Written { origin: content.digest(), digest, stamp }))
            };
        due.iter().zip(made).map(place).collect()
    }

    /// Writes the manifest of a delivered folder, unless the one for `fingerprint` is there.
    pub fn describe(
        &self,
        name: &str,
        folder: &Path,
        fingerprint: Digest,
        text: impl FnOnce(&Delivered) -> Result<Vec<u8>>,
    ) -> Result<()> {
        let changed = self.changed.lock().expect("no panic holds the lock").get(name).cloned();
        let delivered =
            changed.as_ref().or(self.before.get(name)).context("nothing was delivered")?;
        let path = folder.join(MANIFEST);
        if delivered.manifest.is_some_and(|written| written.is_intact(fingerprint, &path)) {
            return Ok(());
        }
        let _only_writer = self.store.lock(CacheKey::of("delivery", &folder.to_string_lossy()))?;
        let (text, aside) = (text(delivered)?, folder.join(PARTIAL));
        Scratch::remove(&aside);
        fs_err::create_dir_all(folder)?;
        fs_err::write(&aside, &text)?;
        let written = Written {
            origin: fingerprint,
            digest: Digest::of(text),
            stamp: move_in(&aside, &path)?,
        };
        self.note(name, Delivered { manifest: Some(written), ..delivered.clone() });
        Ok(())
    }

    /// The folders that earlier builds delivered.
    pub fn earlier(&self) -> impl Iterator<Item = (&str, &Delivered)> {
        self.before.iter().map(|(name, delivered)| (name.as_str(), delivered))
    }

    pub fn save(&self) -> Result<()> {
        let changed = self.changed.lock().expect("no panic holds the lock").clone();
        if changed.is_empty() {
            return Ok(());
        }
        let mut all: HashMap<String, Delivered> =
            load_table(&self.path, FORMAT).unwrap_or_default();
        all.extend(changed);
        save_table(&self.path, FORMAT, &all)
    }

    fn note(&self, name: &str, delivered: Delivered) {
        self.changed.lock().expect("no panic holds the lock").insert(name.to_owned(), delivered);
    }
}

impl Delivered {
    /// Whether each file was made from one of these contents.
    pub fn is_made_of(&self, contents: &HashSet<Digest>) -> bool {
        self.files.values().all(|written| contents.contains(&written.origin))
    }
}

impl Written {
    fn is_intact(&self, origin: Digest, path: &Path) -> bool {
        self.origin == origin
            && path.symlink_metadata().is_ok_and(|found| match self.stamp {
                Some(stamp) => Stamp::of(&found) == stamp,
                None => found.is_dir() && origin == Content::folder().digest(),
            })
    }
}

/// Removes files that mlkiln delivered, and the folders that this empties. Gives their number.
pub fn remove_listed(folder: &Path, files: &[TreePath]) -> Result<usize> {
    let mut removed = 0;
    for path in files {
        // What lies behind a link that someone put here is theirs.
        if path.folders().any(|inner| folder.join(inner).is_symlink()) {
            continue;
        }
        match folder.join(path).symlink_metadata() {
            Ok(found) if found.is_dir() => drop(std::fs::remove_dir(folder.join(path))),
            Ok(_) => fs_err::remove_file(folder.join(path)).map(|()| removed += 1)?,
            Err(_) => {}
        }
        path.folders().rev().for_each(|inner| drop(std::fs::remove_dir(folder.join(inner))));
    }
    Ok(removed)
}

/// Renames a finished file into place, and gives a stamp that any later write will change.
///
/// A fresh file's stamp cannot be trusted as it is: a write within the same tick of the kernel's
/// clock would keep it. So the file gets the exact time, to the nanosecond, which no later write is
/// given. A file system that rounds it yields no stamp, and its files are delivered each time.
fn move_in(aside: &Path, destination: &Path) -> Result<Option<Stamp>> {
    let (file, now) = (fs_err::File::open(aside)?, SystemTime::now());
    let marked = file.file().set_modified(now).is_ok();
    fs_err::rename(aside, destination)?;
    let found = file.metadata()?;
    Ok((marked && found.modified()? == now).then(|| Stamp::of(&found)))
}

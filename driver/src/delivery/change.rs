//! Changing many files of a folder in what every observer sees as one step.
//!
//! A stand-in for the folder is made of hard links, and changed out of sight. One rename exchanges
//! the two. Then the folder itself is changed out of sight, and exchanged back. Keeping the stand-in
//! would be simpler, but would strand every shell, server and container that has the folder open.
//!
//! Where that cannot be done (a folder on another mount than `out/`, or a file system without hard
//! links or without the exchange), the folder is changed in place, under a manifest that vouches for
//! no file until the change is over.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Result, anyhow};
use mlkiln_cache::{Scratch, Tree, TreePath};
use mlkiln_plan::MANIFEST;
use mlkiln_plan::manifest::Manifest;

use super::kept;
use super::out_folder::{OutFolder, target_of};
use super::stand_in::{exchange, link_all, link_over, move_over, rescue_new_files};

/// How the name of a staging folder inside a delivered folder starts.
const PARTIAL: &str = ".mlkiln-partial";

/// A change to one delivered folder. Stage its files, [lock](Self::lock), and [commit](Self::commit).
pub struct Change<'a> {
    out: &'a OutFolder,
    /// The folder's path below `out/`.
    name: &'a str,
    /// The folder's real path.
    pub folder: PathBuf,
    /// Holds the new files until they are moved in.
    staging: PathBuf,
    lock: Option<File>,
    /// Each path to write, with its staged file or empty folder.
    added: Vec<(TreePath, PathBuf)>,
}

impl<'a> Change<'a> {
    /// Begins a change after which the folder `name` holds `outputs`.
    pub fn begin(out: &'a OutFolder, name: &'a str, outputs: &Tree) -> Result<Self> {
        let folder = out.locate(name)?;
        if folder.is_file() {
            return Err(in_the_way(&folder));
        }
        if out.is_on_the_mount_of(&folder)? {
            let staging = out.stage()?;
            return Ok(Self { out, name, folder, staging, lock: None, added: Vec::new() });
        }
        let lock = Some(out.lock(name)?);
        let staging = stage_inside(&folder, target_of(name), outputs)?;
        Ok(Self { out, name, folder, staging, lock, added: Vec::new() })
    }

    /// Gives the place where the caller is to make the file or empty folder for `path`.
    pub fn add(&mut self, path: &TreePath) -> PathBuf {
        let staged = self.staging.join(self.added.len().to_string());
        self.added.push((path.clone(), staged.clone()));
        staged
    }

    /// Writes the folder's next manifest, and gives its place.
    pub fn stage_manifest(&self, text: &[u8]) -> Result<PathBuf> {
        let staged = self.staging.join(MANIFEST);
        fs_err::write(&staged, text)?;
        Ok(staged)
    }

    /// Keeps others from changing the folder until this change is dropped.
    pub fn lock(&mut self) -> Result<()> {
        if self.lock.is_none() {
            self.lock = Some(self.out.lock(self.name)?);
        }
        Ok(())
    }

    /// Puts the added files and the staged manifest in place; without one, the folder is left with
    /// no manifest. Of the files that were `delivered` before, those not in `outputs` are removed.
    pub fn commit(mut self, delivered: &[TreePath], outputs: &Tree) -> Result<()> {
        self.lock()?;
        let stale: Vec<_> = delivered.iter().filter(|path| !outputs.contains_key(*path)).collect();
        let stand_in = self.staging.join("stand-in");
        if !self.folder.exists() {
            fs_err::create_dir(&stand_in)?;
            self.apply(&stand_in, &[], |from, to| fs_err::rename(from, to))?;
            fs_err::create_dir_all(self.folder.parent().unwrap_or(&self.folder))?;
            return Ok(fs_err::rename(&stand_in, &self.folder)?);
        }
        let all_ours = || delivered.iter().chain(outputs.keys());
        let stale_staging = leftover_staging(&self.folder, all_ours());
        stale_staging.iter().filter(|path| **path != self.staging).for_each(|path| discard(path));

        if !self.staging.starts_with(&self.folder) && link_all(&self.folder, &stand_in).is_ok() {
            self.apply(&stand_in, &stale, link_over)?;
            if exchange(&stand_in, &self.folder).is_ok() {
                let original = &stand_in;
                self.apply(original, &stale, move_over)?;
                exchange(original, &self.folder)?;
                return rescue_new_files(&stand_in, &self.folder);
            }
        }
        let changing = self.staging.join("changing");
        fs_err::write(&changing, Manifest::changing(target_of(self.name), all_ours()).text()?)?;
        fs_err::rename(changing, self.folder.join(MANIFEST))?;
        self.apply(&self.folder, &stale, |from, to| fs_err::rename(from, to))
    }

    /// Makes the change in `folder`, the manifest last. `put` gives a staged file its new name.
    fn apply(
        &self,
        folder: &Path,
        stale: &[&TreePath],
        put: fn(&Path, &Path) -> io::Result<()>,
    ) -> Result<()> {
        stale.iter().try_for_each(|path| remove(folder, path))?;
        for (path, staged) in &self.added {
            path.folders().try_for_each(|inner| self.make_folder(folder, inner))?;
            if staged.is_dir() {
                self.make_folder(folder, path.as_str())?;
                continue;
            }
            let destination = folder.join(path);
            if is_real_folder(&destination) && std::fs::remove_dir(&destination).is_err() {
                return Err(in_the_way(&self.folder.join(path)));
            }
            put(staged, &destination)?;
        }
        let staged = self.staging.join(MANIFEST);
        let manifest = folder.join(MANIFEST);
        if staged.exists() {
            put(&staged, &manifest)?;
        } else if manifest.exists() {
            fs_err::remove_file(manifest)?;
        }
        Ok(())
    }

    fn make_folder(&self, folder: &Path, inner: &str) -> Result<()> {
        let path = folder.join(inner);
        match fs_err::create_dir(&path) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error.into()),
            Err(_) if !is_real_folder(&path) => Err(in_the_way(&self.folder.join(inner))),
            _ => Ok(()),
        }
    }
}

impl Drop for Change<'_> {
    fn drop(&mut self) {
        Scratch::remove(&self.staging);
    }
}

/// Makes a staging folder in `folder` itself, under a name that no output has. The caller holds the
/// folder's lock.
fn stage_inside(folder: &Path, target: &str, outputs: &Tree) -> Result<PathBuf> {
    fs_err::create_dir_all(folder)?;
    let manifest = folder.join(MANIFEST);
    match File::open(&manifest) {
        // If this process is killed, the next build sees the changed time and tidies the folder.
        Ok(file) => drop(file.set_modified(SystemTime::now())),
        Err(_) => fs_err::write(&manifest, Manifest::changing(target, [].iter()).text()?)?,
    }
    let mut name = PARTIAL.to_owned();
    while folder.join(&name).exists() || outputs.keys().any(|path| path.is_within(&name)) {
        name.push('~');
    }
    fs_err::create_dir(folder.join(&name))?;
    Ok(folder.join(name))
}

/// The staging folders inside `folder`. An output may have such a name too, and is not among them.
fn leftover_staging<'a>(
    folder: &Path,
    outputs: impl Iterator<Item = &'a TreePath>,
) -> Vec<PathBuf> {
    let taken: BTreeSet<_> = outputs.filter_map(|path| path.as_str().split('/').next()).collect();
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let is_staging = |name: &str| name.trim_end_matches('~') == PARTIAL && !taken.contains(name);
    entries
        .filter(|entry| entry.file_name().to_str().is_some_and(is_staging))
        .map(|entry| entry.path())
        .collect()
}

fn in_the_way(path: &Path) -> anyhow::Error {
    anyhow!("{} is in an output's way, and mlkiln did not put it there; move it", path.display())
}

/// Removes a file or a whole folder, if it can.
fn discard(path: &Path) {
    if std::fs::remove_file(path).is_err() {
        Scratch::remove(path);
    }
}

/// Removes a delivered file or empty folder, and the folders that this empties.
fn remove(folder: &Path, path: &TreePath) -> Result<()> {
    // What lies behind a link that someone put here is theirs.
    if path.folders().any(|inner| folder.join(inner).is_symlink()) {
        return Ok(());
    }
    match folder.join(path).symlink_metadata() {
        Ok(found) if found.is_dir() => drop(std::fs::remove_dir(folder.join(path))),
        Ok(_) => fs_err::remove_file(folder.join(path))?,
        Err(_) => {}
    }
    path.folders().rev().for_each(|inner| drop(std::fs::remove_dir(folder.join(inner))));
    Ok(())
}

fn is_real_folder(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| found.is_dir())
}

/// Removes from the folder `name` its manifest and all that this lists, provided that `should_go`
/// holds for the manifest under the folder's lock. Edited files are moved aside. Gives the number of
/// outputs that were listed.
pub fn withdraw(
    out: &OutFolder,
    name: &str,
    should_go: impl Fn(&Manifest) -> bool,
) -> Result<usize> {
    let doomed = || Manifest::in_folder(&out.path.join(name)).filter(&should_go);
    if doomed().is_none() {
        return Ok(0);
    }
    let mut change = Change::begin(out, name, &Tree::new())?;
    change.lock()?;
    let Some(manifest) = doomed() else { return Ok(0) };
    let is_edited = |path: &&TreePath| {
        let is_ours = |found: &_| kept::is_listed(&manifest, path.as_str(), found);
        kept::is_users(&change.folder, path.as_ref(), is_ours)
    };
    let edited = manifest.outputs.keys().filter(is_edited).map(|path| path.as_str().into());
    kept::move_aside(out, name, edited.collect())?;
    let delivered: Vec<_> = manifest.outputs.into_keys().collect();
    let _until_empty_folders_are_gone = change.lock.as_ref().map(File::try_clone).transpose()?;
    change.commit(&delivered, &Tree::new())?;
    for folder in Path::new(name).ancestors().filter(|folder| *folder != Path::new("")) {
        let _ = std::fs::remove_dir(out.path.join(folder));
    }
    Ok(delivered.len())
}

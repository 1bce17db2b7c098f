//! The user's files in a delivered folder: those that a change would destroy are moved aside first.
//!
//! Files that are moved together go to one new folder, `out/.kept/TARGET/NUMBER/`, under their own
//! paths. mlkiln never removes anything from there.

use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use mlkiln_cache::Tree;
use mlkiln_plan::manifest::{Manifest, Output};
use mlkiln_plan::{MANIFEST, OUT};
use walkdir::WalkDir;

use super::out_folder::{OutFolder, target_of};

/// The folder in `out/`. No target's name starts with a dot.
const KEPT: &str = ".kept";

/// How many of the moved files the warning names.
const NAMED_FILES: usize = 3;

/// Whether `folder` has a file or link at `path` whose bytes `is_ours` does not accept.
pub fn is_users(folder: &Path, path: &Path, is_ours: impl Fn(&Output) -> bool) -> bool {
    match folder.join(path).symlink_metadata() {
        Ok(found) if !found.is_dir() && !is_behind_a_link(folder, path) => {
            !(found.is_file() && Output::read(&folder.join(path)).is_ok_and(|it| is_ours(&it)))
        }
        _ => false,
    }
}

/// Whether `manifest` lists `path` with the bytes that were `found`.
pub fn is_listed(manifest: &Manifest, path: &str, found: &Output) -> bool {
    manifest.outputs.get(path).is_some_and(|listed| listed.as_ref() == Some(found))
}

/// The files and links in `folder` that lie in one of the `output_folders`, but are not in `tree`.
pub fn strays(folder: &Path, output_folders: &[String], tree: &Tree) -> Vec<PathBuf> {
    let real = output_folders.iter().filter(|name| !is_behind_a_link(folder, name.as_ref()));
    let walk = |name| WalkDir::new(folder.join(name)).follow_root_links(false).min_depth(1);
    let files = real.flat_map(walk).flatten().filter(|entry| !entry.file_type().is_dir());
    let paths = files.filter_map(|entry| Some(entry.path().strip_prefix(folder).ok()?.to_owned()));
    paths.filter(|path| !path.to_str().is_some_and(|path| tree.contains_key(path))).collect()
}

/// Whether the file in the place of `folder`'s manifest is something else.
pub fn has_foreign_manifest(folder: &Path) -> bool {
    is_users(folder, MANIFEST.as_ref(), |_| Manifest::in_folder(folder).is_some())
}

/// Moves the files at `paths` out of the delivered folder `name`, and says so. The caller holds the
/// folder's lock.
pub fn move_aside(out: &OutFolder, name: &str, mut paths: Vec<PathBuf>) -> Result<()> {
    if paths.is_empty() {
        return Ok(());
    }
    paths.sort();
    paths.dedup();
    let folder = out.path.join(name);
    let place = new_place(out, target_of(name))?;
    let shown = Path::new(OUT).join(place.strip_prefix(&out.path)?);
    for path in &paths {
        move_file(&folder.join(path), &place.join(path)).with_context(|| {
            format!("cannot move your file {OUT}/{name}/{} to {}", path.display(), shown.display())
        })?;
    }
    let mut names: Vec<_> =
        paths.iter().take(NAMED_FILES).map(|it| format!("{OUT}/{name}/{}", it.display())).collect();
    names
        .extend((paths.len() > NAMED_FILES).then(|| format!("{} more", paths.len() - NAMED_FILES)));
    mlkiln_exec::warn(format_args!(
        "edited or added by hand, and so moved to {}/ and kept there: {}",
        shown.display(),
        names.join(", ")
    ));
    Ok(())
}

/// Removes the folders that moving `paths` has emptied, except those that are outputs in `tree`.
pub fn remove_emptied_folders(folder: &Path, paths: &[PathBuf], tree: &Tree) {
    for path in paths {
        let is_spare = |inner: &&Path| {
            *inner != Path::new("") && !inner.to_str().is_some_and(|it| tree.contains_key(it))
        };
        let mut folders = path.ancestors().skip(1).take_while(is_spare);
        let _ = folders.try_for_each(|inner| std::fs::remove_dir(folder.join(inner)));
    }
}

/// Makes an empty folder for files of `target`. It is private, as their own folder may have been.
fn new_place(out: &OutFolder, target: &str) -> Result<PathBuf> {
    let parent = out.path.join(KEPT).join(target);
    fs_err::create_dir_all(&parent)?;
    let numbers = fs_err::read_dir(&parent)?.flatten();
    let numbers = numbers.filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok());
    let place = parent.join((u64::from(numbers.max().unwrap_or_default()) + 1).to_string());
    let made = std::fs::DirBuilder::new().mode(0o700).create(&place);
    made.with_context(|| format!("cannot create {}", place.display()))?;
    Ok(place)
}

fn move_file(from: &Path, to: &Path) -> Result<()> {
    fs_err::create_dir_all(to.parent().unwrap_or(to))?;
    match fs_err::rename(from, to) {
        Err(error) if error.kind() == ErrorKind::CrossesDevices => {}
        other => return Ok(other?),
    }
    if from.is_symlink() {
        std::os::unix::fs::symlink(fs_err::read_link(from)?, to)?;
    } else {
        ensure!(from.is_file(), "it is a pipe, socket or device; remove it");
        fs_err::copy(from, to)?;
        fs_err::File::open(to)?.sync_all()?;
    }
    Ok(fs_err::remove_file(from)?)
}

/// Whether a link in `folder` leads to `path`. No change reaches what lies behind one.
fn is_behind_a_link(folder: &Path, path: &Path) -> bool {
    let mut inner = path.ancestors().skip(1).filter(|inner| *inner != Path::new(""));
    inner.any(|inner| folder.join(inner).is_symlink())
}

//! A project as a git revision has it, made without copying what has not changed.
//!
//! The files that differ are written by git. Everything else is a link into the working tree, so
//! weights that git ignores are there, and a large file that has been hashed is not hashed again.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use anyhow::Result;
use fs_err::os::unix::fs::symlink;
use mlkiln_cache::Scratch;
use mlkiln_plan::OUT;

use crate::git::{Changes, Revision};

/// How many folders above the repository are mirrored too, for paths such as `../weights`.
const FOLDERS_ABOVE: usize = 2;

const LOCK_FILE: &str = "Build.lock";

/// Whether a checkout has the files that git neither tracks nor ignores.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Untracked {
    LeftOut,
    /// All but TOML files, which would add targets that the revision does not have.
    Kept,
}

/// Makes the checkout in `scratch`, and gives the folder that stands for the project's `root`.
pub(super) fn check_out(
    revision: &Revision,
    changes: &Changes,
    untracked: Untracked,
    root: &Path,
    scratch: &Scratch,
) -> Result<PathBuf> {
    let top = &revision.top;
    let outermost = top.ancestors().take(FOLDERS_ABOVE + 1).last().unwrap_or(top);
    let mirror = scratch.fresh_path();
    let mirrored = |path: &Path| mirror.join(path.strip_prefix(outermost).unwrap_or(path));
    let written: BTreeSet<_> = changes.changed.union(&changes.links).collect();
    fs_err::create_dir_all(mirrored(top))?;
    revision.write(written.iter().copied(), &mirrored(top), &scratch.fresh_path())?;

    let out = root.join(OUT);
    let is_left_out = |file: &&PathBuf| {
        untracked == Untracked::LeftOut || file.extension().is_some_and(|end| end == "toml")
    };
    let absent = changes.added.iter().chain(changes.untracked.iter().filter(is_left_out));
    let mut unlinked: HashSet<_> = absent.chain(written).map(|file| top.join(file)).collect();
    unlinked.retain(|file| !file.starts_with(&out));
    // A folder input knows the lock file by its place, so this one must be no link.
    let lock = root.join(LOCK_FILE);
    let is_unchanged = !changes.changed.iter().chain(&changes.added).any(|it| top.join(it) == lock);
    unlinked.extend([lock.clone(), out.clone()]);

    let folders = unlinked.iter().flat_map(|file| file.ancestors().skip(1));
    let folders: HashSet<_> = folders.filter(|folder| folder.starts_with(outermost)).collect();
    for folder in &folders {
        // What is a folder today may have been a file or a link.
        let is_replaced = folder
            .ancestors()
            .any(|above| mirrored(above).symlink_metadata().is_ok_and(|found| !found.is_dir()));
        let entries = folder.read_dir().into_iter().flatten().flatten().filter(|_| !is_replaced);
        for entry in entries.map(|entry| entry.path()) {
            if !unlinked.contains(&entry) && !folders.contains(entry.as_path()) {
                fs_err::create_dir_all(mirrored(folder))?;
                symlink(&entry, mirrored(&entry))?;
            }
        }
    }
    fs_err::create_dir_all(mirrored(root))?;
    if is_unchanged && lock.is_file() && !mirrored(&lock).exists() {
        fs_err::copy(&lock, mirrored(&lock))?;
    }
    // With one `out/` on both sides, a link into it leads to the same target on both.
    if mirrored(&out).symlink_metadata().is_err() {
        symlink(&out, mirrored(&out))?;
    }
    Ok(mirrored(root))
}

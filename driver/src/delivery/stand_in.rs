//! A stand-in for a folder: hard links to its files, which can take its place for a moment.

use std::io;
use std::path::Path;

use anyhow::Result;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use walkdir::WalkDir;

/// Makes `copy` a folder with the same files as `folder`, without copying their bytes.
pub fn link_all(folder: &Path, copy: &Path) -> Result<()> {
    let mut modes = Vec::new();
    for entry in WalkDir::new(folder) {
        let entry = entry?;
        let to = copy.join(entry.path().strip_prefix(folder)?);
        if entry.file_type().is_dir() {
            std::fs::create_dir(&to)?;
            modes.push((to, entry.path().metadata()?.permissions()));
        } else {
            std::fs::hard_link(entry.path(), to)?;
        }
    }
    Ok(modes.into_iter().rev().try_for_each(|(path, mode)| std::fs::set_permissions(path, mode))?)
}

/// Moves to `folder` what somebody saved in `stand_in` while that had the folder's name.
pub fn rescue_new_files(stand_in: &Path, folder: &Path) -> Result<()> {
    let modified = |path: &Path| path.symlink_metadata().and_then(|found| found.modified()).ok();
    for entry in WalkDir::new(stand_in) {
        let entry = entry?;
        let home = folder.join(entry.path().strip_prefix(stand_in)?);
        if !entry.file_type().is_dir() && modified(entry.path()) > modified(&home) {
            fs_err::create_dir_all(home.parent().unwrap_or(folder))?;
            fs_err::rename(entry.path(), home)?;
        }
    }
    Ok(())
}

/// Gives `file` the further name `destination`, in place of any file with that name.
pub fn link_over(file: &Path, destination: &Path) -> io::Result<()> {
    let _ = std::fs::remove_file(destination);
    fs_err::hard_link(file, destination)
}

/// Moves `file` to `destination` in one step. A file that was there is left under the name `file`:
/// ext4 makes a rename that replaces a file wait for the disk, about a second for each gigabyte.
pub fn move_over(file: &Path, destination: &Path) -> io::Result<()> {
    if destination.symlink_metadata().is_ok_and(|found| found.is_file()) {
        exchange(file, destination)
    } else {
        fs_err::rename(file, destination)
    }
}

/// Swaps the names of two folders or files in one step.
pub fn exchange(a: &Path, b: &Path) -> io::Result<()> {
    Ok(renameat_with(CWD, a, CWD, b, RenameFlags::EXCHANGE)?)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_file_saved_in_the_stand_in_reaches_the_folder() {
        let temp = tempfile::tempdir().unwrap();
        let folder = temp.path().join("folder");
        let stand_in = temp.path().join("stand-in");
        fs::create_dir(&folder).unwrap();
        let old = fs::File::create(folder.join("replaced")).unwrap();
        old.set_modified(std::time::UNIX_EPOCH).unwrap();
        link_all(&folder, &stand_in).unwrap();
        for name in ["replaced", "inner/new"] {
            mlkiln_cache::write_atomically(&stand_in.join(name), b"saved").unwrap();
        }
        rescue_new_files(&stand_in, &folder).unwrap();
        for name in ["replaced", "inner/new"] {
            assert_eq!(fs::read(folder.join(name)).unwrap(), b"saved");
        }
    }
}

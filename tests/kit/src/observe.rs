//! Looking at what a run left behind.

use std::fs;
use std::path::{Path, PathBuf};

/// Every file below `folder`, sorted.
pub fn files_below(folder: &Path) -> Vec<PathBuf> {
    let (mut files, mut folders) = (Vec::new(), vec![folder.to_owned()]);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let is_folder = entry.file_type().is_ok_and(|kind| kind.is_dir());
            if is_folder { &mut folders } else { &mut files }.push(entry.path());
        }
    }
    files.sort();
    files
}

/// The live processes whose working folder is, or was, below `folder`.
pub fn processes_in(folder: &Path) -> Vec<PathBuf> {
    let processes =
        fs::read_dir("/proc").expect("/proc is mounted").flatten().map(|entry| entry.path());
    processes
        .filter(|process| process.join("cwd").read_link().is_ok_and(|cwd| cwd.starts_with(folder)))
        .collect()
}

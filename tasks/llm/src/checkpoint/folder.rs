//! A checkpoint in a local folder, whose files may be links, as in the hub's cache.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use mlkiln_cache::Files;
use mlkiln_checkpoint::runtime_files;

use super::Checkpoint;

/// The names at the top level of `folder`.
pub fn file_names(folder: &Path) -> Result<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    for entry in fs_err::read_dir(folder)? {
        names.extend(entry?.file_name().into_string());
    }
    Ok(names)
}

impl Checkpoint {
    /// Opens `folder`, calling it `name` in messages.
    pub fn open_folder(folder: &Path, name: &str, files: &Files) -> Result<Self> {
        let mut names = file_names(folder)?;
        names.retain(|name| !folder.join(name).is_dir());
        let name = name.trim_end_matches('/').to_owned();
        let (mut checkpoint, code) = Self::index(name, names, files, |file| Ok(folder.join(file)))?;
        checkpoint.config_files = files.tree(folder, |path| {
            let below = path.strip_prefix(folder).unwrap_or(path).to_string_lossy();
            match path.is_dir() {
                true => runtime_files::FOLDERS.contains(&&*below),
                false => runtime_files::is_needed(&below) || code.contains(&*below),
            }
        })?;
        Ok(checkpoint)
    }
}

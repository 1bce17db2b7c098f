//! A checkpoint in a local folder, whose files may be links, as in the hub's cache.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use mlkiln_cache::Files;

use super::{Checkpoint, shards};

/// Files of a project, which are not the model's even when they lie in its folder.
const PROJECT_FILES: &[&str] = &["Build.toml", "Build.lock"];

impl Checkpoint {
    /// Opens `folder`, calling it `name` in messages. Nothing in `foreign`, such as the folder of
    /// outputs, counts as part of the model.
    pub fn open_folder(
        folder: &Path,
        name: &str,
        files: &Files,
        foreign: &[PathBuf],
    ) -> Result<Self> {
        let mut names = BTreeSet::new();
        for entry in fs_err::read_dir(folder)? {
            names.extend(entry?.file_name().into_string());
        }
        let name = name.trim_end_matches('/').to_owned();
        let mut checkpoint = Self::index(name, names, files, |file| Ok(folder.join(file)))?;

        let identity = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
        let foreign: Vec<_> = foreign.iter().filter_map(|path| identity(path)).collect();
        checkpoint.config_files = files.tree(folder, |path| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            shards::is_config(&name)
                && !PROJECT_FILES.contains(&&*name)
                && !identity(path).is_some_and(|id| foreign.contains(&id))
                // The folder of another project, or a cache.
                && !["Build.toml", "CACHEDIR.TAG"].iter().any(|mark| path.join(mark).exists())
        })?;
        Ok(checkpoint)
    }
}

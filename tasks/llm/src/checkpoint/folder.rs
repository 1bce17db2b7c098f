//! A checkpoint in a local folder, whose files may be links, as in the hub's cache.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use mlkiln_cache::Files;
use mlkiln_checkpoint::shards;
use mlkiln_plan::MANIFEST;

use super::Checkpoint;

/// A folder that holds one of these is a project, a target's outputs or a cache.
const FOREIGN_MARKS: &[&str] = &["Build.toml", MANIFEST, "CACHEDIR.TAG"];

/// Parts of the names under which transformers saves a model's files.
const MODEL_FILES: &[&str] = &[
    "config.json",
    "configuration.json",
    "token",
    "vocab",
    "merges",
    "chat_template",
    ".model",
    "README",
    "LICENSE",
];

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
        // A project's folder also holds reports and logs, which change with every build.
        let is_project = names.contains("Build.toml");
        let name = name.trim_end_matches('/').to_owned();
        let mut checkpoint = Self::index(name, names, files, |file| Ok(folder.join(file)))?;

        let identity = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
        let foreign: Vec<_> = foreign.iter().filter_map(|path| identity(path)).collect();
        checkpoint.config_files = files.tree(folder, |path| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let known = || {
                path.parent() != Some(folder) || MODEL_FILES.iter().any(|part| name.contains(part))
            };
            shards::is_config(&name)
                && (!is_project || known())
                && !identity(path).is_some_and(|id| foreign.contains(&id))
                && !FOREIGN_MARKS.iter().any(|mark| path.join(mark).exists())
        })?;
        Ok(checkpoint)
    }
}

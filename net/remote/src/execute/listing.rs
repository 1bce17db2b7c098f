//! The files of a folder under the digests by which a farm knows them.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Result;
use mlkiln_cache::TreePath;
use serde::{Deserialize, Serialize};

use crate::proto::Digest;

/// What a folder holds: each file, and each folder as `None`.
#[derive(Serialize, Deserialize)]
pub struct Listing(pub Vec<(TreePath, Option<(Digest, bool)>)>);

impl Listing {
    /// Hashes all below `root`, following links.
    pub fn of(root: &Path) -> Result<Self> {
        let walk = walkdir::WalkDir::new(root).follow_links(true).min_depth(1).sort_by_file_name();
        let mut entries = Vec::new();
        for entry in walk {
            mlkiln_exec::check_interrupt()?;
            let path = entry?.into_path();
            let file = if path.is_dir() { None } else { Some(describe(&path)?) };
            entries.push((TreePath::below(root, &path)?, file));
        }
        Ok(Self(entries))
    }
}

/// A file's digest, and whether it can be run.
pub fn describe(path: &Path) -> Result<(Digest, bool)> {
    let file = fs_err::File::open(path)?;
    let executable = file.metadata()?.permissions().mode() & 0o100 != 0;
    Ok((Digest::of_reader(file)?, executable))
}

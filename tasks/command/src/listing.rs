//! What a folder or a glob among a task's inputs holds. It is read once, for all tasks that name it.
//!
//! Links are followed. `out/`, the cache and Build.lock are left out however they are reached,
//! since they change with each build, and so is a `.git` that the input does not name. A link into a
//! target's folder is noted and not followed.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use mlkiln_cache::{Digest, Source, TreePath};
use mlkiln_plan::{GITIGNORE, OUT, Place, Planner};

use crate::outputs::Mount;
use crate::pattern::Pattern;

/// How Emacs names the link to nothing that marks a file as being edited.
const EDITOR_LOCK: &str = ".#";

/// Files by their paths below the listing's base. `None` is an empty folder.
pub(crate) type FileMap = BTreeMap<TreePath, Option<Source>>;

pub(crate) struct Listing {
    pub(crate) files: FileMap,
    /// The digest of the paths, contents and modes of `files`.
    pub(crate) digest: Digest,
    /// The links that lead into targets' folders.
    pub(crate) mounts: Vec<Mount>,
    /// The name of a missing target whose leftover folder was reached.
    pub(crate) leftover: Option<String>,
}

impl Listing {
    /// Lists what lies below `folder`, but for the paths in `left_out`. All paths are relative to
    /// `base`, and `folder` is empty for that itself.
    pub(crate) fn read(
        planner: &Planner,
        base: &Path,
        folder: &str,
        pattern: Option<&Pattern>,
        left_out: &[&str],
    ) -> Result<Self> {
        let cache = planner.store().folder();
        let mut walk = Walk {
            planner,
            base,
            pattern,
            left_out,
            cache: cache.canonicalize().unwrap_or_else(|_| cache.to_owned()),
            lock_file: planner.root().join("Build.lock"),
            gitignore: planner.root().join(OUT).join(GITIGNORE).canonicalize().ok(),
            open_folders: Vec::new(),
            files: FileMap::new(),
            mounts: Vec::new(),
            leftover: None,
        };
        let path = base.join(folder);
        if path.is_dir() {
            let is_out = matches!(planner.file().place_at(&path), Place::Out);
            walk.folder(folder, fs_err::canonicalize(&path)?)?;
            // Builds come and go in out/, and only what the user put there counts.
            if is_out && !walk.files.is_empty() {
                walk.leftover = None;
            }
        }
        let Walk { files, mounts, leftover, .. } = walk;
        let digests =
            files.iter().map(|(path, file)| (path, file.as_ref().map(Source::digest_with_mode)));
        let digest = Digest::of_value("listing", &digests.collect::<Vec<_>>());
        Ok(Self { files, digest, mounts, leftover })
    }
}

struct Walk<'a> {
    planner: &'a Planner,
    base: &'a Path,
    pattern: Option<&'a Pattern>,
    left_out: &'a [&'a str],
    /// The cache's folder, without links.
    cache: PathBuf,
    lock_file: PathBuf,
    /// The real path of `out/.gitignore`.
    gitignore: Option<PathBuf>,
    /// The real paths of the folders that are being listed, outermost first.
    open_folders: Vec<PathBuf>,
    files: FileMap,
    mounts: Vec<Mount>,
    leftover: Option<String>,
}

impl Walk<'_> {
    /// Adds the folder that the project calls `path`, and that lies at `real`.
    fn folder(&mut self, path: &str, real: PathBuf) -> Result<()> {
        ensure!(
            !self.open_folders.contains(&real),
            "the link `{path}` leads back to a folder that holds it, which makes a loop; remove it, or name narrower inputs"
        );
        let count_before = self.files.len();
        let mut names = Vec::new();
        for entry in fs_err::read_dir(&real)? {
            names.push(entry?.file_name());
        }
        names.sort_unstable();
        self.open_folders.push(real.clone());
        for name in names {
            let separator = if path.is_empty() { "" } else { "/" };
            let inner = format!("{path}{separator}{}", name.to_string_lossy());
            let is_git = name == ".git" && !self.pattern.is_some_and(|glob| glob.names(".git"));
            if is_git || self.left_out.contains(&inner.as_str()) {
                continue;
            }
            if self.pattern.is_none_or(|pattern| pattern.may_reach(&inner)) {
                ensure!(
                    name.to_str().is_some() || !self.takes(&inner),
                    "the name of {inner:?} is not UTF-8; rename it"
                );
                self.entry(inner, &real.join(name))?;
            }
        }
        self.open_folders.pop();
        if self.files.len() == count_before && !path.is_empty() && self.takes(path) {
            self.files.insert(TreePath::new(path)?, None);
        }
        Ok(())
    }

    /// Adds the entry of a folder that the project calls `path`, and that lies at `entry`.
    fn entry(&mut self, path: String, entry: &Path) -> Result<()> {
        match self.planner.file().place_at(entry) {
            Place::Out => {}
            Place::Leftover { name } => drop(self.leftover.get_or_insert(name)),
            Place::Output { target, inside } => {
                self.mounts.push(Mount { at: TreePath::new(path)?, target, inside });
            }
            Place::Ordinary { real, .. } if self.is_mlkilns(&real) => {}
            Place::Ordinary { real, metadata } => {
                match metadata.map_or_else(|| entry.metadata(), Ok) {
                    Ok(found) if found.is_dir() => self.folder(&path, real)?,
                    _ if !self.takes(&path) => {}
                    Err(error) if error.kind() == ErrorKind::NotFound && entry.is_symlink() => {
                        if !path
                            .rsplit('/')
                            .next()
                            .is_some_and(|name| name.starts_with(EDITOR_LOCK))
                        {
                            bail!(
                                "`{path}` is a link to nothing: {} does not exist; mend or remove the link, or name narrower inputs",
                                real.display()
                            );
                        }
                    }
                    found => {
                        let found = found.with_context(|| format!("cannot read `{path}`"))?;
                        let file = self.base.join(&path);
                        let source = self.planner.files().file_with(file, &found)?;
                        self.files.insert(TreePath::new(path)?, Some(source));
                    }
                }
            }
        }
        Ok(())
    }

    fn takes(&self, path: &str) -> bool {
        self.pattern.is_none_or(|pattern| pattern.matches(path))
    }

    fn is_mlkilns(&self, real: &Path) -> bool {
        let in_cache = |path: &Path| path.starts_with(&self.cache);
        real == self.lock_file
            || self.gitignore.as_deref() == Some(real)
            || (in_cache(real) && !in_cache(self.planner.root()))
    }
}

//! Opening a project, and planning what a command line names.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use mlkiln_cache::{Store, user_dir};
use mlkiln_graph::History;
use mlkiln_plan::{BuildFile, Lock, LockMode, Planner};
use mlkiln_remote::Remotes;

use crate::cli::Global;
use crate::grammar::GRAMMAR;

/// A Build.toml with its cache, lock file and history.
pub struct Project {
    pub planner: Planner,
    pub history: History,
    pub remotes: Remotes,
    /// Where this project's indexes are kept, in the cache.
    pub state: PathBuf,
}

/// The folder of the Build.toml.
pub fn find(global: &Global) -> Result<PathBuf> {
    Ok(BuildFile::find(global.directory.as_deref().unwrap_or(Path::new(".")))?)
}

/// Finds and reads the Build.toml.
pub fn load(global: &Global) -> Result<BuildFile> {
    BuildFile::load(&find(global)?, GRAMMAR, &global.overrides)
}

/// Reads the Build.toml for a command that also works outside a project.
pub fn load_if_any(global: &Global) -> Option<Result<BuildFile>> {
    (global.directory.is_some() || BuildFile::find(Path::new(".")).is_ok()).then(|| load(global))
}

/// Opens the cache.
pub fn open_store() -> Result<Store> {
    let folder = user_dir("MLKILN_CACHE_DIR", "cache")?;
    let store = Store::open(&folder)?;
    if store.is_read_only() {
        let (asked, used) = (folder.display(), store.folder().display());
        mlkiln_exec::warn(format_args!("the cache {asked} is read-only; new results go to {used}"));
    }
    Ok(store)
}

impl Project {
    /// Opens the project that the command line points to.
    pub fn open(global: &Global) -> Result<Self> {
        Self::open_with(global, false)
    }

    /// The same, with `link = false` in every target if `no_link` is set.
    pub fn open_with(global: &Global, no_link: bool) -> Result<Self> {
        let mut file = load(global)?;
        if no_link {
            file.turn_off("link");
        }
        Self::new(global, file, if global.locked { LockMode::Locked } else { LockMode::Extend })
    }

    /// Opens the project that `file` describes.
    pub fn new(global: &Global, file: BuildFile, mode: LockMode) -> Result<Self> {
        let (store, lock) = (open_store()?, Lock::load(file.root(), mode)?);
        let state = store.project_folder(file.root());
        Ok(Self {
            history: History::in_folder(&state),
            remotes: Remotes::connect(&file, &global.remote.choices(), &store)?,
            planner: Planner::new(file, store, lock),
            state,
        })
    }

    pub fn store(&self) -> &Store {
        self.planner.store()
    }

    pub fn name_of(&self, target: usize) -> &str {
        self.planner.file().targets()[target].name()
    }

    /// Plans `targets`, and fails with the first that cannot be.
    pub fn plan_all(&mut self, targets: &[usize]) -> Result<()> {
        match self.planner.plan(targets)?.into_iter().next() {
            Some((target, error)) => {
                bail!(error.context(format!("cannot build `{}`", self.name_of(target))))
            }
            None => Ok(()),
        }
    }

    /// Writes down the file digests. Failing to is no error: they only save time.
    pub fn remember_digests(&self) {
        if let Err(error) = self.planner.files().save() {
            mlkiln_exec::detail("Ignoring", format_args!("{error:#}"));
        }
    }
}

//! A project: its Build.toml, cache, lock file, history and remotes.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail};
use mlkiln_cache::{Scratch, Store, user_dir};
use mlkiln_graph::{History, NodeRef, Outcome};
use mlkiln_plan::{BuildFile, Grammar, Lock, LockMode, Planner};
use mlkiln_remote::{Choices, Remotes};

/// Which project to open, and how.
pub struct ProjectOptions<'a> {
    /// All that its Build.toml may hold.
    pub grammar: Grammar,
    /// Build.toml is looked for in this folder and above it.
    pub directory: &'a Path,
    /// Settings that override Build.toml's, each as `KEY=VALUE` or `TARGET.KEY=VALUE`.
    pub overrides: &'a [String],
    /// Whether Build.lock may change.
    pub lock_mode: LockMode,
    /// The remotes to use besides, or instead of, those in Build.toml.
    pub remotes: Choices,
}

impl ProjectOptions<'_> {
    /// Finds and reads the Build.toml.
    pub fn load_build_file(&self) -> Result<BuildFile> {
        BuildFile::open(self.directory, self.grammar, self.overrides)
    }
}

/// What a command leaves out of a project.
#[derive(Default)]
pub struct Narrowing {
    /// Sets `link = false` in every target.
    pub no_link: bool,
    /// The targets and patterns that are not selected, whatever else is named.
    pub exclude: Vec<String>,
}

/// An open project.
pub struct Project {
    /// Holds Build.toml, Build.lock, the cache and the graph.
    pub planner: Arc<Planner>,
    /// What earlier builds did.
    pub history: History,
    /// The shared cache and the executor.
    pub remotes: Remotes,
    /// The folder in the cache that holds this project's indexes.
    pub state: PathBuf,
}

/// The folder of the cache.
pub(crate) fn cache_folder() -> Result<PathBuf> {
    user_dir("MLKILN_CACHE_DIR", "cache")
}

/// Opens the cache.
pub fn open_store() -> Result<Store> {
    let folder = cache_folder()?;
    let store = Store::open(&folder)?;
    if store.is_read_only() {
        let (asked, used) = (folder.display(), store.folder().display());
        mlkiln_exec::warn(format_args!("the cache {asked} is read-only; new results go to {used}"));
    }
    Ok(store)
}

impl Project {
    /// Opens the project that `options` point to.
    pub fn open<'a>(options: impl Into<ProjectOptions<'a>>) -> Result<Self> {
        Self::open_with(options, &Narrowing::default())
    }

    /// Opens the project that `options` point to, as a command's own flags narrow it.
    pub fn open_with<'a>(
        options: impl Into<ProjectOptions<'a>>,
        narrowing: &Narrowing,
    ) -> Result<Self> {
        let options = options.into();
        let mut file = options.load_build_file()?;
        if narrowing.no_link {
            file.turn_off("link");
        }
        file.exclude(&narrowing.exclude)?;
        let mode = options.lock_mode;
        Self::new(options, file, mode)
    }

    /// Opens the project that `file` describes, with the remotes of `options`.
    pub fn new<'a>(
        options: impl Into<ProjectOptions<'a>>,
        file: BuildFile,
        mode: LockMode,
    ) -> Result<Self> {
        let store = open_store()?;
        let lock = Lock::load(file.root(), mode)?;
        let state = store.project_folder(file.root());
        Ok(Self {
            history: History::in_folder(&state),
            remotes: Remotes::connect(&file, &options.into().remotes, &store)?,
            planner: Planner::new(file, store, lock),
            state,
        })
    }

    /// Closes the project just before the process ends, which frees a large graph much faster than
    /// dropping it would.
    pub fn close_for_exit(self) {
        drop(self.remotes);
        Scratch::remove(self.planner.store().scratch().path());
        std::mem::forget(self.planner);
    }

    /// For a command that builds nothing: no result is uploaded, and none of the shared cache is
    /// left here without its files.
    pub fn only_look(&self) {
        self.remotes.stop_uploads();
        self.store().only_look();
    }

    /// The cache.
    pub fn store(&self) -> &Store {
        self.planner.store()
    }

    /// The name of the target with this index.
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

    /// The node that must finish before the graph holds all pieces of a planned target, if any.
    pub(crate) fn pieces_after(&self, target: usize) -> Option<NodeRef> {
        self.planner.plan_of(target)?.pieces_after
    }

    /// Those of `targets` whose pieces are still unknown after `search`, a run that looked for them.
    pub fn with_unknown_pieces(&self, targets: &[usize], search: &Outcome) -> Vec<usize> {
        let is_unknown = |&target: &usize| {
            self.pieces_after(target).is_some_and(|node| !search.reached.contains_key(&node))
        };
        targets.iter().copied().filter(is_unknown).collect()
    }

    /// Writes down the file digests. Failing to is no error: they only save time.
    pub fn remember_digests(&self) {
        if let Err(error) = self.planner.files().save() {
            mlkiln_exec::detail("Ignoring", format_args!("{error:#}"));
        }
    }
}

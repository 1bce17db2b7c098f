//! Finding the project that the command line points to.

use std::path::Path;

use anyhow::{Result, bail};
use mlkiln_driver::project::ProjectOptions;
pub use mlkiln_driver::project::{Project, open_store};
use mlkiln_plan::{BuildFile, LockMode, Problem};

use crate::cli::Global;
use crate::grammar::GRAMMAR;

impl<'a> From<&'a Global> for ProjectOptions<'a> {
    fn from(global: &'a Global) -> Self {
        Self {
            grammar: GRAMMAR,
            directory: global.directory.as_deref().unwrap_or(Path::new(".")),
            overrides: &global.overrides,
            lock_mode: if global.locked { LockMode::Locked } else { LockMode::Extend },
            remotes: global.remote.choices(),
        }
    }
}

/// Finds and reads the Build.toml.
pub fn load(global: &Global) -> Result<BuildFile> {
    ProjectOptions::from(global).load_build_file()
}

/// Reads the Build.toml for a command that also works outside a project.
pub fn load_if_any(global: &Global) -> Option<Result<BuildFile>> {
    (global.directory.is_some() || BuildFile::find(Path::new(".")).is_ok()).then(|| load(global))
}

/// A Build.toml with nothing in it, for remotes that only flags and variables name.
pub fn blank() -> Result<BuildFile> {
    BuildFile::from_text(Path::new("."), "", "", GRAMMAR)
}

/// Refuses a `path` that names targets. It follows a `flag` whose file is optional, so the user has
/// most likely put the targets last.
pub fn refuse_target_as_file(file: &BuildFile, flag: &str, path: &Path) -> Result<()> {
    match path.to_str().filter(|word| file.select(&[word]).is_ok()) {
        Some(word) => {
            let problem =
                Problem::new(format_args!("{flag} takes a file, and `{word}` is a target"));
            bail!(problem.help(format_args!("put the targets before {flag}, or write ./{word}")))
        }
        None => Ok(()),
    }
}

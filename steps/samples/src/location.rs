//! A path that the user gave, in Build.toml or on the command line.

use std::fmt::Display;
use std::path::Path;

use anyhow::{Result, bail};
use mlkiln_graph::Input;
use mlkiln_plan::{Place, Planner, Problem, Settings};

/// A path, with where a mistake in it is to be shown.
pub struct Location<'a> {
    pub(crate) settings: &'a Settings,
    pub(crate) key: &'a str,
    /// The path as the planner takes it.
    pub(crate) path: String,
    /// The path as the user typed it.
    pub(crate) written: String,
    is_flag: bool,
}

impl<'a> Location<'a> {
    /// The value of `key`, if it is set.
    pub fn of_key(settings: &'a Settings, key: &'a str) -> Option<Self> {
        let written = settings.text(key)?.to_owned();
        Some(Self { settings, key, path: written.clone(), written, is_flag: false })
    }

    /// The value of a flag that applies to the target `settings`. It starts from `folder`.
    pub fn of_flag(settings: &'a Settings, key: &'a str, folder: &Path, given: &Path) -> Self {
        let path = folder.join(given).to_string_lossy().into_owned();
        Self { settings, key, path, written: given.display().to_string(), is_flag: true }
    }

    pub(crate) fn problem(&self, message: impl Display) -> Problem {
        match self.is_flag {
            true => Problem::new(message),
            false => self.settings.problem(self.key, message),
        }
    }

    /// Whether it lies among another target's outputs.
    pub(crate) fn is_built(&self, planner: &Planner) -> bool {
        !matches!(planner.place_of(&self.path), Place::Ordinary { .. })
    }

    /// The file, or the file or folder among another target's outputs.
    pub fn input(&self, planner: &Planner) -> Result<Input> {
        if self.is_flag
            && !self.is_built(planner)
            && let Err(error) = Path::new(&self.path).metadata()
        {
            bail!(Problem::new(format_args!("cannot read `{}`: {error}", self.written)));
        }
        planner.input(self.settings, self.key, self.path.trim_end_matches('/'))
    }
}

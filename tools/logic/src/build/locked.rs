//! The versions in Cargo.lock of the outside crates that one of ours uses.
//!
//! Indirect dependencies count only if `logic.toml` names them. Which of them a lock file lists
//! depends on the features that the whole workspace turns on, so a package would list fewer.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::Deserialize;

#[derive(Deserialize)]
struct LockFile {
    package: Vec<Package>,
}

#[derive(Deserialize)]
struct Package {
    name: String,
    version: String,
    /// `NAME`, or `NAME VERSION` if the file has several versions of it.
    #[serde(default)]
    dependencies: Vec<String>,
}

/// A lock file, seen from one package in it.
pub(super) struct Locked {
    outside: Vec<Package>,
    dependencies: Vec<String>,
}

impl Locked {
    /// The workspace's lock file in a checkout, and the crate's own in a package.
    pub(super) fn file_for(folder: &Path) -> Result<PathBuf> {
        let mut places = folder.ancestors().map(|folder| folder.join("Cargo.lock"));
        places.find(|path| path.is_file()).context("there is no Cargo.lock")
    }

    pub(super) fn read(folder: &Path, package: &str) -> Result<Self> {
        let file: LockFile = toml::from_str(&fs::read_to_string(Self::file_for(folder)?)?)?;
        let (ours, outside): (Vec<_>, _) =
            file.package.into_iter().partition(|entry| entry.name.starts_with("mlkiln"));
        let own = ours.into_iter().find(|entry| entry.name == package);
        let own = own.with_context(|| format!("Cargo.lock does not list {package}"))?;
        Ok(Self { outside, dependencies: own.dependencies })
    }

    /// `NAME VERSION` of the direct dependency that Rust code calls `identifier`, if there is one.
    pub(super) fn direct(&self, identifier: &str) -> Option<String> {
        let named = self.outside.iter().filter(|entry| entry.name.replace('-', "_") == identifier);
        named.map(|entry| (&entry.name, entry.label())).find_map(|(name, label)| {
            self.dependencies.iter().any(|used| used == name || *used == label).then_some(label)
        })
    }

    /// `NAME VERSION` of the crate `name`, however it is reached.
    pub(super) fn indirect(&self, name: &str) -> Result<String> {
        match self.outside.iter().filter(|entry| entry.name == name).collect::<Vec<_>>()[..] {
            [only] => Ok(only.label()),
            _ => bail!("Cargo.lock must have exactly one version of {name}"),
        }
    }
}

impl Package {
    fn label(&self) -> String {
        format!("{} {}", self.name, self.version)
    }
}

//! Build.lock: what names such as "main" or a version stood for when they were first resolved.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::problem::Problem;
use crate::span::Document;

pub(crate) const FILE_NAME: &str = "Build.lock";
const VERSION: u32 = 1;
const HEADER: &str = "# Written by mlkiln. Commit it; `mlkiln update` renews it.\n";

/// Whether the lock file may change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockMode {
    /// What is not pinned yet is resolved and added.
    Extend,
    /// `--locked`: what is not pinned is an error.
    Locked,
    /// Like `Extend`, but there is no file to read or write.
    InMemory,
}

type Sections = BTreeMap<String, BTreeMap<String, toml::Value>>;

#[derive(Serialize, Deserialize)]
struct Contents {
    version: u32,
    #[serde(flatten)]
    sections: Sections,
}

#[derive(Default)]
struct State {
    sections: Sections,
    /// What to apply to the file, which another build may have extended meanwhile.
    edits: Vec<(String, String, Option<toml::Value>)>,
}

/// A project's pins, as `[SECTION."NAME"]` tables.
pub struct Lock {
    path: PathBuf,
    mode: LockMode,
    state: Mutex<State>,
}

impl Lock {
    /// Reads the Build.lock in `root`, if there is one.
    pub fn load(root: &Path, mode: LockMode) -> Result<Self> {
        let path = root.join(FILE_NAME);
        let sections = if mode == LockMode::InMemory { Sections::new() } else { read(&path)? };
        Ok(Self { path, mode, state: Mutex::new(State { sections, edits: Vec::new() }) })
    }

    /// The pin for `name`. If there is none, `resolve` gives it.
    pub fn pin<T>(
        &self,
        section: &str,
        name: &str,
        resolve: impl FnOnce() -> Result<T>,
    ) -> Result<T>
    where
        T: Serialize + DeserializeOwned,
    {
        if let Some(pinned) = self.get(section, name)? {
            return Ok(pinned);
        }
        self.ensure_open(section, name)?;
        let value = resolve()?;
        self.set(section, name, &value)?;
        Ok(value)
    }

    /// The pin for `name`, if there is one.
    pub fn get<T: DeserializeOwned>(&self, section: &str, name: &str) -> Result<Option<T>> {
        let pinned =
            self.state.lock().sections.get(section).and_then(|pins| pins.get(name)).cloned();
        Ok(pinned.map(T::deserialize).transpose().map_err(|error| {
            damaged(format_args!("its {section} `{name}` cannot be read: {}", error.message()))
        })?)
    }

    /// The names pinned in `section`.
    pub fn names(&self, section: &str) -> Vec<String> {
        self.state
            .lock()
            .sections
            .get(section)
            .into_iter()
            .flat_map(|pins| pins.keys().cloned())
            .collect()
    }

    /// Pins `name` to `value`.
    pub fn set(&self, section: &str, name: &str, value: &impl Serialize) -> Result<()> {
        self.edit(section, name, Some(toml::Value::try_from(value)?))
    }

    /// Drops the pin for `name`.
    pub fn remove(&self, section: &str, name: &str) -> Result<()> {
        self.edit(section, name, None)
    }

    /// Whether a pin has changed since the file was read or written.
    pub fn has_changed(&self) -> bool {
        !self.state.lock().edits.is_empty()
    }

    /// Writes the file if a pin has changed.
    pub fn save(&self) -> Result<()> {
        let edits = std::mem::take(&mut self.state.lock().edits);
        if edits.is_empty() || self.mode == LockMode::InMemory {
            return Ok(());
        }
        let folder =
            fs_err::File::open(self.path.parent().context("the lock file has no folder")?)?;
        folder.file().lock()?;
        let mut sections = read(&self.path)?;
        edits
            .into_iter()
            .for_each(|(section, name, value)| apply(&mut sections, section, name, value));
        let text = toml::to_string_pretty(&Contents { version: VERSION, sections })?;
        mlkiln_cache::write_for_user(&self.path, format!("{HEADER}{text}").as_bytes())
    }

    fn edit(&self, section: &str, name: &str, value: Option<toml::Value>) -> Result<()> {
        let mut state = self.state.lock();
        if state.sections.get(section).and_then(|pins| pins.get(name)) != value.as_ref() {
            self.ensure_open(section, name)?;
            apply(&mut state.sections, section.to_owned(), name.to_owned(), value.clone());
            state.edits.push((section.to_owned(), name.to_owned(), value));
        }
        Ok(())
    }

    fn ensure_open(&self, section: &str, name: &str) -> Result<()> {
        if self.mode == LockMode::Locked {
            let message = format!(
                "{FILE_NAME} would have to change for the {section} `{name}`, but --locked forbids that"
            );
            bail!(
                Problem::new(message).help("run once without --locked, and commit the lock file")
            );
        }
        Ok(())
    }
}

fn apply(sections: &mut Sections, section: String, name: String, value: Option<toml::Value>) {
    let pins = sections.entry(section).or_default();
    match value {
        Some(value) => pins.insert(name, value),
        None => pins.remove(&name),
    };
    sections.retain(|_, pins| !pins.is_empty());
}

fn read(path: &Path) -> Result<Sections> {
    if !path.exists() {
        return Ok(Sections::new());
    }
    let text = &Document::read(path, FILE_NAME.to_owned())?.text;
    let table: toml::Table =
        text.parse().map_err(|error: toml::de::Error| damaged(error.message()))?;
    if let Some(version) =
        table.get("version").and_then(toml::Value::as_integer).filter(|&v| v > VERSION.into())
    {
        let message =
            format!("{FILE_NAME} has version {version}, and this mlkiln reads up to {VERSION}");
        bail!(Problem::new(message).help("upgrade mlkiln"));
    }
    Ok(Contents::deserialize(table).map_err(|error| damaged(error.message()))?.sections)
}

fn damaged(cause: impl std::fmt::Display) -> Problem {
    Problem::new(format_args!("{FILE_NAME} is damaged: {cause}"))
        .help("restore it from version control, or delete it to pin everything anew")
}

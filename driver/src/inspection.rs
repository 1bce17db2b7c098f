//! Holds a delivered folder against its manifest. It needs no project, cache or toolchain.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use mlkiln_cache::TreePath;
use mlkiln_plan::MANIFEST;
use mlkiln_plan::manifest::{Manifest, Output};
use rayon::prelude::*;
use serde::Serialize;

use crate::delivery::PIECES;

/// How a folder differs from its manifest. Paths are relative to the folder.
#[derive(Default, Serialize)]
pub struct Inspection {
    /// How many files and empty folders the manifests list.
    pub listed: usize,
    /// What is listed and does not exist.
    pub missing: BTreeSet<String>,
    /// What is listed with other content, or was being replaced when a delivery was cut short.
    pub changed: BTreeSet<String>,
    /// What exists and is not listed.
    pub extra: BTreeSet<String>,
}

impl Inspection {
    /// Reads every file in `folder`. A piece that was delivered into it is held against its own
    /// manifest.
    pub fn of(folder: &Path) -> Result<Self> {
        ensure!(folder.is_dir(), "{} is not a folder", folder.display());
        ensure!(
            folder.join(MANIFEST).exists(),
            "{} has no {MANIFEST}; name a folder that mlkiln delivered, such as out/NAME",
            folder.display()
        );
        let mut inspection = Self::default();
        inspection.add_folder(folder, "")?;
        Ok(inspection)
    }

    /// Whether the folder is exactly what was delivered.
    pub fn is_whole(&self) -> bool {
        self.missing.is_empty() && self.changed.is_empty() && self.extra.is_empty()
    }

    /// Adds the findings of `folder`, which has a manifest, with `prefix` before each path.
    fn add_folder(&mut self, folder: &Path, prefix: &str) -> Result<()> {
        let manifest = Manifest::read(&folder.join(MANIFEST))?;
        let outputs = &manifest.outputs;
        self.listed += outputs.len();
        let read = |(path, stated): (&TreePath, &Option<Output>)| {
            let file = folder.join(path);
            let found = match file.metadata() {
                Err(_) => return Ok(Some((format!("{prefix}{path}"), true))),
                Ok(found) if found.is_file() || found.is_dir() => Some(Output::read(&file)?),
                Ok(_) => None,
            };
            Ok((found.is_none() || found != *stated).then(|| (format!("{prefix}{path}"), false)))
        };
        let faults = outputs.par_iter().map(read).collect::<Result<Vec<_>>>()?;
        for (path, is_missing) in faults.into_iter().flatten() {
            if is_missing { &mut self.missing } else { &mut self.changed }.insert(path);
        }

        let mut entries = walkdir::WalkDir::new(folder).min_depth(1).into_iter();
        while let Some(entry) = entries.next() {
            let entry = entry.with_context(|| format!("cannot list {}", folder.display()))?;
            let path = entry.path().strip_prefix(folder)?.to_string_lossy();
            if !entry.file_type().is_dir() {
                if path != MANIFEST && !outputs.contains_key(&*path) {
                    self.extra.insert(format!("{prefix}{path}"));
                }
            } else if prefix.is_empty()
                && Path::new(&*path).parent().is_some_and(|parent| parent.starts_with(PIECES))
                && !outputs.contains_key(&*format!("{path}/{MANIFEST}"))
                && Manifest::in_folder(entry.path()).is_some_and(|of| of.target == manifest.target)
            {
                self.add_folder(entry.path(), &format!("{path}/"))?;
                entries.skip_current_dir();
            }
        }
        Ok(())
    }
}

//! Installs that mlkiln did not make, such as the one in Sophgo's container.
//!
//! Such an install is identified by the bytes of its files, whose digests are remembered. It is
//! looked at again each time a job starts, so that an upgrade in mid-build fails the build.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use fs_err as fs;
use mlkiln_cache::{Digest, Fetch, Files, Source, TreePath};
use mlkiln_exec::Tool;

use crate::installed::Installed;
use crate::package::Package;
use crate::prefix::{distributions, site_packages, version_in};

/// The version of an install that does not say.
const UNKNOWN_VERSION: &str = "local";

struct Existing {
    root: PathBuf,
    sources: Vec<Source>,
}

impl Fetch for Existing {
    fn fetch(&self) -> Result<PathBuf> {
        self.sources.iter().try_for_each(Source::check_unchanged)?;
        Ok(self.root.clone())
    }
}

/// The install of `package` at or below `folder`.
pub(crate) fn package(package: &Package, folder: &Path, files: &Files) -> Result<Installed> {
    let Package { name, programs, .. } = package;
    ensure!(folder.is_dir(), "{} is not a folder", folder.display());
    let sites = site_packages(folder).into_iter().chain([folder.to_owned()]);
    // A virtual environment's `bin` holds launchers with the programs' names, so it comes last.
    let mut roots = sites.map(|site| site.join(package.root)).chain([folder.to_owned()]);
    let root = roots.find(|root| programs.iter().all(|program| root.join(program).is_file()));
    let root = fs::canonicalize(root.with_context(|| {
        format!(
            "{} is no install of {name}: it has no {}",
            folder.display(),
            programs.join(" and ")
        )
    })?)?;
    let site = root.ancestors().nth(Path::new(package.root).components().count());
    let version = site.and_then(|site| version_in(&distributions(site), name));
    let parts: Vec<_> = package.parts.iter().map(|part| root.join(part)).collect();
    let tool = tool(name, root, &parts, &[], files)?;
    let tool = if package.parts == [""] { tool.portable() } else { tool };
    Ok(Installed { tool, version: version.unwrap_or_else(|| UNKNOWN_VERSION.to_owned()) })
}

/// A tool at `root` that is identified by the files at and below `parts`, and by `facts`.
pub(crate) fn tool(
    name: &str,
    root: PathBuf,
    parts: &[PathBuf],
    facts: &[String],
    files: &Files,
) -> Result<Tool> {
    let mut contents = Vec::new();
    let mut sources = Vec::new();
    for part in parts {
        let tree = if part.is_dir() {
            files.tree(part, |path| !path.ends_with("__pycache__"))?
        } else {
            [(TreePath::new("file")?, files.file(part)?)].into()
        };
        let digests: Vec<_> = tree.iter().map(|(path, source)| (path, source.digest())).collect();
        contents.push(Digest::of_value("part", &digests));
        sources.extend(tree.into_values());
    }
    let digest = Digest::of_value("existing install", &(name, contents, facts));
    Ok(Tool::new(name, digest, Arc::new(Existing { root, sources })))
}

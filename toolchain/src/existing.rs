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
    let (mut contents, mut sources) = (Vec::new(), Vec::new());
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

/// The folders in which pip installs for the Python whose prefix is `prefix`.
pub(crate) fn site_packages(prefix: &Path) -> Vec<PathBuf> {
    let pythons = ["local/lib", "lib"].into_iter().flat_map(|lib| entries(&prefix.join(lib)));
    let pythons = pythons.filter(|path| name_of(path).starts_with("python3"));
    let sites = pythons.flat_map(|dir| [dir.join("site-packages"), dir.join("dist-packages")]);
    sites.filter(|site| site.is_dir()).collect()
}

/// `NAME-VERSION` of each distribution in `site`, sorted.
pub(crate) fn distributions(site: &Path) -> Vec<String> {
    let name = |path: PathBuf| Some(name_of(&path).strip_suffix(".dist-info")?.to_lowercase());
    entries(site).into_iter().filter_map(name).collect()
}

pub(crate) fn version_in(distributions: &[String], name: &str) -> Option<String> {
    let version = |entry: &String| Some(entry.strip_prefix(name)?.strip_prefix('-')?.to_owned());
    distributions.iter().find_map(version)
}

/// What `dir` holds, sorted; nothing if it cannot be read.
pub(crate) fn entries(dir: &Path) -> Vec<PathBuf> {
    let found = std::fs::read_dir(dir).into_iter().flatten().flatten();
    let mut paths: Vec<_> = found.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn name_of(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

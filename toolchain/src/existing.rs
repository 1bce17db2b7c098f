//! Installs that mlkiln did not make, such as the one in Sophgo's container.
//!
//! Such an install is identified by the bytes of its files, whose digests are remembered. It is
//! looked at again each time a job starts, so that an upgrade in mid-build fails the build.
//!
//! It is never written to. If its package needs a patch, jobs use a patched copy instead, which is
//! made on first need and kept among mlkiln's own installs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use fs_err as fs;
use mlkiln_cache::{Digest, Fetch, Files, Mode, Source, TreePath};
use mlkiln_exec::Tool;

use crate::installed::Installed;
use crate::installs::Installs;
use crate::lazy::lazy;
use crate::manifest::Origin;
use crate::package::Package;
use crate::patch::Patch;
use crate::prefix::{distributions, site_packages, version_in};
use crate::unpack::write_file;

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
pub(crate) fn package(
    package: &Package,
    folder: &Path,
    installs: Installs,
    files: &Files,
) -> Result<Installed> {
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
    let version = version.unwrap_or_else(|| UNKNOWN_VERSION.to_owned());
    if let Some(patch) = package.patch {
        let tool = patched_copy(name, &version, files_below(&root, files)?, patch, installs);
        return Ok(Installed { tool, version });
    }
    let parts: Vec<_> = package.parts.iter().map(|part| root.join(part)).collect();
    let tool = tool(name, root, &parts, &[], files)?;
    Ok(Installed { tool, version })
}

/// The tool that is a copy of `tree` with `patch` applied. The copy is made when a job needs it.
fn patched_copy(
    name: &str,
    version: &str,
    tree: BTreeMap<TreePath, Source>,
    patch: Patch,
    installs: Installs,
) -> Tool {
    let contents: Vec<_> =
        tree.iter().map(|(path, source)| (path, source.digest_with_mode())).collect();
    let digest = Digest::of_value("patched copy", &(name, contents, patch));
    // Under the package's own name, the copy would be taken for the wheel of its version.
    let origin = Origin {
        name: format!("{name}_copy"),
        version: version.to_owned(),
        sha256: digest.to_string(),
    };
    let root = lazy(move || {
        let size = tree.values().map(Source::size).sum();
        installs.ensure_with(&origin, |held| {
            installs.write(&origin, size, held, |dir, progress| copy(&tree, dir, patch, progress))
        })
    });
    Tool::new(name, digest, root).portable()
}

/// Writes the files of `tree` below `dir`, and returns the BLAKE3 hash of each. It fails if one has
/// changed since it was identified.
fn copy(
    tree: &BTreeMap<TreePath, Source>,
    dir: &Path,
    patch: Patch,
    progress: &dyn Fn(u64) -> Result<()>,
) -> Result<BTreeMap<PathBuf, [u8; 32]>> {
    let mut hashes = BTreeMap::new();
    for (name, source) in tree {
        let path = dir.join(name);
        let executable = source.mode() == Mode::Executable;
        let hash =
            write_file(source.reader()?, source.size(), &path, executable, Some(patch), progress)?;
        hashes.insert(PathBuf::from(name.as_str()), hash);
    }
    Ok(hashes)
}

/// The files of an install's folder, without Python's own caches.
fn files_below(folder: &Path, files: &Files) -> Result<BTreeMap<TreePath, Source>> {
    files.tree(folder, |path| !path.ends_with("__pycache__"))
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
            files_below(part, files)?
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

//! The build that an argument of `diff` names, as a manifest of what is on the disk.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use mlkiln_cache::TreePath;
use mlkiln_plan::manifest::{Manifest, Output};
use mlkiln_plan::{BuildFile, MANIFEST, OUT, Problem};

use crate::cli::Global;

/// What an argument names.
pub enum Named {
    /// A manifest by itself, which is taken at its word.
    Manifest(PathBuf),
    /// A delivered folder.
    Folder(PathBuf),
    /// A file in a delivered folder.
    File { folder: PathBuf, file: PathBuf },
}

/// What `given` names, as a path from the working folder, from `out/` or from the project.
pub fn find(global: &Global, given: &Path) -> Result<Named> {
    let project = BuildFile::find(global.directory.as_deref().unwrap_or(Path::new("."))).ok();
    let in_project = project.iter().flat_map(|root| [root.join(OUT).join(given), root.join(given)]);
    let mut candidates = [given.to_owned()].into_iter().chain(in_project);
    candidates.find_map(|path| Named::at(&path)).ok_or_else(|| {
        Problem::new(format_args!(
            "`{}` does not exist, or no {MANIFEST} goes with it",
            given.display()
        ))
        .help("name a target that has been built, or a folder or file of its outputs")
        .into()
    })
}

impl Named {
    fn at(path: &Path) -> Option<Self> {
        let path = path.canonicalize().ok()?;
        let is_delivered = |folder: &&Path| folder.join(MANIFEST).exists();
        if path.is_dir() {
            return is_delivered(&path.as_path()).then_some(Self::Folder(path));
        }
        let is_json = path.extension().is_some_and(|extension| extension == "json");
        if path.ends_with(MANIFEST) || (is_json && Manifest::read(&path).is_ok()) {
            return Some(Self::Manifest(path));
        }
        let folder = path.ancestors().skip(1).find(is_delivered)?.to_owned();
        Some(Self::File { folder, file: path })
    }

    /// The build's manifest, with the outputs as they are on disk today.
    pub fn read(&self) -> Result<Manifest> {
        let folder = match self {
            Self::Manifest(path) => return read_complete(path),
            Self::Folder(folder) | Self::File { folder, .. } => folder,
        };
        let mut manifest = read_complete(&folder.join(MANIFEST))?;
        let mut stated = std::mem::take(&mut manifest.outputs);
        if let Self::File { file, .. } = self {
            stated.entry(TreePath::below(folder, file)?).or_default();
        }
        for (name, stated) in stated {
            let path = folder.join(&name);
            let found = path.exists().then(|| Output::read(&path)).transpose()?;
            if found != stated {
                mlkiln_exec::warn(format_args!("{} is not as it was delivered", path.display()));
            }
            if found.is_some() {
                manifest.outputs.insert(name, found);
            }
        }
        Ok(manifest)
    }
}

/// The manifest of `folder`, with `file` as its only output, under `name`.
pub fn with_one_file(folder: &Path, name: &TreePath, file: &Path) -> Result<Manifest> {
    let outputs = [(name.clone(), Some(Output::read(file)?))].into();
    // Without a target, `outputs` takes no part of the name for the target's.
    Ok(Manifest { outputs, target: String::new(), ..read_complete(&folder.join(MANIFEST))? })
}

fn read_complete(path: &Path) -> Result<Manifest> {
    let manifest = Manifest::read(path)?;
    if !manifest.complete {
        let folder = path.parent().unwrap_or(path).display();
        bail!("the build that delivered {folder} was cut short; build it again");
    }
    Ok(manifest)
}

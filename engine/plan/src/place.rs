//! Where a path really leads: to a user's file, or into a folder that mlkiln delivers.
//!
//! Links are followed one component at a time, and never inside a delivered folder. So the answer
//! for a target's output is the same whether or not anything has been built.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::Metadata;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::OnceLock;

use mlkiln_cache::TreePath;
use parking_lot::Mutex;

use crate::names::Names;

/// The folder beside Build.toml that outputs are delivered to.
pub const OUT: &str = "out";

/// The file in each delivered folder that says how the outputs were made.
pub const MANIFEST: &str = "mlkiln-manifest.json";

/// The folder in `out/` for mlkiln's own files. It exists only while it holds something.
pub const BOOKKEEPING: &str = ".mlkiln";

/// The file in `out/` that keeps the folder out of git.
pub const GITIGNORE: &str = ".gitignore";

/// Linux gives up on a path after so many links.
const MAX_LINKS: usize = 40;

/// Linux's `PATH_MAX`.
const MAX_PATH_LENGTH: usize = 4096;

/// What a path leads to.
#[derive(Clone, Debug)]
pub enum Place {
    /// Something of the user's, or nothing.
    Ordinary {
        /// The absolute path, without links.
        real: PathBuf,
        /// The file's metadata, if that was read on the way.
        metadata: Option<Metadata>,
    },
    /// The folder `out/` itself.
    Out,
    /// A target's folder, or something in it.
    Output {
        /// The target's index.
        target: usize,
        /// The path below the target's folder. `None` is the folder itself.
        inside: Option<TreePath>,
    },
    /// A folder that was delivered for a target which the project does not have, or something in it.
    Leftover {
        /// The missing target's name.
        name: String,
    },
}

/// Finds the [`Place`] of paths in one project. It assumes that links stay as they are meanwhile.
#[derive(Debug)]
pub(crate) struct Places {
    pub(crate) names: Names,
    /// `out/` without links. It need not exist.
    out: PathBuf,
    /// Where each `out/NAME` that is itself a link leads, with that `out/NAME`.
    linked_folders: OnceLock<HashMap<OsString, PathBuf>>,
    /// The real path of each folder that held a path which was asked for.
    real_folders: Mutex<HashMap<OsString, PathBuf>>,
    /// Whether a name in `out/` that is no target's is a leftover.
    leftovers: Mutex<HashMap<String, bool>>,
}

impl Places {
    pub(crate) fn new(root: &Path) -> Self {
        Self {
            names: Names::default(),
            out: follow(PathBuf::new(), &root.join(OUT), |_| false).0,
            linked_folders: OnceLock::new(),
            real_folders: Mutex::default(),
            leftovers: Mutex::default(),
        }
    }

    /// The place of a path that is spelt `out/NAME/...`, which needs no look at the disk.
    pub(crate) fn of_plain_output(&self, written: &str) -> Option<Place> {
        let below = written.strip_prefix(OUT)?.strip_prefix('/')?;
        let (name, inside) = below.split_once('/').unwrap_or((below, ""));
        let target = self.names.index_of(name)?;
        let inside = if inside.is_empty() { None } else { Some(TreePath::new(inside).ok()?) };
        Some(Place::Output { target, inside })
    }

    /// The place of an absolute path.
    pub(crate) fn of(&self, path: &Path) -> Place {
        let (real, metadata) = match (path.parent(), path.file_name()) {
            _ if path.as_os_str().len() > MAX_PATH_LENGTH => (path.to_owned(), None),
            (Some(folder), Some(name)) => self.follow(self.real_folder(folder), name.as_ref()),
            _ => self.follow(PathBuf::new(), path),
        };
        match self.split_below_out(&real) {
            None if real.as_os_str() == self.out.as_os_str() => Place::Out,
            Some((name, inside)) if self.is_delivered(name) => match self.names.index_of(name) {
                Some(target) => {
                    Place::Output { target, inside: TreePath::new(inside.to_string_lossy()).ok() }
                }
                None => Place::Leftover { name: name.to_owned() },
            },
            _ => Place::Ordinary { real, metadata },
        }
    }

    /// For the real path of `out/NAME/INSIDE`, gives `NAME` and `INSIDE`, which may be empty.
    pub(crate) fn split_below_out<'a>(&self, real: &'a Path) -> Option<(&'a str, &'a OsStr)> {
        let below = real.as_os_str().as_bytes().strip_prefix(self.out.as_os_str().as_bytes())?;
        let mut parts = below.strip_prefix(b"/")?.splitn(2, |&byte| byte == b'/');
        let name = str::from_utf8(parts.next()?).ok()?;
        Some((name, OsStr::from_bytes(parts.next().unwrap_or_default())))
    }

    fn real_folder(&self, folder: &Path) -> PathBuf {
        if let Some(real) = self.real_folders.lock().get(folder.as_os_str()) {
            return real.clone();
        }
        let (real, _) = self.follow(PathBuf::new(), folder);
        self.real_folders.lock().insert(folder.into(), real.clone());
        real
    }

    fn follow(&self, start: PathBuf, path: &Path) -> (PathBuf, Option<Metadata>) {
        follow(start, path, |real| {
            if let Some(in_out) = self.linked_folders().get(real.as_os_str()) {
                real.clone_from(in_out);
            }
            self.split_below_out(real).is_some_and(|(name, _)| self.is_delivered(name))
        })
    }

    fn linked_folders(&self) -> &HashMap<OsString, PathBuf> {
        self.linked_folders.get_or_init(|| {
            let entries = self.out.read_dir().into_iter().flatten().flatten();
            entries
                .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink()))
                .filter(|link| {
                    link.file_name().to_str().is_some_and(|name| self.is_delivered(name))
                })
                .map(|link| (follow(PathBuf::new(), &link.path(), |_| false).0.into(), link.path()))
                .collect()
        })
    }

    /// Whether `out/NAME` is mlkiln's: the folder of a present target or of a former one.
    fn is_delivered(&self, name: &str) -> bool {
        self.names.index_of(name).is_some()
            || name == BOOKKEEPING
            || *self
                .leftovers
                .lock()
                .entry(name.to_owned())
                .or_insert_with(|| was_delivered(&self.out.join(name), name))
    }
}

/// Whether `folder` was delivered for the target `name`. A folder with another target's manifest
/// is the user's copy of that target's folder, or a link to it.
fn was_delivered(folder: &Path, name: &str) -> bool {
    #[derive(serde::Deserialize)]
    struct Manifest {
        target: String,
    }
    let path = folder.join(MANIFEST);
    let read = || serde_json::from_slice::<Manifest>(&std::fs::read(&path).ok()?).ok();
    path.is_file() && read().map_or(!folder.is_symlink(), |manifest| manifest.target == name)
}

/// Goes along `path` from the real folder `real`, following links even if they dangle.
///
/// `is_delivered` sees each step, and may respell it. Where it answers yes, the disk is not read.
fn follow(
    mut real: PathBuf,
    path: &Path,
    is_delivered: impl Fn(&mut PathBuf) -> bool,
) -> (PathBuf, Option<Metadata>) {
    let mut metadata: Option<Metadata> = None;
    let mut links = 0;
    let mut after_link: PathBuf;
    let mut rest = path.components();
    while let Some(component) = rest.next() {
        metadata = None;
        match component {
            Component::CurDir => {}
            Component::ParentDir => drop(real.pop()),
            Component::RootDir | Component::Prefix(_) => real.push(component),
            Component::Normal(name) => {
                real.push(name);
                if !is_delivered(&mut real) {
                    metadata = real.symlink_metadata().ok();
                }
            }
        }
        if metadata.take_if(|found| found.is_symlink()).is_some()
            && links < MAX_LINKS
            && let Ok(destination) = real.read_link()
        {
            links += 1;
            real.pop();
            after_link = destination.join(rest.as_path());
            rest = after_link.components();
        }
    }
    (real, metadata)
}

/// The absolute path for one that is written in the Build.toml in `root`, with `~` expanded.
pub(crate) fn absolute(root: &Path, written: &str) -> PathBuf {
    let below_home = written.strip_prefix("~/").or((written == "~").then_some(""));
    match below_home.and_then(|rest| Some(std::env::home_dir()?.join(rest))) {
        Some(path) => path,
        None => root.join(written),
    }
}

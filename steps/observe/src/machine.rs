//! What each [`Label`] stands for on this machine, as a digest.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::fs::Metadata;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use memchr::memmem;
use mlkiln_cache::{Digest, Files};
use mlkiln_exec::{Tool, list_folder, observing_available};
use mlkiln_plan::{OUT, Planner};
use parking_lot::RwLock;

use crate::label::Label;

/// The largest file that is searched for the project's path. Those that hold it are scripts and
/// settings, such as `pyvenv.cfg` and the `.pth` file of an editable install.
pub(crate) const LARGEST_TEXT: u64 = 256 << 10;

/// The files outside the jobs' folders, shared by all jobs of a build.
pub struct Machine {
    /// The project's folder, without links.
    pub(crate) root: PathBuf,
    /// The digests of files.
    pub files: Arc<Files>,
    platform: Digest,
    /// Thousands of tasks read the same few files, so each is examined once.
    known: RwLock<HashMap<String, Option<Digest>>>,
    tool_places: RwLock<HashMap<OsString, Digest>>,
}

impl Machine {
    /// The one that all targets of a build share.
    pub fn of(planner: &Planner) -> Result<Arc<Self>> {
        planner.shared("machine", || {
            let mut platform = planner.section("remote").text_pairs("platform");
            platform.sort();
            Ok(Self {
                root: planner.root().to_owned(),
                files: planner.files().clone(),
                platform: Digest::of_value("platform", &platform),
                known: RwLock::default(),
                tool_places: RwLock::default(),
            })
        })
    }

    /// The digest for the label `text`, as this build last found it. `None` is an absence.
    pub(crate) fn recall(&self, text: &str, tools: &[Tool]) -> Option<Digest> {
        let known = self.known.read().get(text).copied();
        // What cannot be examined matches no result, and the run will tell if it matters.
        known.unwrap_or_else(|| self.examine(text, tools).unwrap_or(Some(Digest::of("unknown"))))
    }

    /// The digest for the label `text` at this moment, for a task that has these tools.
    pub(crate) fn examine(&self, text: &str, tools: &[Tool]) -> Result<Option<Digest>> {
        let found = match Label::parse(text) {
            Label::Content(path) => self.content(&self.absolute(&path)),
            Label::PortableContent(path) => self.portable_content(&self.absolute(&path)),
            Label::Entry(path) => self.entry(&self.absolute(&path)),
            Label::Listing(path, without) => self.listing(&self.absolute(&path), without),
            Label::ToolPlace(name) => {
                let tool = tools.iter().find(|tool| tool.name() == name);
                return tool.map(|tool| self.place_of(tool)).transpose();
            }
            Label::Farm => Ok(self.platform),
            Label::Confinement => Ok(Digest::of_value("observes", &observing_available().is_ok())),
        };
        let kind = |error: &anyhow::Error| error.downcast_ref().map(io::Error::kind);
        let digest = match found {
            Ok(digest) => Some(digest),
            Err(error) => match kind(&error) {
                Some(
                    ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::InvalidFilename,
                ) => None,
                Some(ErrorKind::PermissionDenied) => Some(Digest::of("not allowed")),
                _ => return Err(error),
            },
        };
        self.known.write().insert(text.to_owned(), digest);
        Ok(digest)
    }

    /// Forgets what was found, because a task has written outside its folder.
    pub(crate) fn forget(&self) {
        self.known.write().clear();
    }

    /// Whether `bytes` hold the project's path.
    pub(crate) fn is_named_in(&self, bytes: &[u8]) -> bool {
        memmem::find(bytes, self.root.as_os_str().as_bytes()).is_some()
    }

    fn absolute(&self, path: &Path) -> PathBuf {
        match path.strip_prefix(".") {
            Ok(inside) if inside.as_os_str().is_empty() => self.root.clone(),
            Ok(inside) => self.root.join(inside),
            Err(_) => path.to_owned(),
        }
    }

    fn content(&self, path: &Path) -> Result<Digest> {
        Ok(self.files.file_with(path.to_owned(), &path.metadata()?)?.digest_with_mode())
    }

    fn portable_content(&self, path: &Path) -> Result<Digest> {
        let metadata = path.metadata()?;
        if !metadata.is_file() || metadata.len() > LARGEST_TEXT {
            return self.content(path);
        }
        let text = self.without_root(&std::fs::read(path)?);
        Ok(Digest::of_value("text", &(text, is_executable(&metadata))))
    }

    fn entry(&self, path: &Path) -> Result<Digest> {
        let found = path.symlink_metadata()?;
        Ok(if found.is_symlink() {
            Digest::of_value("link", &self.without_root(path.read_link()?.as_os_str().as_bytes()))
        } else if found.is_file() {
            Digest::of_value("file", &(found.len(), is_executable(&found)))
        } else {
            Digest::of_value("folder", &found.is_dir())
        })
    }

    fn listing(&self, folder: &Path, mut without: BTreeSet<OsString>) -> Result<Digest> {
        if folder == self.root {
            without.insert(OUT.into());
        }
        let entries = list_folder(folder, &without)?;
        let entries = entries.iter().map(|(name, kind)| (name, kind.is_dir(), kind.is_symlink()));
        Ok(Digest::of_value("listing", &entries.collect::<Vec<_>>()))
    }

    fn place_of(&self, tool: &Tool) -> Result<Digest> {
        let path = tool.root()?;
        let places = &self.tool_places;
        if let Some(known) = places.read().get(path.as_os_str()) {
            return Ok(*known);
        }
        let both = [&path, &fs_err::canonicalize(&path)?]
            .map(|path| self.without_root(path.as_os_str().as_bytes()));
        let digest = Digest::of_value("place", &both);
        places.write().insert(path.into(), digest);
        Ok(digest)
    }

    /// A digest of the pieces of `bytes` between mentions of the project's path.
    fn without_root(&self, bytes: &[u8]) -> Digest {
        let root = self.root.as_os_str().as_bytes();
        let mut pieces = Vec::new();
        let mut start = 0;
        for end in memmem::find_iter(bytes, root).chain([bytes.len()]) {
            pieces.push(Digest::of(&bytes[start..end]));
            start = end + root.len();
        }
        Digest::of_value("pieces", &pieces)
    }
}

fn is_executable(metadata: &Metadata) -> bool {
    metadata.permissions().mode() & 0o100 != 0
}

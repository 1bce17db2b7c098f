//! An action's input tree, and where each of its bytes can be found if the server lacks them.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use mlkiln_cache::TreePath;
use mlkiln_exec::Tool;
use prost::Message;
use serde::{Deserialize, Serialize};

use crate::proto::{Digest, Directory, File, Subdirectory};

/// What a folder holds: each file, and each folder as `None`.
#[derive(Serialize, Deserialize)]
pub struct Listing(Vec<(TreePath, Option<(Digest, bool)>)>);

impl Listing {
    /// Hashes all below `root`, following links.
    pub fn of(root: &Path) -> Result<Self> {
        let walk = walkdir::WalkDir::new(root).follow_links(true).min_depth(1).sort_by_file_name();
        let mut entries = Vec::new();
        for entry in walk {
            mlkiln_exec::check_interrupt()?;
            let path = entry?.into_path();
            let file = if path.is_dir() { None } else { Some(describe(&path)?) };
            entries.push((TreePath::below(root, &path)?, file));
        }
        Ok(Self(entries))
    }
}

/// A file's digest, and whether it can be run.
pub fn describe(path: &Path) -> Result<(Digest, bool)> {
    let file = fs_err::File::open(path)?;
    let executable = file.metadata()?.permissions().mode() & 0o100 != 0;
    Ok((Digest::of_reader(file)?, executable))
}

#[derive(Clone)]
pub enum Place {
    Bytes(Vec<u8>),
    File(PathBuf),
    /// The tool is installed only if the file has to be sent.
    InTool(Tool, TreePath),
}

impl Place {
    pub fn open(&self) -> Result<Box<dyn Read + '_>> {
        Ok(match self {
            Self::Bytes(bytes) => Box::new(io::Cursor::new(bytes)),
            Self::File(path) => Box::new(fs_err::File::open(path)?),
            Self::InTool(tool, path) => Box::new(fs_err::File::open(tool.root()?.join(path))?),
        })
    }
}

#[derive(Default)]
struct Folder {
    files: BTreeMap<String, (Digest, bool)>,
    folders: BTreeMap<String, Folder>,
}

#[derive(Default)]
pub struct Inputs {
    root: Folder,
    pub places: HashMap<Digest, Place>,
}

impl Inputs {
    pub fn add_folder(&mut self, path: &str) {
        self.folder(path);
    }

    pub fn add_file(&mut self, path: &str, (digest, executable): (Digest, bool), place: Place) {
        let (folder, name) = path.rsplit_once('/').unwrap_or(("", path));
        self.folder(folder).files.insert(name.to_owned(), (digest.clone(), executable));
        self.places.entry(digest).or_insert(place);
    }

    pub fn add_listing(&mut self, at: &str, listing: &Listing, place: impl Fn(&TreePath) -> Place) {
        self.add_folder(at);
        for (path, file) in &listing.0 {
            match file {
                Some(file) => self.add_file(&format!("{at}/{path}"), file.clone(), place(path)),
                None => self.add_folder(&format!("{at}/{path}")),
            }
        }
    }

    /// Adds a message that is not part of the tree, such as the command.
    pub fn add_message(&mut self, message: &impl Message) -> Digest {
        let bytes = message.encode_to_vec();
        let digest = Digest::of(&bytes);
        self.places.insert(digest.clone(), Place::Bytes(bytes));
        digest
    }

    /// Encodes the folders, and gives the digest of the root.
    pub fn seal(&mut self) -> Digest {
        let root = std::mem::take(&mut self.root);
        self.encode(root)
    }

    fn encode(&mut self, folder: Folder) -> Digest {
        let file =
            |(name, (digest, is_executable))| File { name, digest: Some(digest), is_executable };
        let subfolder = |(name, inner)| Subdirectory { name, digest: Some(self.encode(inner)) };
        let directories = folder.folders.into_iter().map(subfolder).collect();
        let files = folder.files.into_iter().map(file).collect();
        self.add_message(&Directory { files, directories, symlinks: Vec::new() })
    }

    fn folder(&mut self, path: &str) -> &mut Folder {
        let names = path.split('/').filter(|name| !name.is_empty());
        names
            .fold(&mut self.root, |folder, name| folder.folders.entry(name.to_owned()).or_default())
    }
}

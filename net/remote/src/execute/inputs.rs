//! An action's input tree, and where each of its bytes can be found if the server lacks them.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Read};
use std::path::PathBuf;

use anyhow::Result;
use mlkiln_cache::TreePath;
use mlkiln_exec::Tool;
use prost::Message;

use super::listing::Listing;
use crate::proto::Digest;
use crate::proto::api::{Directory, DirectoryNode, FileNode};

/// Where the bytes of an input are on this machine.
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

/// The tree that an action starts in, and the place of every blob that the action names.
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
        let file = |(name, (digest, is_executable)): (_, (Digest, _))| FileNode {
            name,
            digest: Some(digest.to_api()),
            is_executable,
            node_properties: None,
        };
        let subfolder =
            |(name, inner)| DirectoryNode { name, digest: Some(self.encode(inner).to_api()) };
        let directories = folder.folders.into_iter().map(subfolder).collect();
        let files = folder.files.into_iter().map(file).collect();
        self.add_message(&Directory { files, directories, ..Directory::default() })
    }

    fn folder(&mut self, path: &str) -> &mut Folder {
        let names = path.split('/').filter(|name| !name.is_empty());
        names
            .fold(&mut self.root, |folder, name| folder.folders.entry(name.to_owned()).or_default())
    }
}

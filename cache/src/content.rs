//! What an output is: a list of stored sections.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Digest, TreePath};

/// A run of bytes in the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Blob {
    /// The digest of the bytes.
    pub digest: Digest,
    /// The length in bytes.
    pub size: u64,
}

impl Blob {
    /// The blob that `bytes` would be.
    pub fn of(bytes: &[u8]) -> Self {
        Self { digest: Digest::of(bytes), size: bytes.len() as u64 }
    }
}

/// All that is kept of a file besides its bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// An ordinary file.
    #[default]
    Plain,
    /// A file that can be run.
    Executable,
    /// An empty folder. Other folders are implied by their files.
    Folder,
}

impl Mode {
    /// The digest that stands in a key for bytes with this mode.
    pub(crate) fn mark(self, digest: Digest) -> Digest {
        match self {
            Self::Plain => digest,
            _ => Digest::of_value("mode", &(self, digest)),
        }
    }
}

/// A file as the concatenation of its sections. Files that share a section store it once.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Content {
    /// The sections, in order.
    pub sections: Vec<Blob>,
    /// The kind of file.
    #[serde(default)]
    pub mode: Mode,
    /// Whether only its owner could read the file. It is delivered so. No job sees this, and so
    /// it is in no digest.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub private: bool,
}

impl Content {
    /// An ordinary file made of `sections`.
    pub fn new(sections: Vec<Blob>) -> Self {
        Self { sections, mode: Mode::Plain, private: false }
    }

    /// An empty folder.
    pub fn folder() -> Self {
        Self { sections: Vec::new(), mode: Mode::Folder, private: false }
    }

    /// The file's length.
    pub fn size(&self) -> u64 {
        self.sections.iter().fold(0, |sum, blob| sum.saturating_add(blob.size))
    }

    /// Identifies the file without reading it: equal digests mean equal bytes and mode. For a
    /// plain file of one section it is the digest of the bytes.
    pub fn digest(&self) -> Digest {
        self.mode.mark(match self.sections.as_slice() {
            [only] => only.digest,
            sections => Digest::of_value("sections", &sections),
        })
    }
}

impl From<Blob> for Content {
    fn from(blob: Blob) -> Self {
        Self::new(vec![blob])
    }
}

/// Files by path.
pub type Tree = BTreeMap<TreePath, Content>;

/// Identifies a tree by its paths and their contents.
pub fn tree_digest(tree: &Tree) -> Digest {
    let files: Vec<_> = tree.iter().map(|(path, content)| (path, content.digest())).collect();
    Digest::of_value("tree", &files)
}

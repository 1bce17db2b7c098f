//! What planning has found of one target.

use std::collections::HashMap;
use std::sync::OnceLock;

use mlkiln_cache::{Digest, TreePath};
use mlkiln_graph::NodeRef;

/// A planned target.
#[derive(Debug)]
pub struct TargetPlan {
    /// The node whose outputs are the content of `out/NAME/`.
    pub root: NodeRef,
    /// The target's output files and folders, the main one first, if they are known beforehand.
    pub promised: Option<Vec<TreePath>>,
    /// A lower bound of the outputs' size in bytes.
    pub least_size: u64,
    /// See [`Planned::pieces_after`].
    pub pieces_after: Option<NodeRef>,
    /// What the kind adds to the manifest.
    pub provenance: serde_json::Map<String, serde_json::Value>,
    /// The targets whose outputs it reads, sorted.
    pub reads: Vec<usize>,
    /// The targets with a provenance that it reads, directly or through others, sorted.
    pub(crate) lineage: Vec<usize>,
    /// A digest of its name, its settings and `provenance`, once that has been asked for.
    pub(crate) fingerprint: OnceLock<Digest>,
    /// The target's outputs together with their manifest, once another target has asked for that.
    pub(crate) with_manifest: OnceLock<NodeRef>,
    /// The promised paths, and the folders that lead to them, for look-ups.
    pub(crate) promised_index: OnceLock<HashMap<String, Promise>>,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Promise {
    Output,
    HoldsOutputs,
}

impl TargetPlan {
    /// Whether the file or folder `path` can be among the outputs.
    pub(crate) fn may_have(&self, path: &TreePath) -> bool {
        let Some(promised) = &self.promised else { return true };
        if promised.first() == Some(path) {
            return true;
        }
        let index = self.promised_index.get_or_init(|| {
            let folders = promised.iter().flat_map(TreePath::folders);
            let folders = folders.map(|folder| (folder.to_owned(), Promise::HoldsOutputs));
            folders.chain(promised.iter().map(|path| (path.to_string(), Promise::Output))).collect()
        });
        index.contains_key(path.as_str())
            || path.folders().any(|folder| index.get(folder) == Some(&Promise::Output))
    }
}

//! The manifest in every delivered folder: which files are mlkiln's, and what they were made from.
//!
//! It holds no time and no path of the machine beyond those written in Build.toml, so equal builds
//! have equal manifests. It is shipped, so it holds nothing that would confirm a guess at the value
//! of a variable that was passed on from the caller.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use mlkiln_cache::{CacheKey, Digest, TreePath};
use mlkiln_graph::Visit;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::place::MANIFEST;
use crate::planned::PASSED_VARIABLE;

const FORMAT: u32 = 1;
const MAX_SIZE: u64 = 256 << 20;

/// The content of `mlkiln-manifest.json`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Manifest {
    /// The version of this format.
    pub format: u32,
    /// False until the build that delivered the folder has ended. Only `target` and `outputs` are
    /// filled in before that.
    pub complete: bool,
    /// The version of mlkiln that wrote the manifest.
    pub mlkiln: String,
    /// The target's name.
    pub target: String,
    /// The folder of the target's Build.toml, as seen from the project's. It is empty for the root's.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub defined_in: String,
    /// The target's kind.
    pub kind: String,
    /// The target's settings, with every default.
    pub settings: Map<String, Value>,
    /// What the kind tells of its sources and tools.
    pub provenance: Map<String, Value>,
    /// The targets that this one read, and those with a provenance that they read in turn, by name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub upstream: BTreeMap<String, Origin>,
    /// The delivered files.
    pub outputs: Outputs,
    /// The nodes behind the outputs, by id without the target's name.
    pub nodes: BTreeMap<String, Node>,
}

/// A target as its manifest describes it, without its files and nodes.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Origin {
    /// The target's kind.
    pub kind: String,
    /// The target's settings, with every default.
    pub settings: Map<String, Value>,
    /// What the kind tells of its sources and tools.
    pub provenance: Map<String, Value>,
}

/// Delivered files by path. `None` stands for a file that is being replaced or removed.
pub type Outputs = BTreeMap<TreePath, Option<Output>>;

/// The identity of a delivered file.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Output {
    /// The length in bytes.
    pub size: u64,
    /// The digest of the bytes.
    pub blake3: Digest,
}

/// What went into one node, and what came of it.
#[derive(Serialize, Deserialize)]
pub struct Node {
    /// The node's key in the cache, unless that is derived from a passed variable's value.
    pub key: Option<CacheKey>,
    /// The digest of the node's result.
    pub result: Digest,
    /// The settings in the node's key.
    pub settings: BTreeMap<Arc<str>, Arc<str>>,
    /// The files, tensors and tools that the node read.
    pub sources: BTreeMap<Arc<str>, Option<Digest>>,
    /// The results of other nodes that the node read.
    pub results: BTreeMap<Arc<str>, Option<Digest>>,
}

/// A visit's entry in [`Manifest::nodes`], if it has a result.
pub(crate) fn named_node(visit: &Visit) -> Option<(String, Node)> {
    let (key, description) = visit.keyed.as_ref()?;
    let result = visit.record.as_ref()?.digest();
    let of_nodes: HashSet<_> = visit.after.iter().filter_map(|(label, _)| label.as_ref()).collect();
    let (passed, inputs): (Vec<_>, Vec<_>) = (description.inputs.iter().cloned())
        .partition(|(label, digest)| label.starts_with(PASSED_VARIABLE) && digest.is_some());
    let key = passed.is_empty().then_some(*key);
    let (results, sources) = inputs.into_iter().partition(|(label, _)| of_nodes.contains(label));
    let settings = description.settings.iter().cloned().collect();
    let name = visit.id.as_str()[visit.id.target().len()..].trim_start_matches(['/', ':']);
    let name = if name.is_empty() { &description.kind } else { name };
    Some((name.to_owned(), Node { key, result, settings, sources, results }))
}

impl Manifest {
    /// Reads the manifest at `path`.
    pub fn read(path: &Path) -> Result<Self> {
        let not_a_manifest = || format!("{} is not a manifest of mlkiln", path.display());
        let found = fs_err::metadata(path)?;
        ensure!(found.is_file() && found.len() <= MAX_SIZE, not_a_manifest());
        let manifest: Self =
            serde_json::from_slice(&fs_err::read(path)?).with_context(not_a_manifest)?;
        ensure!(manifest.format != 0, not_a_manifest());
        ensure!(manifest.format <= FORMAT, "{} is from a newer mlkiln; upgrade", path.display());
        Ok(manifest)
    }

    /// The manifest of `folder`, if it has one that can be read.
    pub fn in_folder(folder: &Path) -> Option<Self> {
        Self::read(&folder.join(MANIFEST)).ok()
    }

    /// A manifest that tells of the files alone.
    pub fn of_files(target: &str, outputs: Outputs) -> Self {
        Self { format: FORMAT, target: target.to_owned(), outputs, ..Self::default() }
    }

    /// A manifest that says which files are mlkiln's, and vouches for none of them.
    pub fn changing<'a>(target: &str, files: impl Iterator<Item = &'a TreePath>) -> Self {
        Self::of_files(target, files.map(|path| (path.clone(), None)).collect())
    }

    /// Whether this was written for `target`. The format lets an incomplete manifest name none.
    pub fn is_of(&self, target: &str) -> bool {
        self.target == target || (!self.complete && self.target.is_empty())
    }

    /// Whether the node of `visit` had the same key and result when this was written.
    pub fn has_result_of(&self, visit: &Visit) -> bool {
        named_node(visit).is_some_and(|(name, node)| {
            self.nodes
                .get(&name)
                .is_some_and(|known| (known.key, known.result) == (node.key, node.result))
        })
    }

    /// The bytes of the manifest's file.
    pub fn text(&self) -> Result<Vec<u8>> {
        let mut text = serde_json::to_vec_pretty(self)?;
        text.push(b'\n');
        Ok(text)
    }
}

impl Output {
    /// Reads what is at `path` today, a file or a folder, and identifies it as a manifest would.
    pub fn read(path: &Path) -> Result<Self> {
        let found = fs_err::metadata(path)?;
        if found.is_dir() {
            return Ok(Self { size: 0, blake3: mlkiln_cache::Content::folder().digest() });
        }
        ensure!(found.is_file(), "{} is not a regular file", path.display());
        let mut hasher = blake3::Hasher::new();
        hasher.update_reader(fs_err::File::open(path)?)?;
        Ok(Self { size: hasher.count(), blake3: Digest::from_bytes(hasher.finalize().into()) })
    }
}

/// The values of `table` and of the tables in it, under dotted names such as `env.DEVICE`.
pub fn flattened(table: &Map<String, Value>) -> BTreeMap<String, Value> {
    let mut values = BTreeMap::new();
    for (name, value) in table {
        match value {
            Value::Object(inner) => {
                values
                    .extend(flattened(inner).into_iter().map(|(k, v)| (format!("{name}.{k}"), v)));
            }
            _ => drop(values.insert(name.clone(), value.clone())),
        }
    }
    values
}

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
use mlkiln_plan::{MANIFEST, PASSED_VARIABLE, PROVENANCE, Target, TargetPlan};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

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
    /// The target's kind.
    pub kind: String,
    /// The target's settings, with every default.
    pub settings: Map<String, Value>,
    /// What the kind tells of its sources and tools.
    pub provenance: Map<String, Value>,
    /// The delivered files.
    pub outputs: Outputs,
    /// The nodes behind the outputs, by id without the target's name.
    pub nodes: BTreeMap<String, Node>,
}

/// Delivered files by path. `None` stands for a file that is being replaced or removed.
pub type Outputs = BTreeMap<TreePath, Option<Output>>;

/// The identity of a delivered file.
#[derive(PartialEq, Serialize, Deserialize)]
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

/// All that a manifest is made from, besides the files.
pub(crate) struct Ingredients<'a> {
    pub target: &'a Target,
    pub plan: &'a TargetPlan,
    pub visits: &'a [&'a Visit],
}

impl Ingredients<'_> {
    /// Changes whenever the manifest would, and is much cheaper to make.
    pub fn fingerprint(&self) -> Digest {
        // A task has one key for all that it may read outside its folder, so the result counts too.
        let identity = |visit: &&Visit| (visit.key(), visit.record.as_ref().map(|it| it.digest()));
        let keys: Vec<_> = self.visits.iter().map(identity).collect();
        let settings = self.target.settings.fingerprint();
        let version = env!("CARGO_PKG_VERSION");
        Digest::of_value("manifest", &(version, settings, &self.plan.provenance, keys))
    }

    /// What the kind tells of the target, with what its nodes have added.
    pub fn provenance(&self) -> Map<String, Value> {
        let records = self.visits.iter().filter_map(|visit| visit.record.as_ref());
        let of_nodes = records.filter_map(|record| record.facts[PROVENANCE].as_object());
        [&self.plan.provenance].into_iter().chain(of_nodes).flat_map(Map::clone).collect()
    }

    /// The complete manifest of a folder with these `outputs`.
    pub fn manifest(&self, outputs: Outputs) -> Manifest {
        Manifest {
            complete: true,
            mlkiln: env!("CARGO_PKG_VERSION").to_owned(),
            kind: self.target.kind.name.to_owned(),
            settings: self.target.settings.to_json(),
            provenance: self.provenance(),
            nodes: self.visits.iter().filter_map(|visit| named_node(visit)).collect(),
            ..Manifest::of_files(self.target.name(), outputs)
        }
    }
}

/// A visit's entry in [`Manifest::nodes`], if it has a result.
fn named_node(visit: &Visit) -> Option<(String, Node)> {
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
    pub(crate) fn in_folder(folder: &Path) -> Option<Self> {
        Self::read(&folder.join(MANIFEST)).ok()
    }

    /// A manifest that tells of the files alone.
    pub(crate) fn of_files(target: &str, outputs: Outputs) -> Self {
        Self { format: FORMAT, target: target.to_owned(), outputs, ..Self::default() }
    }

    /// A manifest that says which files are mlkiln's, and vouches for none of them.
    pub(crate) fn changing<'a>(target: &str, files: impl Iterator<Item = &'a TreePath>) -> Self {
        Self::of_files(target, files.map(|path| (path.clone(), None)).collect())
    }

    /// Whether this was written for `target`. The format lets an incomplete manifest name none.
    pub(crate) fn is_of(&self, target: &str) -> bool {
        self.target == target || (!self.complete && self.target.is_empty())
    }

    /// Whether the node of `visit` had the same key and result when this was written.
    pub(crate) fn has_result_of(&self, visit: &Visit) -> bool {
        named_node(visit).is_some_and(|(name, node)| {
            self.nodes
                .get(&name)
                .is_some_and(|known| (known.key, known.result) == (node.key, node.result))
        })
    }

    pub(crate) fn text(&self) -> Result<Vec<u8>> {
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

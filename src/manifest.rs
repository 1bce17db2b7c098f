//! The manifest beside every output: what it was made from, and how.
//!
//! It holds no time and no path of the machine beyond those written in Build.toml, so equal builds
//! have equal manifests.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use mlkiln_cache::{CacheKey, Digest, Tree, TreePath};
use mlkiln_graph::Visit;
use mlkiln_plan::{MANIFEST, Target, TargetPlan};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::deliver::Delivered;

const FORMAT: u32 = 1;
const MAX_SIZE: u64 = 256 << 20;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Manifest {
    pub format: u32,
    /// False while a delivery is under way, or if it was cut short.
    pub complete: bool,
    pub mlkiln: String,
    pub target: String,
    pub kind: String,
    pub settings: Map<String, Value>,
    /// What the kind tells of its sources and tools.
    pub provenance: Map<String, Value>,
    pub outputs: BTreeMap<TreePath, Option<Output>>,
    /// By id, without the target's name.
    pub nodes: BTreeMap<String, Node>,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub struct Output {
    pub size: u64,
    pub blake3: Digest,
}

#[derive(Serialize, Deserialize)]
pub struct Node {
    pub key: CacheKey,
    pub result: Digest,
    pub settings: BTreeMap<Arc<str>, Arc<str>>,
    /// Files, tensors and tools.
    pub sources: BTreeMap<Arc<str>, Option<Digest>>,
    /// Results of other nodes.
    pub results: BTreeMap<Arc<str>, Option<Digest>>,
}

/// All that a manifest is made from.
pub struct Ingredients<'a> {
    pub target: &'a Target,
    pub plan: &'a TargetPlan,
    pub visits: &'a [&'a Visit],
    pub tree: &'a Tree,
}

impl Ingredients<'_> {
    /// Changes whenever the manifest would, and is much cheaper to make.
    pub fn fingerprint(&self) -> Digest {
        let keys: Vec<_> = self.visits.iter().map(|visit| visit.key()).collect();
        let (settings, provenance) = (self.target.settings.fingerprint(), &self.plan.provenance);
        Digest::of_value("manifest", &(env!("CARGO_PKG_VERSION"), settings, provenance, keys))
    }

    pub fn text(&self, delivered: &Delivered) -> Result<Vec<u8>> {
        let output = |(path, content): (&TreePath, &mlkiln_cache::Content)| {
            let written = delivered.files.get(path);
            (
                path.clone(),
                written.map(|written| Output { size: content.size(), blake3: written.digest }),
            )
        };
        let manifest = Manifest {
            format: FORMAT,
            complete: true,
            mlkiln: env!("CARGO_PKG_VERSION").to_owned(),
            target: self.target.name().to_owned(),
            kind: self.target.kind.name.to_owned(),
            settings: self.target.settings.to_json(),
            provenance: self.plan.provenance.clone(),
            outputs: self.tree.iter().map(output).collect(),
            nodes: self.visits.iter().filter_map(|visit| node(visit)).collect(),
        };
        Ok([serde_json::to_vec_pretty(&manifest)?, b"\n".to_vec()].concat())
    }
}

fn node(visit: &Visit) -> Option<(String, Node)> {
    let (key, description) = visit.keyed.as_ref()?;
    let labels: std::collections::HashSet<_> =
        visit.after.iter().filter_map(|(label, _)| label.as_ref()).collect();
    let (results, sources) =
        description.inputs.iter().cloned().partition(|(label, _)| labels.contains(label));
    let settings = description.settings.iter().cloned().collect();
    let name = visit.id.as_str()[visit.id.target().len()..].trim_start_matches(['/', ':']);
    let name = if name.is_empty() { &description.kind } else { name };
    Some((
        name.to_owned(),
        Node { key: *key, result: visit.record.as_ref()?.digest(), settings, sources, results },
    ))
}

impl Manifest {
    pub fn read(path: &Path) -> Result<Self> {
        let found = fs_err::metadata(path)?;
        ensure!(
            found.is_file() && found.len() <= MAX_SIZE,
            "{} is not a manifest of mlkiln",
            path.display()
        );
        let manifest: Self = serde_json::from_slice(&fs_err::read(path)?)
            .with_context(|| format!("{} is not a manifest of mlkiln", path.display()))?;
        ensure!(manifest.format != 0, "{} is not a manifest of mlkiln", path.display());
        ensure!(manifest.format <= FORMAT, "{} is from a newer mlkiln; upgrade", path.display());
        Ok(manifest)
    }
}

/// The files that the manifest in `folder` calls mlkiln's.
pub fn files_listed_in(folder: &Path) -> Vec<TreePath> {
    Manifest::read(&folder.join(MANIFEST))
        .map(|manifest| manifest.outputs.into_keys().collect())
        .unwrap_or_default()
}

/// A manifest that says only which files are mlkiln's.
pub fn provisional<'a>(files: impl Iterator<Item = &'a TreePath>) -> Result<Vec<u8>> {
    let outputs = files.map(|path| (path.clone(), None)).collect();
    let manifest = Manifest { format: FORMAT, outputs, ..Manifest::default() };
    Ok(serde_json::to_vec_pretty(&manifest)?)
}

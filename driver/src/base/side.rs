//! One side of a comparison: each target as planning and the caches know it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::Result;
use mlkiln_cache::{Digest, TreePath, tree_digest};
use mlkiln_graph::History;
use mlkiln_plan::figures::{ESTIMATE, EVAL};
use mlkiln_plan::{Ingredients, Planner, by_target};
use serde::Serialize;
use serde_json::{Map, Value};

use crate::survey::{Look, try_dry_run};

/// A target on one side.
#[derive(Default)]
pub(super) struct Described {
    /// The target's kind and settings.
    pub(super) settings: Map<String, Value>,
    /// The target's pinned revisions, and the versions of its tools.
    pub(super) provenance: Map<String, Value>,
    /// The paths in its settings.
    pub(super) paths: Vec<String>,
    /// The digests of the files, tensors and tools that its nodes are keyed on, by label.
    pub(super) sources: BTreeMap<Arc<str>, BTreeSet<Digest>>,
    /// The targets whose outputs it reads.
    pub(super) reads: Vec<String>,
    /// Why it cannot be planned.
    pub(super) error: Option<String>,
    pub(super) results: Results,
}

/// What is known of a target's build without running anything.
#[derive(Clone, Default, Serialize)]
pub struct Results {
    /// The target's outputs, if a cache has them.
    pub outputs: Option<BTreeMap<TreePath, BuiltFile>>,
    /// The entries `eval` and `estimate` of its provenance, as far as they are known.
    #[serde(flatten)]
    pub figures: Map<String, Value>,
    /// Identifies all of `outputs`.
    #[serde(skip)]
    pub(super) digest: Option<Digest>,
}

/// An output that a cache has.
#[derive(Clone, Copy, Serialize)]
pub struct BuiltFile {
    /// The length in bytes.
    pub size: u64,
    /// The digest of the bytes, unless they would have to be read for it.
    pub blake3: Option<Digest>,
}

/// Plans `targets`, and describes them and all that they read, by name.
pub(super) fn describe(
    planner: &Planner,
    history: &History,
    targets: &[usize],
) -> Result<BTreeMap<String, Described>> {
    let mut errors: HashMap<_, _> = planner.plan(targets)?.into_iter().collect();
    let all = planner.file().targets();
    let mut side = BTreeMap::new();
    for (index, target) in all.iter().enumerate() {
        let plan = planner.plan_of(index);
        let error = errors.remove(&index).map(|error| format!("{error:#}"));
        if plan.is_none() && error.is_none() {
            continue;
        }
        let mut settings = target.settings.to_json();
        settings.insert("kind".to_owned(), target.kind.name.into());
        let mut provenance = plan.map(|plan| plan.provenance.clone()).unwrap_or_default();
        provenance.retain(|name, _| ["revisions", "tools"].contains(&name.as_str()));
        let paths = target.settings.paths().into_iter().map(|(_, path)| path.to_owned()).collect();
        let reads = plan.iter().flat_map(|plan| &plan.reads).map(|&at| all[at].name().to_owned());
        let reads = reads.collect();
        let described =
            Described { settings, provenance, paths, reads, error, ..Described::default() };
        side.insert(target.name().to_owned(), described);
    }
    // Before any look-up, which would add the nodes that this side's cached results lead to.
    planner.graph().for_each_source(|node, label, digest| {
        if let Some(target) = side.get_mut(node.target()) {
            target.sources.entry(label.clone()).or_default().insert(digest);
        }
    });
    add_results(planner, history, &mut side)?;
    Ok(side)
}

fn add_results(
    planner: &Planner,
    history: &History,
    side: &mut BTreeMap<String, Described>,
) -> Result<()> {
    let indexes = 0..planner.file().targets().len();
    let roots: Vec<_> = indexes.clone().filter_map(|at| Some(planner.plan_of(at)?.root)).collect();
    let outcome = try_dry_run(planner, history, &roots, Look::ForResults)?;
    let visits = by_target(&outcome.visits);
    for ingredients in indexes.filter_map(|index| Ingredients::of(planner, index, &visits)) {
        let Some(Described { results, .. }) = side.get_mut(ingredients.target.name()) else {
            continue;
        };
        results.figures = ingredients.provenance();
        results.figures.retain(|name, _| [EVAL, ESTIMATE].contains(&name.as_str()));
        let Some(result) = outcome.reached.get(&ingredients.plan.root) else { continue };
        let mut outputs = BTreeMap::new();
        for (path, content) in &result.outputs {
            let blake3 = planner.store().known_digest_of_bytes(content)?;
            outputs.insert(path.clone(), BuiltFile { size: content.size(), blake3 });
        }
        results.outputs = Some(outputs);
        results.digest = Some(tree_digest(&result.outputs));
    }
    Ok(())
}

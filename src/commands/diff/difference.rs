//! How two manifests differ, part by part.

use std::collections::{BTreeMap, BTreeSet};

use mlkiln_graph::NodeId;
use mlkiln_plan::manifest::{Manifest, flattened};
use serde::Serialize;
use serde_json::{Value, json};

use crate::console::{answer, count, plain_value};
use crate::fold::{fold, natural_order};

/// How many differences are printed for each part of the manifests.
const SHOWN: usize = 20;

/// An entry that differs, with its value in each build that has it.
#[derive(Serialize)]
struct Change {
    name: String,
    a: Option<Value>,
    b: Option<Value>,
}

/// One part of a manifest, such as its settings, as values by name.
type Aspect = BTreeMap<String, Value>;
type AspectOf = fn(&Manifest) -> Aspect;

/// The parts of a manifest that are compared, and whether a person can read their values.
const PARTS: [(&str, AspectOf, bool); 7] = [
    ("settings", settings, true),
    ("provenance", provenance, true),
    ("upstream", upstream, true),
    ("sources", sources, false),
    ("inputs", inputs, false),
    ("nodes", nodes, false),
    ("outputs", outputs, false),
];

/// How two manifests differ.
pub struct Difference {
    /// Each of [`PARTS`] by name, with its changes and whether a person can read their values.
    parts: Vec<(&'static str, Vec<Change>, bool)>,
    same_outputs: bool,
    equal_nodes: usize,
}

impl Difference {
    pub fn between(a: &Manifest, b: &Manifest) -> Self {
        let parts =
            PARTS.map(|(name, part, readable)| (name, compare(&part(a), &part(b)), readable));
        let equal = a.nodes.iter().filter(|(name, node)| {
            b.nodes.get(*name).is_some_and(|other| other.result == node.result)
        });
        Self {
            parts: parts.into(),
            same_outputs: outputs(a) == outputs(b),
            equal_nodes: equal.count(),
        }
    }

    pub fn is_none(&self) -> bool {
        self.parts.iter().all(|(_, changes, _)| changes.is_empty())
    }

    pub fn to_json(&self) -> Value {
        let mut value = json!({"same": self.is_none(), "same_outputs": self.same_outputs});
        self.parts.iter().for_each(|(name, changes, _)| value[name] = json!(changes));
        value
    }

    pub fn print(&self) {
        let changed = self.parts.iter().filter(|(_, changes, _)| !changes.is_empty());
        changed.for_each(|(name, changes, readable)| print(name, changes, *readable));
        let verdict = if self.same_outputs { "are the same" } else { "differ" };
        let equal = count(self.equal_nodes, "node");
        answer(format_args!("the outputs {verdict}; {equal} with equal results"));
    }
}

fn settings(manifest: &Manifest) -> Aspect {
    manifest
        .settings
        .clone()
        .into_iter()
        .chain([("kind".to_owned(), json!(manifest.kind))])
        .collect()
}

fn provenance(manifest: &Manifest) -> Aspect {
    flattened(&manifest.provenance)
        .into_iter()
        .chain([("mlkiln".to_owned(), json!(manifest.mlkiln))])
        .collect()
}

/// The settings and provenance of the targets that it was made from, as `TARGET: NAME`.
fn upstream(manifest: &Manifest) -> Aspect {
    let mut aspect = Aspect::new();
    for (target, origin) in &manifest.upstream {
        let entries = [&origin.provenance, &origin.settings].into_iter().flat_map(flattened);
        aspect.extend(entries.map(|(name, value)| (format!("{target}: {name}"), value)));
    }
    aspect
}

/// The outputs of other targets that a task read.
fn inputs(manifest: &Manifest) -> Aspect {
    let is_one_node = manifest.nodes.len() == 1;
    let results = manifest.nodes.values().flat_map(|node| &node.results);
    let foreign = results.filter(|(label, _)| is_one_node || label.starts_with("out/"));
    foreign.map(|(label, digest)| (label.to_string(), json!(digest))).collect()
}

fn sources(manifest: &Manifest) -> Aspect {
    let sources = manifest.nodes.values().flat_map(|node| &node.sources);
    sources.filter_map(|(label, digest)| Some((label.to_string(), json!((*digest)?)))).collect()
}

fn nodes(manifest: &Manifest) -> Aspect {
    manifest.nodes.iter().map(|(name, node)| (name.clone(), json!(node.result))).collect()
}

/// The outputs by name. One that is named after its target, as `m.bmodel`, counts as `*.bmodel`.
fn outputs(manifest: &Manifest) -> Aspect {
    let prefix = format!("{}.", manifest.target);
    let name =
        |path: &str| path.strip_prefix(&prefix).map_or(path.to_owned(), |end| format!("*.{end}"));
    manifest.outputs.iter().map(|(path, output)| (name(path.as_str()), json!(output))).collect()
}

fn compare(a: &Aspect, b: &Aspect) -> Vec<Change> {
    let names: BTreeSet<_> =
        a.keys().chain(b.keys()).filter(|name| a.get(*name) != b.get(*name)).collect();
    let change = |name: &String| Change {
        name: name.clone(),
        a: a.get(name).cloned(),
        b: b.get(name).cloned(),
    };
    let mut changes: Vec<_> = names.into_iter().map(change).collect();
    changes.sort_by_cached_key(|change| natural_order(&change.name));
    changes
}

fn print(part: &str, changes: &[Change], readable: bool) {
    let value = |value: &Option<Value>| plain_value(value.as_ref());
    let how = |change: &&Change| match (&change.a, &change.b) {
        _ if readable => format!("{} -> {}", value(&change.a), value(&change.b)),
        (Some(_), Some(_)) => "changed".to_owned(),
        (Some(_), None) => "only in the first".to_owned(),
        (None, _) => "only in the second".to_owned(),
    };
    // Only a node's name has a layer to fold; the slash makes it a piece.
    let ids: Vec<_> = changes.iter().map(|c| NodeId::from(format!("/{}", c.name))).collect();
    let groups = fold(ids.iter().zip(changes), |change| {
        (how(change), (part != "nodes").then(|| change.name.clone()))
    });
    answer(format_args!("{part}:"));
    for group in groups.iter().take(SHOWN) {
        answer(format_args!("    {} {}", &group.label[1..], how(&group.items[0])));
    }
    if groups.len() > SHOWN {
        answer(format_args!("    and {} more; --json has all", groups.len() - SHOWN));
    }
}

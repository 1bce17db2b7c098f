//! `mlkiln diff`: how two builds differ, from their manifests.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::Args;
use mlkiln_graph::NodeId;
use mlkiln_plan::{BuildFile, MANIFEST, OUT, Problem};
use serde::Serialize;
use serde_json::{Value, json};

use crate::cli::Global;
use crate::console::{answer, answer_json, count};
use crate::exit::{FAILED, Shown};
use crate::fold::{fold, natural_order};
use crate::manifest::Manifest;

/// Lines that are printed for each part.
const SHOWN: usize = 20;

#[derive(Args)]
pub struct Arguments {
    /// A target, an output folder, a file in one, or a manifest
    a: PathBuf,
    /// Another
    b: PathBuf,
    /// Exit with status 1 if the builds differ
    #[arg(long)]
    exit_code: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Change {
    name: String,
    a: Option<Value>,
    b: Option<Value>,
}

type Part = BTreeMap<String, Value>;
type PartOf = fn(&Manifest) -> Part;

/// The parts of a manifest that are compared, and whether a person can read their values.
const PARTS: [(&str, PartOf, bool); 5] = [
    ("settings", settings, true),
    ("provenance", provenance, true),
    ("sources", sources, false),
    ("nodes", nodes, false),
    ("outputs", outputs, false),
];

pub fn run(global: &Global, arguments: &Arguments) -> Result<()> {
    let (a, b) = (find(global, &arguments.a)?, find(global, &arguments.b)?);
    let changes =
        PARTS.map(|(name, part, readable)| (name, compare(&part(&a), &part(&b)), readable));
    let same = changes.iter().all(|(_, changes, _)| changes.is_empty());
    let same_outputs = outputs(&a) == outputs(&b);
    if arguments.json {
        let mut value = json!({"same": same, "same_outputs": same_outputs});
        changes.iter().for_each(|(name, changes, _)| value[name] = json!(changes));
        answer_json(&value)?;
    } else if same {
        answer("the builds are the same");
    } else {
        changes
            .iter()
            .filter(|(_, changes, _)| !changes.is_empty())
            .for_each(|(n, c, r)| print(n, c, *r));
        let equal = nodes(&a)
            .iter()
            .filter(|(name, result)| {
                b.nodes.get(*name).is_some_and(|n| json!(n.result) == **result)
            })
            .count();
        let verdict = if same_outputs { "are the same" } else { "differ" };
        answer(format_args!("the outputs {verdict}; {} with equal results", count(equal, "node")));
    }
    if arguments.exit_code && !same {
        bail!(Shown(FAILED));
    }
    Ok(())
}

fn find(global: &Global, given: &Path) -> Result<Manifest> {
    let project = BuildFile::find(global.directory.as_deref().unwrap_or(Path::new("."))).ok();
    let in_project = project.iter().flat_map(|root| [root.join(OUT).join(given), root.join(given)]);
    let is_manifest = |path: &Path| {
        path.extension().is_some_and(|end| end == "json") && Manifest::read(path).is_ok()
    };
    let manifest_of = |path: PathBuf| match path.ends_with(MANIFEST) || is_manifest(&path) {
        true => Some(path),
        false if path.is_dir() => Some(path.join(MANIFEST)).filter(|path| path.exists()),
        false => path
            .ancestors()
            .skip(1)
            .take(2)
            .map(|folder| folder.join(MANIFEST))
            .find(|path| path.exists()),
    };
    let Some(path) = [given.to_owned()]
        .into_iter()
        .chain(in_project)
        .filter(|path| path.exists())
        .find_map(manifest_of)
    else {
        let problem =
            Problem::new(format_args!("no {MANIFEST} was found for `{}`", given.display()));
        bail!(
            problem.help("name a target that has been built, or a folder or file of its outputs")
        );
    };
    let manifest = Manifest::read(&path)?;
    if !manifest.complete {
        bail!(
            "the delivery to {} was cut short; build it again",
            path.parent().unwrap_or(&path).display()
        );
    }
    Ok(manifest)
}

fn settings(manifest: &Manifest) -> Part {
    manifest
        .settings
        .clone()
        .into_iter()
        .chain([("kind".to_owned(), json!(manifest.kind))])
        .collect()
}

fn provenance(manifest: &Manifest) -> Part {
    manifest
        .provenance
        .clone()
        .into_iter()
        .chain([("mlkiln".to_owned(), json!(manifest.mlkiln))])
        .collect()
}

fn sources(manifest: &Manifest) -> Part {
    let sources = manifest.nodes.values().flat_map(|node| &node.sources);
    sources.filter_map(|(label, digest)| Some((label.to_string(), json!((*digest)?)))).collect()
}

fn nodes(manifest: &Manifest) -> Part {
    manifest.nodes.iter().map(|(name, node)| (name.clone(), json!(node.result))).collect()
}

/// Outputs are named after their target, which is no difference.
fn outputs(manifest: &Manifest) -> Part {
    let prefix = format!("{}.", manifest.target);
    let name =
        |path: &str| path.strip_prefix(&prefix).map_or(path.to_owned(), |end| format!("*.{end}"));
    manifest.outputs.iter().map(|(path, output)| (name(path.as_str()), json!(output))).collect()
}

fn compare(a: &Part, b: &Part) -> Vec<Change> {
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
    let value = |value: &Option<Value>| match value {
        Some(Value::String(text)) => text.clone(),
        other => other.as_ref().map_or("(not set)".to_owned(), Value::to_string),
    };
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

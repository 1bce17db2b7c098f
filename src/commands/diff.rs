//! `mlkiln diff`: how two builds differ, from their manifests and their files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::Args;
use mlkiln_cache::TreePath;
use mlkiln_graph::NodeId;
use mlkiln_plan::manifest::{Manifest, Output, flattened};
use mlkiln_plan::{BuildFile, MANIFEST, OUT, Problem};
use serde::Serialize;
use serde_json::{Value, json};

use crate::cli::Global;
use crate::console::{answer, answer_json, count, plain_value};
use crate::exit::{FAILED, Shown};
use crate::fold::{fold, natural_order};

/// How many differences are printed for each part of the manifests.
const SHOWN: usize = 20;

#[derive(Args)]
pub struct Arguments {
    /// A target, an output folder, a file in one, a manifest, or a whole out/ folder
    a: PathBuf,
    /// The build to compare with, named in any of those ways
    b: PathBuf,
    /// Exit with status 1 if the builds differ
    #[arg(long)]
    exit_code: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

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

pub fn run(global: &Global, arguments: &Arguments) -> Result<()> {
    let same = match (delivered_in(&arguments.a), delivered_in(&arguments.b)) {
        (Some(a), Some(b)) if !(a.is_empty() && b.is_empty()) => {
            all_targets(&a, &b, arguments.json)?
        }
        _ => one_target(global, arguments)?,
    };
    if arguments.exit_code && !same {
        bail!(Shown(FAILED));
    }
    Ok(())
}

/// Shows how two builds of a target differ, and gives whether they are the same.
fn one_target(global: &Global, arguments: &Arguments) -> Result<bool> {
    let (a, b) = match (find(global, &arguments.a)?, find(global, &arguments.b)?) {
        (Named::File { folder: a, file: in_a }, Named::File { folder: b, file: in_b }) => {
            let name = arguments.a.file_name().context("the path names no file")?;
            let name = TreePath::new(name.to_string_lossy())?;
            (with_one_file(&a, &name, &in_a)?, with_one_file(&b, &name, &in_b)?)
        }
        (a, b) => (a.read()?, b.read()?),
    };
    let difference = Difference::between(&a, &b);
    if arguments.json {
        answer_json(&difference.to_json())?;
    } else if difference.is_none() {
        answer("the builds are the same");
    } else {
        difference.print();
    }
    Ok(difference.is_none())
}

/// Delivered folders by their names.
type Folders = BTreeMap<String, PathBuf>;

/// The delivered folders in `folder`, if that is a folder and is not delivered itself.
fn delivered_in(folder: &Path) -> Option<Folders> {
    let entries = folder.read_dir().ok().filter(|_| !folder.join(MANIFEST).exists())?.flatten();
    let delivered = entries.filter(|entry| entry.path().join(MANIFEST).exists());
    Some(delivered.map(|it| (it.file_name().to_string_lossy().into_owned(), it.path())).collect())
}

/// Shows how two whole `out/` folders differ, and gives whether they are the same.
fn all_targets(a: &Folders, b: &Folders, json: bool) -> Result<bool> {
    let only = |these: &Folders, those: &Folders| -> Vec<String> {
        these.keys().filter(|name| !those.contains_key(*name)).cloned().collect()
    };
    let (only_in_a, only_in_b) = (only(a, b), only(b, a));
    let mut both = BTreeMap::new();
    for (name, in_a, in_b) in a.iter().filter_map(|(name, it)| Some((name, it, b.get(name)?))) {
        let [in_a, in_b] = [in_a, in_b].map(|folder| Named::Folder(folder.clone()).read());
        both.insert(name, Difference::between(&in_a?, &in_b?));
    }
    let equal = both.values().filter(|difference| difference.is_none()).count();
    let differing = both.len() - equal + only_in_a.len() + only_in_b.len();
    if json {
        let targets: BTreeMap<_, _> = both.iter().map(|(name, it)| (name, it.to_json())).collect();
        answer_json(&json!({
            "same": differing == 0, "targets": targets, "only_in_a": only_in_a, "only_in_b": only_in_b,
        }))?;
        return Ok(differing == 0);
    }
    for (name, difference) in both.iter().filter(|(_, difference)| !difference.is_none()) {
        answer(format_args!("==> {name}"));
        difference.print();
    }
    only_in_a.iter().for_each(|name| answer(format_args!("==> {name} is only in the first")));
    only_in_b.iter().for_each(|name| answer(format_args!("==> {name} is only in the second")));
    match differing {
        0 => answer(format_args!("the builds are the same: {}", count(equal, "target"))),
        _ => answer(format_args!(
            "{} with a difference, {equal} without",
            count(differing, "target")
        )),
    }
    Ok(differing == 0)
}

/// How two manifests differ.
struct Difference {
    /// Each of [`PARTS`] by name, with its changes and whether a person can read their values.
    parts: Vec<(&'static str, Vec<Change>, bool)>,
    same_outputs: bool,
    equal_nodes: usize,
}

impl Difference {
    fn between(a: &Manifest, b: &Manifest) -> Self {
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

    fn is_none(&self) -> bool {
        self.parts.iter().all(|(_, changes, _)| changes.is_empty())
    }

    fn to_json(&self) -> Value {
        let mut value = json!({"same": self.is_none(), "same_outputs": self.same_outputs});
        self.parts.iter().for_each(|(name, changes, _)| value[name] = json!(changes));
        value
    }

    fn print(&self) {
        let changed = self.parts.iter().filter(|(_, changes, _)| !changes.is_empty());
        changed.for_each(|(name, changes, readable)| print(name, changes, *readable));
        let verdict = if self.same_outputs { "are the same" } else { "differ" };
        let equal = count(self.equal_nodes, "node");
        answer(format_args!("the outputs {verdict}; {equal} with equal results"));
    }
}

/// What an argument names.
enum Named {
    /// A manifest by itself, which is taken at its word.
    Manifest(PathBuf),
    /// A delivered folder.
    Folder(PathBuf),
    /// A file in a delivered folder.
    File { folder: PathBuf, file: PathBuf },
}

fn find(global: &Global, given: &Path) -> Result<Named> {
    let project = BuildFile::find(global.directory.as_deref().unwrap_or(Path::new("."))).ok();
    let in_project = project.iter().flat_map(|root| [root.join(OUT).join(given), root.join(given)]);
    let mut candidates = [given.to_owned()].into_iter().chain(in_project);
    candidates.find_map(|path| Named::at(&path)).ok_or_else(|| {
        Problem::new(format_args!(
            "`{}` does not exist, or no {MANIFEST} goes with it",
            given.display()
        ))
        .help("name a target that has been built, or a folder or file of its outputs")
        .into()
    })
}

impl Named {
    fn at(path: &Path) -> Option<Self> {
        let path = path.canonicalize().ok()?;
        let is_delivered = |folder: &&Path| folder.join(MANIFEST).exists();
        if path.is_dir() {
            return is_delivered(&path.as_path()).then_some(Self::Folder(path));
        }
        let is_json = path.extension().is_some_and(|extension| extension == "json");
        if path.ends_with(MANIFEST) || (is_json && Manifest::read(&path).is_ok()) {
            return Some(Self::Manifest(path));
        }
        let folder = path.ancestors().skip(1).find(is_delivered)?.to_owned();
        Some(Self::File { folder, file: path })
    }

    /// The build's manifest, with the outputs as they are on disk today.
    fn read(&self) -> Result<Manifest> {
        let folder = match self {
            Self::Manifest(path) => return read_complete(path),
            Self::Folder(folder) | Self::File { folder, .. } => folder,
        };
        let mut manifest = read_complete(&folder.join(MANIFEST))?;
        let mut stated = std::mem::take(&mut manifest.outputs);
        if let Self::File { file, .. } = self {
            stated.entry(TreePath::below(folder, file)?).or_default();
        }
        for (name, stated) in stated {
            let path = folder.join(&name);
            let found = path.exists().then(|| Output::read(&path)).transpose()?;
            if found != stated {
                mlkiln_exec::warn(format_args!("{} is not as it was delivered", path.display()));
            }
            if found.is_some() {
                manifest.outputs.insert(name, found);
            }
        }
        Ok(manifest)
    }
}

/// The manifest of `folder`, with `file` as its only output, under `name`.
fn with_one_file(folder: &Path, name: &TreePath, file: &Path) -> Result<Manifest> {
    let outputs = [(name.clone(), Some(Output::read(file)?))].into();
    // Without a target, `outputs` takes no part of the name for the target's.
    Ok(Manifest { outputs, target: String::new(), ..read_complete(&folder.join(MANIFEST))? })
}

fn read_complete(path: &Path) -> Result<Manifest> {
    let manifest = Manifest::read(path)?;
    if !manifest.complete {
        let folder = path.parent().unwrap_or(path).display();
        bail!("the build that delivered {folder} was cut short; build it again");
    }
    Ok(manifest)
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

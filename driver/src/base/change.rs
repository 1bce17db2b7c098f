//! How one target differs between the two sides.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use mlkiln_cache::{Digest, TreePath};
use mlkiln_plan::is_on_hub;
use mlkiln_plan::manifest::flattened;
use serde::Serialize;
use serde_json::{Map, Value};

use super::side::{Described, Results};
use crate::project::Project;

/// The keys that change how or whether a target is built, and nothing in its outputs.
const WITHOUT_EFFECT: [&str; 2] = ["timeout", "default"];

/// A setting or an input, with its value on each side that has it.
#[derive(Clone, Serialize)]
pub struct Change {
    /// A key, a file's path, or the label of a node's input.
    pub name: String,
    /// The value at the base. That of an input is its digest.
    pub base: Option<Value>,
    /// The value in the working tree.
    pub head: Option<Value>,
}

/// What has become of a target since the base.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// The base does not have it.
    Added,
    /// Only the base has it.
    Removed,
    /// A setting or an input differs, or those of a target that it reads.
    Changed,
}

/// How one target differs.
#[derive(Serialize)]
pub struct TargetChange {
    /// Whether the target is new, gone, or on both sides.
    pub status: Verdict,
    /// The target's settings that differ.
    pub settings: Vec<Change>,
    /// The target's files, revisions and tools that differ.
    pub inputs: Vec<Change>,
    /// The changed targets whose outputs it reads.
    pub through: Vec<String>,
    /// Why it cannot be planned on one side, so that not all its inputs are known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// Whether both sides have equal outputs, if a cache has both.
    pub same_outputs: Option<bool>,
    /// What is known of its build at the base.
    pub base: Results,
    /// What is known of its build in the working tree.
    pub head: Results,
}

/// Where a file that git calls changed lies on each side. It may be absent from either.
pub(super) struct ChangedFile {
    pub(super) base: PathBuf,
    pub(super) head: PathBuf,
}

impl TargetChange {
    pub(super) fn between<'a>(
        project: &Project,
        base: Option<&Described>,
        head: Option<&Described>,
        files: impl Iterator<Item = &'a ChangedFile>,
    ) -> Self {
        let results =
            |side: Option<&Described>| side.map(|it| it.results.clone()).unwrap_or_default();
        let mut change = Self {
            status: if head.is_some() { Verdict::Added } else { Verdict::Removed },
            settings: Vec::new(),
            inputs: Vec::new(),
            through: Vec::new(),
            error: head.and_then(|head| head.error.clone()),
            same_outputs: None,
            base: results(base),
            head: results(head),
        };
        let (Some(base), Some(head)) = (base, head) else { return change };
        change.status = Verdict::Changed;
        change.settings = differences(&base.settings, &head.settings);
        change.same_outputs = base.results.digest.zip(head.results.digest).map(|(a, b)| a == b);
        change.inputs = files_within(project, &head.paths, files);
        if base.error.is_some() || head.error.is_some() {
            // A target that lacks the same input on both sides has not changed by that.
            let at_base = base.error.as_ref().map(|error| format!("at the base: {error}"));
            change.error = change.error.xor(at_base);
            return change;
        }
        change.inputs.extend(differences(&base.provenance, &head.provenance));
        let is_explained = !change.settings.is_empty() || !change.inputs.is_empty();
        let sources = changed_sources(base, head, &change.inputs, is_explained);
        change.inputs.extend(sources);
        change
    }

    /// Whether its outputs may differ.
    pub(super) fn is_reached(&self) -> bool {
        self.status != Verdict::Changed
            || self.error.is_some()
            || !self.inputs.is_empty()
            || !self.through.is_empty()
            || self.settings.iter().any(|it| !WITHOUT_EFFECT.contains(&it.name.as_str()))
    }
}

/// Those of `files` that are one of a target's `paths`, or lie below one.
fn files_within<'a>(
    project: &Project,
    paths: &[String],
    files: impl Iterator<Item = &'a ChangedFile>,
) -> Vec<Change> {
    let planner = &project.planner;
    let resolve = |path: &String| {
        let path = planner.file().resolve(path);
        path.canonicalize().unwrap_or(path)
    };
    let paths: Vec<_> = paths.iter().map(resolve).collect();
    let digest =
        |path: &Path| Some(planner.files().file(path).ok()?.digest_with_mode().to_string().into());
    let within = files.filter(|file| paths.iter().any(|path| file.head.starts_with(path)));
    let change = |file: &ChangedFile| Change {
        name: TreePath::below(planner.root(), &file.head)
            .map_or_else(|_| file.head.display().to_string(), |path| path.to_string()),
        base: digest(&file.base),
        head: digest(&file.head),
    };
    within.map(change).filter(|change| change.base != change.head).collect()
}

/// The inputs of a target's nodes that differ, but for those that are `known` as files. Where a
/// difference `is_explained` already, only files are named: the rest, such as tensors, follows.
fn changed_sources(
    base: &Described,
    head: &Described,
    known: &[Change],
    is_explained: bool,
) -> Vec<Change> {
    let digest = |side: &Described, label: &str| {
        let digests = side.sources.get(label)?;
        let only = digests.first().filter(|_| digests.len() == 1).copied();
        Some(only.unwrap_or_else(|| Digest::of_value("sources", digests)).to_string().into())
    };
    let known: BTreeSet<_> = known.iter().map(|change| change.name.as_str()).collect();
    let labels: BTreeSet<_> = base.sources.keys().chain(head.sources.keys()).collect();
    let differing = labels.into_iter().filter(|it| base.sources.get(*it) != head.sources.get(*it));
    let change = |label: &std::sync::Arc<str>| {
        let file = label.strip_prefix("file ").or(is_on_hub(label).then_some(&**label));
        let name = file.or((!is_explained).then_some(label)).filter(|it| !known.contains(it))?;
        Some(Change { name: name.to_owned(), base: digest(base, label), head: digest(head, label) })
    };
    differing.filter_map(change).collect()
}

/// The entries that differ, with those of inner tables under dotted names.
pub(super) fn differences(base: &Map<String, Value>, head: &Map<String, Value>) -> Vec<Change> {
    let [base, head] = [base, head].map(flattened);
    let names: BTreeSet<_> = base.keys().chain(head.keys()).collect();
    let change = |name: &String| Change {
        name: name.clone(),
        base: base.get(name).cloned(),
        head: head.get(name).cloned(),
    };
    names.into_iter().filter(|name| base.get(*name) != head.get(*name)).map(change).collect()
}

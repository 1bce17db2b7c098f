//! The differences between the two sides, target by target.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use anyhow::Result;
use mlkiln_cache::{Digest, TreePath};
use mlkiln_graph::History;
use mlkiln_plan::manifest::flattened;
use mlkiln_plan::{BuildFile, FILE_NAME, Grammar, Lock, LockMode, Planner, is_named_by, is_on_hub};
use serde::Serialize;
use serde_json::{Map, Value};

use super::checkout::{Untracked, check_out};
use super::side::{Described, Results, describe};
use crate::git::{Changes, Revision};
use crate::project::Project;
use crate::request::Request;

/// The keys that change how or whether a target is built, and nothing in its outputs.
const WITHOUT_EFFECT: [&str; 2] = ["timeout", "default"];

/// The git revision that a project is compared with.
pub struct Base {
    name: String,
    revision: Revision,
}

/// How a project differs from a [`Base`].
#[derive(Serialize)]
pub struct Comparison {
    /// The revision as it was named.
    pub revision: String,
    /// The commit that it stands for.
    pub commit: String,
    /// The settings of sections such as `[toolchain]` that differ.
    pub sections: Vec<Change>,
    /// The targets that a difference reaches, by name.
    pub targets: BTreeMap<String, TargetChange>,
    /// The number of the other targets.
    pub unchanged: usize,
}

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
    /// Which sides have it.
    pub status: Verdict,
    /// Its settings that differ.
    pub settings: Vec<Change>,
    /// Its files, revisions and tools that differ.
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

/// The project at the base.
#[derive(Default)]
struct BaseSide {
    root: PathBuf,
    sections: Map<String, Value>,
    targets: BTreeMap<String, Described>,
}

impl Base {
    /// Finds the revision `name` of the repository around `folder`.
    pub fn find(folder: &Path, name: &str) -> Result<Self> {
        Ok(Self { name: name.to_owned(), revision: Revision::find(folder, name)? })
    }

    /// Compares what `words` name, and all that it reads. `project` must not have been run.
    pub fn compare(
        &self,
        project: &mut Project,
        grammar: Grammar,
        words: &[String],
    ) -> Result<Comparison> {
        project.only_look();
        let file = project.planner.file();
        let chosen = match words {
            [] => file.in_scope().collect(),
            _ => Request::targets(project, words)?,
        };
        let head = describe(&project.planner, &project.history, &chosen)?;
        let file = project.planner.file();
        let is_gone_and_chosen = |name: &str, folder: &str| {
            let is_chosen = words.iter().any(|word| is_named_by(name, word));
            file.index_of(name).is_none()
                && (is_chosen || (words.is_empty() && file.has_in_scope(folder)))
        };
        let is_wanted =
            |name: &str, folder: &str| head.contains_key(name) || is_gone_and_chosen(name, folder);

        let changes = self.revision.changes()?;
        let mut base = self.plan(project, grammar, &changes, Untracked::LeftOut, &is_wanted)?;
        // Weights are often neither tracked nor ignored. They were there at the base too.
        let is_unplanned = |target: &Described| target.error.is_some();
        let mut with_untracked = BTreeSet::new();
        if !changes.untracked.is_empty() && base.targets.values().any(is_unplanned) {
            let second = self.plan(project, grammar, &changes, Untracked::Kept, &is_wanted)?;
            for (name, target) in second.targets {
                if base.targets.get(&name).is_none_or(is_unplanned) {
                    with_untracked.insert(name.clone());
                    base.targets.insert(name, target);
                }
            }
        }

        let tracked =
            self.changed_files(project, &base.root, changes.changed.union(&changes.added));
        let untracked = self.changed_files(project, &base.root, changes.untracked.iter());
        let mut targets = BTreeMap::new();
        for name in head.keys().chain(base.targets.keys().filter(|it| file.index_of(it).is_none()))
        {
            let untracked = untracked.iter().filter(|_| !with_untracked.contains(name));
            let files = tracked.iter().chain(untracked);
            let change =
                TargetChange::between(project, base.targets.get(name), head.get(name), files);
            targets.insert(name.clone(), change);
        }
        follow_readers(&mut targets, &head);
        let all = targets.len();
        targets.retain(|_, change| change.is_reached() || !change.settings.is_empty());
        Ok(Comparison {
            revision: self.name.clone(),
            commit: self.revision.commit.clone(),
            sections: differences(&base.sections, &sections_of(file)),
            unchanged: all - targets.len(),
            targets,
        })
    }

    /// Plans the targets of the base for whose name and folder `is_wanted` holds.
    fn plan(
        &self,
        project: &Project,
        grammar: Grammar,
        changes: &Changes,
        untracked: Untracked,
        is_wanted: &dyn Fn(&str, &str) -> bool,
    ) -> Result<BaseSide> {
        let store = project.store();
        let root = project.planner.root();
        let root = check_out(&self.revision, changes, untracked, root, store.scratch())?;
        let root = fs_err::canonicalize(root)?;
        let nothing = || BaseSide {
            root: root.clone(),
            sections: sections_of(project.planner.file()),
            ..BaseSide::default()
        };
        if !root.join(FILE_NAME).exists() {
            return Ok(nothing());
        }
        let read = BuildFile::load(&root, grammar, &[])
            .and_then(|file| Ok((file, Lock::load(&root, LockMode::Extend)?)));
        let (file, lock) = match read {
            Ok(read) => read,
            Err(error) => {
                let name = &self.name;
                mlkiln_exec::warn(format_args!(
                    "all targets count as new, since at {name}: {error:#}"
                ));
                return Ok(nothing());
            }
        };
        let sections = sections_of(&file);
        let all = file.targets().iter().enumerate();
        let wanted = all.filter(|(_, it)| is_wanted(it.name(), it.settings.folder()));
        let wanted: Vec<_> = wanted.map(|(index, _)| index).collect();
        let history = History::in_folder(&store.scratch().fresh_path());
        let targets = describe(&Planner::new(file, store.clone(), lock), &history, &wanted)?;
        Ok(BaseSide { root, sections, targets })
    }

    /// Each of `files`, whose paths start from the repository's top, on both sides.
    fn changed_files<'a>(
        &self,
        project: &Project,
        base_root: &Path,
        files: impl Iterator<Item = &'a PathBuf>,
    ) -> Vec<ChangedFile> {
        let root = project.planner.root();
        let depth = root.strip_prefix(&self.revision.top).map_or(0, |it| it.iter().count());
        let base_top = base_root.ancestors().nth(depth).unwrap_or(base_root);
        let both =
            |file| ChangedFile { base: base_top.join(file), head: self.revision.top.join(file) };
        let is_input = |file: &ChangedFile| {
            !file.head.starts_with(root.join(mlkiln_plan::OUT))
                && file.head != root.join("Build.lock")
        };
        files.map(both).filter(is_input).collect()
    }
}

/// Where a file that git calls changed lies on each side. It may be absent from either.
struct ChangedFile {
    base: PathBuf,
    head: PathBuf,
}

impl TargetChange {
    fn between<'a>(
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
    fn is_reached(&self) -> bool {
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

/// Marks each target that reads a reached one, however many lie between.
fn follow_readers(
    targets: &mut BTreeMap<String, TargetChange>,
    head: &BTreeMap<String, Described>,
) {
    let mut readers = HashMap::<_, Vec<_>>::new();
    for (name, target) in head {
        target.reads.iter().for_each(|read| readers.entry(read).or_default().push(name));
    }
    let mut open: Vec<_> = head.keys().filter(|name| targets[*name].is_reached()).collect();
    while let Some(name) = open.pop() {
        for &reader in readers.get(name).into_iter().flatten() {
            let Some(change) = targets.get_mut(reader) else { continue };
            open.extend((!change.is_reached()).then_some(reader));
            change.through.push(name.clone());
        }
    }
    targets.values_mut().for_each(|change| change.through.sort_unstable());
}

fn sections_of(file: &BuildFile) -> Map<String, Value> {
    file.sections().iter().map(|it| (it.name().to_owned(), it.to_json().into())).collect()
}

/// The entries that differ, with those of inner tables under dotted names.
fn differences(base: &Map<String, Value>, head: &Map<String, Value>) -> Vec<Change> {
    let [base, head] = [base, head].map(flattened);
    let names: BTreeSet<_> = base.keys().chain(head.keys()).collect();
    let change = |name: &String| Change {
        name: name.clone(),
        base: base.get(name).cloned(),
        head: head.get(name).cloned(),
    };
    names.into_iter().filter(|name| base.get(*name) != head.get(*name)).map(change).collect()
}

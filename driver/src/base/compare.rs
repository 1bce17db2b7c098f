//! Planning a project at a git revision and in the working tree, and pairing their targets.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use anyhow::Result;
use mlkiln_graph::History;
use mlkiln_plan::{BuildFile, FILE_NAME, Grammar, Lock, LockMode, Planner, is_named_by};
use serde::Serialize;
use serde_json::{Map, Value};

use super::change::{Change, ChangedFile, TargetChange, differences};
use super::checkout::{Untracked, check_out};
use super::side::{Described, describe};
use crate::git::{Changes, Revision};
use crate::project::Project;
use crate::request::Request;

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

//! What a kind plans with, and the planning of all chosen targets.

use std::any::{Any, TypeId};
use std::borrow::Cow;
use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail};
use mlkiln_cache::{Files, Store, TreePath};
use mlkiln_graph::{Graph, Input, NodeRef};

use crate::kind::{Part, compose};
use crate::{BuildFile, Lock, MANIFEST, Planned, Problem, Settings, Target};

/// The folder beside Build.toml that outputs are delivered to.
pub const OUT: &str = "out";

/// A planned target.
#[derive(Debug)]
pub struct TargetPlan {
    /// The place in the graph whose outputs are the content of `out/NAME/`.
    pub root: NodeRef,
    /// The files and folders in it, the main one first, if they are known beforehand.
    pub promised: Option<Vec<TreePath>>,
    /// A lower bound of their size in bytes.
    pub least_size: u64,
    /// See [`Planned::pieces_after`].
    pub pieces_after: Option<NodeRef>,
    /// What the kind adds to the manifest.
    pub provenance: serde_json::Map<String, serde_json::Value>,
}

type Shared = HashMap<(TypeId, String), Arc<dyn Any + Send + Sync>>;

/// A project on its way to a graph.
pub struct Planner {
    file: BuildFile,
    graph: Graph,
    store: Store,
    files: Arc<Files>,
    lock: Arc<Lock>,
    plans: Vec<Option<TargetPlan>>,
    shared: Mutex<Shared>,
}

impl Planner {
    /// A planner that has planned nothing.
    pub fn new(file: BuildFile, store: Store, lock: Lock) -> Self {
        let files = Arc::new(store.files(file.root()));
        let plans = file.targets().iter().map(|_| None).collect();
        Self {
            file,
            graph: Graph::default(),
            store,
            files,
            lock: Arc::new(lock),
            plans,
            shared: Mutex::default(),
        }
    }

    /// The project's description.
    pub fn file(&self) -> &BuildFile {
        &self.file
    }

    /// The folder of Build.toml: absolute, with links resolved.
    pub fn root(&self) -> &Path {
        self.file.root()
    }

    /// The graph to add nodes to.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// The cache.
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// The remembered file digests.
    pub fn files(&self) -> &Arc<Files> {
        &self.files
    }

    /// Build.lock.
    pub fn lock(&self) -> &Arc<Lock> {
        &self.lock
    }

    /// A section such as `[toolchain]`.
    pub fn section(&self, name: &str) -> &Settings {
        self.file.section(name)
    }

    /// The one `T` for `name` in this build. `make` runs for the first target that asks.
    pub fn shared<T: Any + Send + Sync>(
        &self,
        name: &str,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        let id = (TypeId::of::<T>(), name.to_owned());
        let table = || self.shared.lock().expect("no panic holds the lock");
        let known = table().get(&id).cloned();
        let value = match known {
            Some(value) => value,
            None => {
                let made = Arc::new(make()?);
                table().entry(id).or_insert(made).clone()
            }
        };
        Ok(value.downcast().expect("the table is keyed by type"))
    }

    /// The absolute path for one that is written in Build.toml, with `~` expanded. What lies in a
    /// target's output folder is refused, since it may be stale: use [`input`](Self::input).
    pub fn path(&self, settings: &Settings, key: &str, written: &str) -> Result<PathBuf, Problem> {
        if self.file.producers_of(written).is_empty() {
            return Ok(resolve(self.root(), written));
        }
        let problem = settings.item_problem(
            key,
            written,
            format_args!("`{key}` cannot be another target's output"),
        );
        Err(problem.help("it is read before anything runs; copy it out of out/ and name the copy"))
    }

    /// The file for a path that is written under `key`: a user's file, or an output of the target
    /// `NAME` if it starts with `out/NAME/`. The key's type must be [`Path`](crate::Type::Path).
    pub fn input(&self, settings: &Settings, key: &str, written: &str) -> Result<Input> {
        let refuse = |message: String| settings.item_problem(key, written, message);
        if let [producer] = self.file.producers_of(written)[..] {
            let inside = self
                .file
                .below_out(written)
                .and_then(|path| TreePath::new(path.split_once('/')?.1).ok());
            let inside = inside.ok_or_else(|| {
                refuse(format!("`{written}` is a folder, where a file is needed"))
            })?;
            return Ok(Input::Output(
                self.output_of(settings, key, written, producer, Some(&inside))?,
                inside,
            ));
        }
        let path = resolve(self.root(), written);
        match std::fs::metadata(&path) {
            Ok(found) if found.is_file() => Ok(Input::Source(self.files.file_with(path, &found)?)),
            Ok(_) => bail!(refuse(format!("`{written}` is not a regular file"))),
            Err(error) => bail!(self.missing(settings, key, written, &error)),
        }
    }

    /// The problem of an input that cannot be found.
    pub fn missing(
        &self,
        settings: &Settings,
        key: &str,
        written: &str,
        error: &std::io::Error,
    ) -> Problem {
        if error.kind() != std::io::ErrorKind::NotFound {
            return settings.item_problem(
                key,
                written,
                format_args!("cannot read `{written}`: {error}"),
            );
        }
        let problem = settings.item_problem(
            key,
            written,
            format_args!("the input `{written}` does not exist"),
        );
        if let Some(below) = self.file.below_out(written) {
            let name = below.split('/').next().unwrap_or_default();
            let problem = settings.item_problem(
                key,
                written,
                format_args!(
                    "the input `{written}` does not exist, and no target is named `{name}`"
                ),
            );
            return problem.suggest(name, self.file.targets().iter().map(Target::name));
        }
        let path = resolve(self.root(), written);
        let beside =
            path.parent().and_then(|folder| folder.read_dir().ok()).into_iter().flatten().flatten();
        let names: Vec<_> =
            beside.take(10_000).filter_map(|entry| entry.file_name().into_string().ok()).collect();
        match crate::nearest(
            &path.file_name().unwrap_or_default().to_string_lossy(),
            names.iter().map(String::as_str),
        ) {
            Some(near) => problem.help(format_args!("did you mean `{near}`?")),
            None => problem.help(format_args!("paths are relative to {}", self.root().display())),
        }
    }

    /// The root of the target `producer`, after checking that it will have the path `inside`.
    pub fn output_of(
        &self,
        settings: &Settings,
        key: &str,
        written: &str,
        producer: usize,
        inside: Option<&TreePath>,
    ) -> Result<NodeRef> {
        let name = self.file.targets()[producer].name();
        let plan = self
            .plan_of(producer)
            .with_context(|| format!("it needs `{name}`, which cannot be built"))?;
        if let Some((inside, promised)) = inside.zip(plan.promised.as_ref())
            && !promised
                .iter()
                .any(|path| inside.is_within(path.as_str()) || path.is_within(inside.as_str()))
        {
            let problem = settings.item_problem(
                key,
                written,
                format_args!("`{name}` has no output `{inside}`"),
            );
            bail!(problem.suggest(inside.as_str(), promised.iter().map(TreePath::as_str)));
        }
        Ok(plan.root)
    }

    /// The plan of the target at `index`, if it has been planned.
    pub fn plan_of(&self, index: usize) -> Option<&TargetPlan> {
        self.plans[index].as_ref()
    }

    /// Plans `chosen` and the targets that they depend on. Gives the error of each that failed.
    pub fn plan(&mut self, chosen: &[usize]) -> Result<Vec<(usize, anyhow::Error)>> {
        let mut failures = Vec::new();
        for index in crate::order::order(&self.file, chosen)? {
            mlkiln_exec::check_interrupt()?;
            if self.plans[index].is_none() {
                let Target { kind, settings, .. } = &self.file.targets()[index];
                match (kind.plan)(self, settings).and_then(|planned| self.finish(settings, planned))
                {
                    Ok(plan) => self.plans[index] = Some(plan),
                    Err(error) => failures.push((index, error)),
                }
            }
        }
        Ok(failures)
    }

    fn finish(&self, settings: &Settings, planned: Planned) -> Result<TargetPlan> {
        let promised = planned.promised();
        if let Some(path) = promised.as_deref().and_then(clash) {
            let message =
                format!("two outputs would be delivered to {OUT}/{}/{path}", settings.name());
            bail!(settings.item_problem("outputs", path, message).help("remove or rename one"));
        }
        let Planned { parts, checks, least_size, pieces_after, provenance } = planned;
        let root = match &parts[..] {
            [] => bail!("the target has no outputs"),
            [Part::All(node, _)] if checks.is_empty() => *node,
            [first, ..] => {
                let (first, others) = (
                    first.node(),
                    parts.iter().skip(1).map(Part::node).chain(checks).collect::<Vec<_>>(),
                );
                self.graph.view(
                    format!("{}:outputs", settings.name()),
                    first,
                    others,
                    move |done| compose(&parts, done),
                )
            }
        };
        Ok(TargetPlan { root, promised, least_size, pieces_after, provenance })
    }
}

/// A path that is named twice, that holds another, or that the manifest takes.
fn clash(paths: &[TreePath]) -> Option<&str> {
    let mut seen = std::collections::BTreeSet::from([MANIFEST]);
    let twice = paths.iter().map(TreePath::as_str).find(|path| !seen.insert(path));
    twice.or_else(|| {
        paths.iter().find(|path| path.folders().any(|f| seen.contains(f))).map(TreePath::as_str)
    })
}

impl BuildFile {
    /// The absolute path for a written one, with `~` expanded.
    pub fn resolve(&self, written: &str) -> PathBuf {
        resolve(self.root(), written)
    }

    /// The part of a written path after `out/`, if it lies there.
    pub fn below_out<'a>(&self, written: &'a str) -> Option<Cow<'a, str>> {
        if !written.contains(OUT) {
            return None;
        }
        if written.split('/').all(|part| !matches!(part, "" | "." | ".." | "~")) {
            let (first, rest) = written.split_once('/').unwrap_or((written, ""));
            return (first == OUT).then_some(rest.into());
        }
        let mut plain = PathBuf::new();
        for component in resolve(self.root(), written).components() {
            match component {
                Component::ParentDir => drop(plain.pop()),
                other => plain.push(other),
            }
        }
        Some(plain.strip_prefix(self.root().join(OUT)).ok()?.to_str()?.to_owned().into())
    }

    /// The targets in whose output folders a written path or pattern lies.
    pub fn producers_of(&self, written: &str) -> Vec<usize> {
        let Some(below) = self.below_out(written) else { return Vec::new() };
        match below.split('/').next().unwrap_or_default() {
            "" | "**" => (0..self.targets.len()).collect(),
            name if name.contains(['*', '?', '[']) => self.select(&[name]).unwrap_or_default(),
            name => self.index_of(name).into_iter().collect(),
        }
    }
}

pub(crate) fn resolve(root: &Path, written: &str) -> PathBuf {
    let below_home = written.strip_prefix("~/").or((written == "~").then_some(""));
    match below_home.and_then(|rest| Some(std::env::home_dir()?.join(rest))) {
        Some(path) => path,
        None => root.join(written),
    }
}

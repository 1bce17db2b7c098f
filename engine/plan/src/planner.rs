//! What a kind plans with, and the planning of all chosen targets.

use std::any::{Any, TypeId};
use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::{Arc, OnceLock, Weak};

use anyhow::{Result, bail};
use mlkiln_cache::{Files, Store, TreePath};
use mlkiln_graph::{Estimate, Graph, Node, NodeRef};
use parking_lot::Mutex;
use serde_json::{Map, Value};

use crate::build_file::BuildFile;
use crate::lock::Lock;
use crate::looking::NotDownloaded;
use crate::order::{Dependency, depth_first};
use crate::place::{OUT, Place};
use crate::planned::{Delivered, Planned, clashing_output, compose};
use crate::problem::Problem;
use crate::setting;
use crate::settings::Settings;
use crate::target::Target;
use crate::target_plan::TargetPlan;

/// An entry of a target's provenance: the names that lead to it, and its value.
type Note = (Vec<String>, Value);

/// Each value comes with what was noted while it was made, which holds for all who use it.
type Shared = HashMap<(TypeId, String), (Arc<dyn Any + Send + Sync>, Vec<Note>)>;

/// A project on its way to a graph.
pub struct Planner {
    /// This planner, for the targets that are [planned later](Self::plan_later).
    handle: Weak<Self>,
    /// Held while one of those is planned.
    planning_late: Mutex<()>,
    file: BuildFile,
    graph: Graph,
    store: Store,
    files: Arc<Files>,
    lock: Arc<Lock>,
    /// The plan of each target that has one.
    plans: Vec<OnceLock<TargetPlan>>,
    /// The targets that have failed in this call of [`plan`](Self::plan).
    failed: Mutex<BTreeSet<usize>>,
    /// The unsettled targets that the one being planned has asked for.
    awaited: Mutex<Vec<Dependency>>,
    /// The targets whose outputs the one being planned reads.
    read: Mutex<Vec<usize>>,
    /// What has been [noted](Self::note) of the target that is being planned.
    notes: Mutex<Vec<Note>>,
    /// The place of each written path that has been looked up on the disk.
    places: Mutex<HashMap<String, Place>>,
    shared: Mutex<Shared>,
}

impl Planner {
    /// A planner that has planned nothing.
    pub fn new(file: BuildFile, store: Store, lock: Lock) -> Arc<Self> {
        let files = Arc::new(store.files(file.root()));
        let plans = file.targets().iter().map(|_| OnceLock::new()).collect();
        Arc::new_cyclic(|handle| Self {
            handle: handle.clone(),
            planning_late: Mutex::default(),
            failed: Mutex::default(),
            file,
            graph: Graph::default(),
            store,
            files,
            lock: Arc::new(lock),
            plans,
            awaited: Mutex::default(),
            read: Mutex::default(),
            notes: Mutex::default(),
            places: Mutex::default(),
            shared: Mutex::default(),
        })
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
        let table = || self.shared.lock();
        let known = table().get(&id).cloned();
        let value = match known {
            Some((value, notes)) => {
                if !notes.is_empty() {
                    self.notes.lock().extend(notes);
                }
                value
            }
            None => {
                let earlier = self.notes.lock().len();
                let made = Arc::new(make()?);
                let notes = self.notes.lock().iter().skip(earlier).cloned().collect();
                table().entry(id).or_insert((made, notes)).0.clone()
            }
        };
        Ok(value.downcast().expect("the table is keyed by type"))
    }

    /// Adds to the [provenance](Planned::provenance) of the target that is being planned, for code
    /// that several kinds share. `["tools", "cmake"]` is the entry `cmake` of the table `tools`.
    pub fn note(&self, names: &[&str], value: impl Into<Value>) {
        let names = names.iter().map(|name| (*name).to_owned()).collect();
        self.notes.lock().push((names, value.into()));
    }

    /// What a path that is written in Build.toml leads to. The disk is asked once for each.
    pub fn place_of(&self, written: &str) -> Place {
        if let Some(output) = self.file.places.of_plain_output(written) {
            return output;
        }
        let mut places = self.places.lock();
        if let Some(known) = places.get(written) {
            return known.clone();
        }
        let place = self.file.place_at(&self.file.resolve(written));
        places.insert(written.to_owned(), place.clone());
        place
    }

    /// The problem of an input in the [leftover](Place::Leftover) folder of the target `name`.
    pub fn leftover(&self, settings: &Settings, key: &str, written: &str, name: &str) -> Problem {
        let message = format!(
            "no target is named `{name}`, and `{written}` leads to {OUT}/{name}, which is left over from an earlier build"
        );
        let problem = settings.item_problem(key, written, message);
        match crate::problem::nearest(name, self.file.targets().iter().map(Target::name)) {
            Some(near) => problem.help(format_args!("did you mean `{near}`?")),
            None => problem.help("name the target that makes it, or copy it out of out/"),
        }
    }

    /// The root of the target `producer`, after checking that it will have the path `inside`.
    ///
    /// If `producer` is not planned yet, this fails, and the asking target is planned again after
    /// it. That never happens for a path under a key of the type [`Path`](crate::Type::Path). For
    /// any other, ask for all producers before failing, and before adding any node.
    pub fn output_of(
        &self,
        settings: &Settings,
        key: &str,
        written: &str,
        producer: usize,
        inside: Option<&TreePath>,
    ) -> Result<NodeRef> {
        let name = self.file.targets()[producer].name();
        let Some(plan) = self.plan_of(producer) else {
            if !self.is_settled(producer) {
                let span = settings.item(key, written).map(|value| value.span.clone());
                self.awaited.lock().push(Dependency { target: producer, span });
            }
            bail!("it needs `{name}`, which cannot be built");
        };
        if let Some(inside) = inside.filter(|inside| !plan.may_have(inside)) {
            let message = format!("`{name}` has no output `{inside}`");
            let promised = plan.promised.iter().flatten().map(TreePath::as_str);
            bail!(settings.item_problem(key, written, message).suggest(inside.as_str(), promised));
        }
        self.read.lock().push(producer);
        Ok(plan.root)
    }

    /// The plan of the target at `index`, if it has been planned.
    pub fn plan_of(&self, index: usize) -> Option<&TargetPlan> {
        self.plans[index].get()
    }

    fn is_settled(&self, index: usize) -> bool {
        self.plans[index].get().is_some() || self.failed.lock().contains(&index)
    }

    /// Plans `chosen` and the targets that they depend on. Gives the error of each that failed.
    pub fn plan(&self, chosen: &[usize]) -> Result<Vec<(usize, anyhow::Error)>> {
        let mut failures = Vec::new();
        let mut attempt = |index: usize| {
            mlkiln_exec::check_interrupt()?;
            if self.is_settled(index) {
                return Ok(Vec::new());
            }
            let plan = self.plan_target(&self.file.targets()[index]);
            let awaited = std::mem::take(&mut *self.awaited.lock());
            match plan {
                _ if !awaited.is_empty() => {}
                Ok(plan) => drop(self.plans[index].set(plan)),
                Err(error) => {
                    self.failed.lock().insert(index);
                    failures.push((index, error));
                }
            }
            Ok(awaited)
        };
        let name_of = |index: usize| self.file.targets()[index].name();
        let planned =
            chosen.iter().try_for_each(|&index| depth_first(index, name_of, &mut attempt));
        // A later call reports these failures again.
        self.failed.lock().clear();
        planned.map(|()| failures)
    }

    /// Plans one target. The result does not count if the target has `awaited` others meanwhile.
    fn plan_target(&self, target: &Target) -> Result<TargetPlan> {
        let Target { kind, settings, .. } = target;
        target.ensure_filled_in()?;
        self.read.lock().clear();
        self.notes.lock().clear();
        let mut leftover = None;
        setting::paths_in(kind.keys, &settings.entries, &mut |path| {
            let written = path.as_text().unwrap_or_default();
            match self.place_of(written) {
                Place::Output { target, .. } if !self.is_settled(target) => {
                    let span = Some(path.span.clone());
                    self.awaited.lock().push(Dependency { target, span });
                }
                Place::Leftover { name } if leftover.is_none() => {
                    leftover =
                        Some(self.leftover(settings, "", written, &name).moved_to(&path.span));
                }
                _ => {}
            }
        });
        if let Some(problem) = leftover {
            bail!(problem);
        }
        if !self.awaited.lock().is_empty() {
            bail!("it needs targets that are not planned yet");
        }
        self.conclude(settings, (kind.plan)(self, settings))
    }

    pub(crate) fn handle(&self) -> Weak<Self> {
        self.handle.clone()
    }

    /// Runs `plan` for a target while the graph runs, and for one target at a time.
    pub(crate) fn plan_alone(
        &self,
        settings: &Settings,
        plan: impl FnOnce() -> Result<Planned>,
    ) -> Result<TargetPlan> {
        let _alone = self.planning_late.lock();
        // A target that could not be planned may have left some.
        self.notes.lock().clear();
        self.conclude(settings, plan())
    }

    /// The plan for what a kind has `planned`.
    fn conclude(&self, settings: &Settings, planned: Result<Planned>) -> Result<TargetPlan> {
        let planned = planned.or_else(|error| match error.downcast_ref() {
            Some(NotDownloaded { size }) => Ok(self.download_only(settings.name(), *size)),
            None => Err(error),
        });
        self.finish(settings, planned?)
    }

    /// What a command that only looks shows of a target whose model it would have to download.
    fn download_only(&self, target: &str, size: u64) -> Planned {
        /// A guess at the user's network.
        const BYTES_PER_SECOND: f32 = 20e6;
        let estimate = Estimate { seconds: size as f32 / BYTES_PER_SECOND, ..Estimate::default() };
        let node = Node::without_logic(format!("{target}:download"), "download");
        let node = node.setting("bytes", size).estimate(estimate);
        let node = self.graph.add(node, move |_| bail!(NotDownloaded { size }));
        Planned::new().add_all(node, None).pieces_after(node)
    }

    /// Checks the outputs that a kind declared, and joins them into the target's root.
    fn finish(&self, settings: &Settings, planned: Planned) -> Result<TargetPlan> {
        let promised = planned.promised();
        if let Some(path) = promised.as_deref().and_then(clashing_output) {
            let message =
                format!("two outputs would be delivered to {OUT}/{}/{path}", settings.name());
            bail!(settings.item_problem("outputs", path, message).help("remove or rename one"));
        }
        let Planned { parts, checks, least_size, pieces_after, mut provenance } = planned;
        let root = match &parts[..] {
            [] => bail!("the target has no outputs"),
            [Delivered::All(node, _)] if checks.is_empty() => *node,
            [first, ..] => {
                let id = format!("{}:outputs", settings.name());
                let first = first.node();
                let others: Vec<_> = parts[1..].iter().map(Delivered::node).chain(checks).collect();
                self.graph.view(id, first, others, move |done| compose(&parts, done))
            }
        };
        for (names, value) in self.notes.lock().drain(..) {
            add_note(&mut provenance, &names, value);
        }
        let mut reads = std::mem::take(&mut *self.read.lock());
        reads.sort_unstable();
        reads.dedup();
        Ok(TargetPlan {
            lineage: self.lineage_through(&reads),
            reads,
            fingerprint: OnceLock::new(),
            with_manifest: OnceLock::new(),
            root,
            promised,
            least_size,
            pieces_after,
            provenance,
            promised_index: OnceLock::new(),
        })
    }

    /// The targets with a provenance among `reads` and behind them.
    fn lineage_through(&self, reads: &[usize]) -> Vec<usize> {
        let mut lineage = Vec::new();
        for (target, plan) in reads.iter().filter_map(|&at| Some((at, self.plan_of(at)?))) {
            lineage.extend((!plan.provenance.is_empty()).then_some(target));
            lineage.extend(&plan.lineage);
        }
        lineage.sort_unstable();
        lineage.dedup();
        lineage
    }
}

/// Puts `value` where `names` lead in `table`, unless something is there.
fn add_note(table: &mut Map<String, Value>, names: &[String], value: Value) {
    match names {
        [] => {}
        [name] => drop(table.entry(name).or_insert(value)),
        [outer, inner @ ..] => {
            if let Value::Object(table) = table.entry(outer).or_insert(Map::new().into()) {
                add_note(table, inner, value);
            }
        }
    }
}

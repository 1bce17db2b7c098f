//! One build: from planned targets to delivered folders.

use std::cell::LazyCell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use mlkiln_cache::TreePath;
use mlkiln_exec::check_interrupt;
use mlkiln_graph::{NodeId, NodeRef, Outcome, Status, Visit};
use mlkiln_plan::figures::{ESTIMATE, EVAL, RUNTIMES};
use mlkiln_plan::manifest::Output;
use mlkiln_plan::{Ingredients, OUT, Planner, by_target};
use rayon::prelude::*;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::budget::Budgets;
use crate::delivery::{Completed, Deliveries, output_folders};
use crate::execution::{Execution, merge_visits};
use crate::makers::Makers;
use crate::project::Project;
use crate::request::Request;
use crate::room::ensure_room;

/// What a build has done so far. It is filled in also when the build fails.
#[derive(Default)]
pub struct Built {
    /// The folder that the paths of outputs are relative to.
    pub root: PathBuf,
    /// What became of each requested target or piece, by name.
    pub targets: BTreeMap<String, TargetReport>,
    /// What became of each node.
    pub visits: Vec<Visit>,
    /// What was sent to and fetched from remotes, if there are any.
    pub traffic: Option<mlkiln_remote::Traffic>,
}

/// What became of one requested target or piece.
#[derive(Default, Serialize)]
pub struct TargetReport {
    /// Whether it was delivered.
    pub ok: bool,
    /// The delivered files, relative to Build.toml, the main one first.
    pub outputs: Vec<String>,
    /// The size and digest of each of `outputs`, if mlkiln's own delivery wrote them.
    #[serde(skip)]
    pub identities: Vec<Output>,
    /// Why it was not delivered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// The entries `eval`, `estimate` and `runtimes` of its provenance, as far as it has them.
    #[serde(flatten)]
    pub findings: Map<String, Value>,
}

impl Built {
    /// Gives each target that was not delivered, and has no `error` yet, the cause as its `error`.
    pub fn explain_failures(&mut self, planner: &Planner) {
        let unexplained = self.targets.iter_mut().filter(|(_, it)| !it.ok && it.error.is_none());
        let culprits = LazyCell::new(|| culprits(planner, &self.visits));
        for (name, report) in unexplained {
            let requested = NodeId::from(name.as_str());
            report.error = Some(match culprits.get(requested.target()) {
                Some((node, error)) if node.target() == requested.target() => {
                    format!("{node} failed: {error:#}")
                }
                Some((node, _)) => format!("it needs {node}, which failed"),
                None => "the build stopped before it was finished".to_owned(),
            });
        }
    }
}

/// By a target's name: its first node that failed, or else one that failed in a target which it
/// reads, directly or through others.
fn culprits<'a>(
    planner: &'a Planner,
    visits: &'a [Visit],
) -> HashMap<&'a str, (&'a NodeId, &'a anyhow::Error)> {
    let mut culprits = HashMap::new();
    for visit in visits {
        if let Some(failure) = &visit.failure {
            culprits.entry(visit.id.target()).or_insert((&visit.id, &failure.error));
        }
    }
    let targets = planner.file().targets();
    let mut readers = HashMap::<_, Vec<_>>::new();
    for (index, target) in targets.iter().enumerate() {
        for &read in planner.plan_of(index).iter().flat_map(|plan| &plan.reads) {
            readers.entry(targets[read].name()).or_default().push(target.name());
        }
    }
    let mut blocked: Vec<_> = culprits.keys().copied().collect();
    blocked.sort_unstable();
    while let Some(name) = blocked.pop() {
        for reader in readers.remove(name).unwrap_or_default() {
            let culprit = culprits[name];
            culprits.entry(reader).or_insert(culprit);
            blocked.push(reader);
        }
    }
    culprits
}

/// Builds and delivers the targets, pieces or nodes that `words` name; all targets if there are no
/// words. Targets that have not been planned are left out. A node that fails is no error here:
/// `built` tells of it.
pub fn build(
    project: &Project,
    execution: &Execution<'_>,
    words: &[String],
    built: &mut Built,
) -> Result<()> {
    let budgets = Budgets::read(Some(project.planner.file()))?;
    project.planner.lock().save()?;
    built.root = project.planner.root().to_owned();

    let requests = resolve(project, execution, words, built)?;
    let delivered = run_and_deliver(project, execution, &requests, built);
    check_interrupt()?;
    project.remember_digests();
    let uploaded = project.remotes.finish();
    built.traffic = project.remotes.traffic();
    delivered?;
    // A failed node has told of a required remote's fault already.
    if !built.visits.iter().any(|visit| visit.status == Status::Failed) {
        uploaded?;
    }
    budgets.after_build(project.store(), project.planner.file(), &built.visits);
    Ok(())
}

/// The requests in `words`, after running whatever is needed to know the pieces that they name.
fn resolve(
    project: &Project,
    execution: &Execution<'_>,
    words: &[String],
    built: &mut Built,
) -> Result<Vec<Request>> {
    let in_pieces = Request::targets_of_pieces(project, words)?;
    let found = execution.find_pieces(project, &in_pieces)?;
    let failed = project.with_unknown_pieces(&in_pieces, &found);
    built.visits = found.visits;
    check_interrupt()?;
    for &target in &failed {
        built.targets.entry(project.name_of(target).to_owned()).or_default();
    }
    if !failed.is_empty() && !execution.keep_going {
        return Ok(Vec::new());
    }
    Request::all_except(project, words, &failed)
}

fn run_and_deliver(
    project: &Project,
    execution: &Execution<'_>,
    requests: &[Request],
    built: &mut Built,
) -> Result<()> {
    ensure_room(project, requests)?;
    let deliveries = Arc::new(Deliveries::open(project));
    let add_goal = |request: &Request| {
        let deliveries = deliveries.clone();
        let folder = request.folder.clone();
        let root = request.root;
        let plan = project.planner.plan_of(request.target).filter(|_| !request.is_piece());
        let promised = plan.and_then(|plan| plan.promised.clone());
        project.planner.graph().goal(format!("{}:deliver", request.name), root, move |finished| {
            let tree = &finished.record(root)?.outputs;
            deliveries.deliver(&folder, tree, &output_folders(tree, promised.as_deref()))
        })
    };
    let goals: Vec<_> = requests.iter().map(add_goal).collect();
    let mut outcome = execution.run(project, &goals)?;
    outcome.visits = merge_visits(std::mem::take(&mut built.visits), outcome.visits);
    let reports = complete_folders(project, &deliveries, requests, &goals, &outcome);
    built.visits = outcome.visits;
    deliveries.close();
    built.targets.append(&mut BTreeMap::from_iter(reports?));
    Ok(())
}

/// Completes the manifest of each delivered folder, removes its stale pieces, and reports on it.
fn complete_folders(
    project: &Project,
    deliveries: &Deliveries,
    requests: &[Request],
    goals: &[NodeRef],
    outcome: &Outcome,
) -> Result<Vec<(String, TargetReport)>> {
    let visits = by_target(&outcome.visits);
    let makers = Makers::of(project);
    let pieces = requests.iter().filter(|request| request.is_piece());
    let requested_pieces: HashSet<_> = pieces.map(|request| request.folder.as_str()).collect();

    let complete = |(request, goal): (&Request, &NodeRef)| {
        let (Some(record), Some(ingredients)) =
            (outcome.reached.get(goal), Ingredients::of(&project.planner, request.target, &visits))
        else {
            return Ok((request.name.clone(), TargetReport::default()));
        };
        if !request.is_piece() {
            deliveries.remove_stale_pieces(&ingredients, &requested_pieces)?;
        }
        let tree = &record.outputs;
        let Completed { mut files, is_new } =
            deliveries.complete_manifest(&request.folder, tree, &ingredients)?;
        if let Err(error) = makers.note(&ingredients, tree, &files, is_new) {
            mlkiln_exec::detail("Ignoring", format_args!("{error:#}"));
        }
        let main = ingredients.plan.promised.as_ref().and_then(|paths| paths.first());
        files.sort_by_key(|(path, _)| !main.is_some_and(|main| path.is_within(main.as_str())));
        let in_out =
            |(path, file): (&TreePath, _)| ([OUT, &request.folder, path.as_str()].join("/"), file);
        let (outputs, identities) = files.into_iter().map(in_out).unzip();
        let mut findings = ingredients.provenance();
        findings.retain(|name, _| [EVAL, ESTIMATE, RUNTIMES].contains(&name.as_str()));
        let report = TargetReport { ok: true, outputs, identities, error: None, findings };
        Ok((request.name.clone(), report))
    };
    requests.par_iter().zip(goals).with_min_len(256).map(complete).collect()
}

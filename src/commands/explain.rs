//! `mlkiln explain`: why nodes would run now, or why they ran the last time.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;

use anyhow::Result;
use clap::Args;
use mlkiln_driver::survey::{Survey, is_due, survey};
use mlkiln_graph::{NodeId, Past, Reason, Status, Visit};
use serde::Serialize;
use serde_json::json;

use crate::cli::Global;
use crate::console::{answer, answer_json};
use crate::fold::{fold, natural_order, without_layer};
use crate::project::Project;
use crate::survey::{matching, note_unknown_pieces, target_of};

/// How many reasons, and how many causes, are printed for one node.
const SHOWN: usize = 8;
/// How many nodes upstream are looked at for one node's causes.
const FOLLOWED: usize = 200;

#[derive(Args)]
pub struct Arguments {
    /// A node, a piece or a target [default: all that would run, else all that last changed]
    node: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// A node in the next build or in an earlier one.
struct Event<'a> {
    status: Status,
    /// The number of the build that it happened in, or `None` for the next build.
    build: Option<u64>,
    reasons: &'a [Reason],
    /// The node that made each of its inputs, by the input's label.
    producers: HashMap<&'a Arc<str>, &'a NodeId>,
}

/// Why one node would run, or ran.
#[derive(Serialize)]
struct Explanation<'a> {
    id: &'a NodeId,
    /// Which build this is about: "next" or "last".
    build: &'static str,
    status: Status,
    reasons: Vec<String>,
    /// The changes upstream that led to `reasons`.
    causes: Vec<Cause<'a>>,
}

/// A changed file or setting, and the node upstream that reads it.
#[derive(Serialize)]
struct Cause<'a> {
    node: &'a NodeId,
    reason: String,
}

pub fn run(global: &Global, arguments: &Arguments) -> Result<()> {
    let mut project = Project::open(global)?;
    let targets: Vec<_> = arguments.node.iter().map(|word| target_of(word)).collect();
    let Survey { visits, unknown_pieces, .. } = survey(&mut project, &targets)?;
    note_unknown_pieces(&unknown_pieces);
    let history = project.history.nodes();
    let mut events: HashMap<_, _> =
        history.iter().map(|(id, past)| (id, Event::past(past))).collect();
    events.extend(
        visits.iter().filter(|visit| is_due(visit)).map(|visit| (&visit.id, Event::next(visit))),
    );

    let is_current = |id: &&NodeId| project.planner.file().index_of(id.target()).is_some();
    let known = events.keys().copied().filter(is_current);
    let mut ids = match &arguments.node {
        Some(word) => {
            // A piece that is not known yet waits for what its target would run.
            let target = target_of(word);
            let word = if unknown_pieces.contains(&target) { &target } else { word };
            matching(word, known.chain(visits.iter().map(|visit| &visit.id)))?
        }
        None => known.collect(),
    };
    ids.retain(|id| events.contains_key(id));
    let recency = |id: &NodeId| events[id].build.unwrap_or(u64::MAX);
    let latest = ids.iter().map(|id| recency(id)).max();
    ids.retain(|id| Some(recency(id)) == latest);
    let places: HashMap<_, _> =
        visits.iter().enumerate().map(|(at, visit)| (&visit.id, at)).collect();
    ids.sort_by_cached_key(|id| (places.get(id).copied(), natural_order(id.as_str())));

    let explanations: Vec<_> = ids.into_iter().map(|id| explain(id, &events)).collect();
    if arguments.json {
        return answer_json(&json!({"nodes": explanations, "unknown_pieces": unknown_pieces}));
    }
    if latest != Some(u64::MAX) {
        answer(if latest.is_some() {
            "Nothing would run now. The last time that anything changed:"
        } else {
            "Nothing would run."
        });
    }
    for group in fold(explanations.iter().map(|e| (e.id, e)), |e| without_layer(e.id, &e.text())) {
        let first = group.items[0];
        let text = if group.items.len() > 1 {
            without_layer(first.id, &first.text())
        } else {
            first.text()
        };
        answer(format_args!("{} {text}", group.label));
    }
    Ok(())
}

impl<'a> Event<'a> {
    fn past(past: &'a Past) -> Self {
        let producers = past.producers.iter().map(|(label, id)| (label, id)).collect();
        Self { status: past.status, build: Some(past.build), reasons: &past.reasons, producers }
    }

    fn next(visit: &'a Visit) -> Self {
        let producers =
            visit.after.iter().filter_map(|(label, id)| Some((label.as_ref()?, id))).collect();
        Self { status: visit.status, build: None, reasons: &visit.reasons, producers }
    }

    /// The node whose result `reason` is about.
    fn producer_in(&self, reason: &'a Reason) -> Option<&'a NodeId> {
        match reason {
            Reason::Awaits(id) => Some(id),
            Reason::InputChanged(label) => self.producers.get(label).copied(),
            _ => None,
        }
    }
}

/// Follows changed results upstream to the files and settings that started it.
fn explain<'a>(id: &'a NodeId, events: &HashMap<&'a NodeId, Event<'a>>) -> Explanation<'a> {
    let own = &events[id];
    let mut causes = Vec::<Cause<'_>>::new();
    let mut open = VecDeque::from([id]);
    let mut seen = HashSet::from([id]);
    while let Some(node) = open.pop_front().filter(|_| causes.len() < FOLLOWED) {
        for reason in events[node].reasons {
            let is_same_build =
                |above: &&NodeId| events.get(above).is_some_and(|event| event.build == own.build);
            match events[node].producer_in(reason).filter(is_same_build) {
                Some(above) => {
                    open.extend((seen.len() < FOLLOWED && seen.insert(above)).then_some(above))
                }
                None if node == id
                    || causes.iter().any(|cause| cause.reason == reason.to_string()) => {}
                None => causes.push(Cause { node, reason: reason.to_string() }),
            }
        }
    }
    let reasons = own.reasons.iter().map(ToString::to_string).collect();
    Explanation {
        id,
        build: own.build.map_or("next", |_| "last"),
        status: own.status,
        reasons,
        causes,
    }
}

impl Explanation<'_> {
    fn text(&self) -> String {
        let what = match self.status {
            Status::WouldRun => "would run",
            Status::MayRun => "may run",
            Status::Failed => "ran and failed",
            Status::Cached => "came from the cache",
            Status::Downloaded => "came from the shared cache",
            Status::Ran | Status::Skipped => "ran",
        };
        let causes: Vec<_> = self
            .causes
            .iter()
            .map(|cause| format!("from {}: {}", cause.node, cause.reason))
            .collect();
        let mut text = what.to_owned();
        for lines in [&self.reasons, &causes] {
            text.extend(lines.iter().take(SHOWN).map(|line| format!("\n    {line}")));
            text.extend(
                (lines.len() > SHOWN)
                    .then(|| format!("\n    and {} more; --json has all", lines.len() - SHOWN)),
            );
        }
        text
    }
}

//! What a thread does with one node. The queue is not touched here: the answer is a [`Step`].

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use mlkiln_cache::{Blob, CacheKey, Digest, Lost, Record, Store};
use mlkiln_exec::check_interrupt;
use parking_lot::{Mutex, RwLock};

use crate::attempt::{Task, without_panic};
use crate::finished::Product;
use crate::graph::Vertex;
use crate::lookup::{self, Distrust, Found, Unusable};
use crate::observed::LastList;
use crate::queue::{Missed, Taken};
use crate::required::{RequiredVisits, Slot};
use crate::waiting::Waiting;
use crate::{Description, Finished, Graph, Node, NodeId, NodeRef, Options, Reason, Status, Visit};

/// How often one node may find a blob lost before that counts as its failure. This also ends a
/// build whose cache loses whatever is put into it.
const HEALING_ATTEMPTS: u32 = 4;

/// What a worker made of a node.
pub(crate) enum Step {
    /// The visit is final.
    Settled(Box<Visit>),
    /// No cache has its result.
    Missed(Box<Missed>),
    /// Another thread or process is making the same key.
    LockedOut(Box<Missed>),
    /// The node's command was killed, probably for lack of memory.
    RetryAlone(Box<Missed>),
    /// A deferred node stands for this one.
    Expanded(NodeRef),
    /// A view was composed, or a goal acted on.
    Acted(Product),
    /// The node failed because a blob was lost. These are all lost blobs of its dependencies.
    Lost(HashSet<Blob>),
}

/// What all threads and passes of a build share.
pub(crate) struct Build<'a> {
    pub(crate) graph: &'a Graph,
    pub(crate) options: &'a Options<'a>,
    pub(crate) store: &'a Store,
    pub(crate) required: RequiredVisits,
    pub(crate) waiting: Waiting,
    began: Instant,
    /// The blobs that were found missing or damaged.
    lost: RwLock<HashSet<Blob>>,
    /// How often each node has found a blob lost.
    losses: Mutex<HashMap<NodeId, u32>>,
    failed_keys: Mutex<HashSet<CacheKey>>,
    /// The needed results whose seconds some node has counted as its helpers'.
    claimed: Mutex<HashSet<Digest>>,
}

impl<'a> Build<'a> {
    pub(crate) fn new(graph: &'a Graph, options: &'a Options<'a>) -> Self {
        Self {
            graph,
            options,
            store: options.runner.store(),
            required: RequiredVisits::default(),
            waiting: Waiting::default(),
            began: Instant::now(),
            lost: RwLock::default(),
            losses: Mutex::default(),
            failed_keys: Mutex::default(),
            claimed: Mutex::default(),
        }
    }
}

/// One of a build's threads.
pub(crate) struct Worker<'a> {
    pub(crate) build: &'a Build<'a>,
    pub(crate) number: usize,
    /// Tells the observer of a settled node that has no place in the graph.
    pub(crate) announce: &'a dyn Fn(&Visit),
    pub(crate) last_list: LastList,
}

impl Worker<'_> {
    /// Looks up a node, expands a deferred one, composes a view or acts on a goal.
    pub(crate) fn examine(&self, taken: &Taken) -> Step {
        let finished = &taken.finished;
        let step = without_panic(|| match &*taken.vertex {
            Vertex::Work(node, _) => self.look_up(taken.node, node, finished),
            Vertex::Deferred { expand, .. } => {
                expand(self.build.graph, finished).map(Step::Expanded)
            }
            Vertex::View { after, compose, .. } => {
                let record = Arc::new(Record { outputs: compose(finished)?, ..Record::default() });
                Ok(Step::Acted(Product { id: finished.product(after[0])?.id.clone(), record }))
            }
            Vertex::Goal(_, root, act) => {
                if !self.build.options.dry_run {
                    act(finished)?;
                }
                Ok(Step::Acted(finished.product(*root)?.clone()))
            }
        });
        step.unwrap_or_else(|error| {
            self.fail(Visit::failed(taken.vertex.id().clone(), error), taken)
        })
    }

    fn look_up(&self, place: NodeRef, node: &Node, finished: &Finished) -> Result<Step> {
        let Build { store, options, required, .. } = self.build;
        let mut visit = Visit::new(node.id.clone(), Status::WouldRun);
        self.begin(&mut visit, node, finished);
        let declared = Description::of(node, finished)?;
        let found = lookup::find(store, node, declared, self.distrust(), &self.last_list)?;
        visit.reasons = match &found.result {
            Ok(_) => {
                if options.visit_needs {
                    required.recall(store, found.key)?;
                }
                return Ok(self.hit(visit, found));
            }
            Err(Unusable::BlobLost) => vec![Reason::BlobLost],
            Err(Unusable::Unconfined) => vec![Reason::Unconfined],
            Err(Unusable::Uncached) => vec![Reason::Uncached],
            Err(Unusable::Miss(miss)) => {
                options.history.reasons(&node.id, &found.description, *miss)
            }
        };
        visit.keyed = Some((found.key, found.description));
        let recorded = options.history.cost(&node.id);
        let seconds = recorded.map_or(node.estimate.seconds, |cost| cost.seconds);
        if options.dry_run {
            return Ok(Step::Settled(Box::new(Visit { seconds, ..visit })));
        }
        // Work inside this process has no recorded peak, and the last run may have been a smaller one.
        let memory = recorded.map_or(0, |cost| cost.peak_memory).max(node.estimate.memory);
        let declared = Description::of(node, finished)?;
        let missed = Missed { node: place, declared, visit, seconds, memory, alone: false };
        Ok(Step::Missed(Box::new(missed)))
    }

    fn begin(&self, visit: &mut Visit, node: &Node, finished: &Finished) {
        visit.after = node.edges(|dependency| Some(finished.get(dependency)?.id.clone()));
        visit.start = self.now();
        visit.worker = self.number;
    }

    fn hit(&self, mut visit: Visit, found: Found) -> Step {
        if let Ok((record, origin)) = found.result {
            visit.set_found(record, origin);
        }
        visit.keyed = Some((found.key, found.description));
        visit.seconds = self.now() - visit.start;
        Step::Settled(Box::new(visit))
    }

    /// Runs the work of a node that no cache had, unless someone else has made it meanwhile.
    pub(crate) fn run(&self, mut missed: Box<Missed>, taken: &Taken) -> Step {
        let Vertex::Work(node, work) = &*taken.vertex else { unreachable!("only work can miss") };
        let Build { store, options, required, waiting, began, failed_keys, .. } = self.build;
        let finished = &taken.finished;
        let key = missed.declared.key();
        let failed = |error| Step::Settled(Box::new(Visit::failed(node.id.clone(), error)));
        let _held = match store.try_lock(key) {
            Ok(Some(lock)) => lock,
            Ok(None) => {
                waiting.note(store, &node.id, key);
                return Step::LockedOut(missed);
            }
            Err(error) => return failed(error),
        };
        self.begin(&mut missed.visit, node, finished);
        // Whoever held the key may have made the result, or shown that it cannot be made.
        match lookup::find_local(store, node, missed.declared.clone(), self.distrust()) {
            Ok(found) if found.result.is_ok() => return self.hit(missed.visit, found),
            Ok(_) => {}
            Err(error) => return failed(error),
        }
        if failed_keys.lock().contains(&key) {
            missed.visit.notes.push("a node with the same key has failed".to_owned());
            return Step::Settled(Box::new(Visit { status: Status::Skipped, ..missed.visit }));
        }

        let helper_seconds = self.claim_helpers(node, finished);
        let task = Task { node, work, declared: &missed.declared, finished, helper_seconds };
        Slot {
            options,
            required,
            waiting,
            announce: self.announce,
            began: *began,
            worker: self.number,
        }
        .run(&task, &mut missed.visit);

        let Some(failure) = &missed.visit.failure else {
            return Step::Settled(Box::new(missed.visit));
        };
        if !missed.alone && failure.suggests_no_memory() {
            let note = "was killed, probably for lack of memory, and is run once more, alone";
            mlkiln_exec::warn(format_args!("{} {note}", node.id));
            missed.visit.notes.push(note.to_owned());
            missed.visit.failure = None;
            missed.alone = true;
            return Step::RetryAlone(missed);
        }
        let step = self.fail(missed.visit, taken);
        if matches!(step, Step::Settled(..)) {
            failed_keys.lock().insert(key);
        }
        step
    }

    /// The seconds that went into those of a node's needs that no other node has counted yet.
    fn claim_helpers(&self, node: &Node, finished: &Finished) -> f32 {
        let mut claimed = self.build.claimed.lock();
        let records = node.needs.iter().filter_map(|&need| finished.record(need).ok());
        let unclaimed = records.filter(|record| claimed.insert(record.digest()));
        unclaimed.fold(0.0, |sum, record| sum + record.cost.seconds + record.cost.helper_seconds)
    }

    /// Settles a failure, unless it is an interruption or a loss that can be healed.
    fn fail(&self, mut visit: Visit, taken: &Taken) -> Step {
        if check_interrupt().is_err() {
            visit.status = Status::Skipped;
            visit.failure = None;
        }
        match visit.failure.as_ref().and_then(|failure| Lost::behind(&failure.error)) {
            Some(Lost(blob)) if self.count_loss(&visit.id) <= HEALING_ATTEMPTS => {
                Step::Lost(self.find_losses(blob, &taken.finished))
            }
            _ => Step::Settled(Box::new(visit)),
        }
    }

    /// Counts one more loss that the node `id` found, and gives the sum.
    fn count_loss(&self, id: &NodeId) -> u32 {
        let mut losses = self.build.losses.lock();
        *losses.entry(id.clone()).and_modify(|count| *count += 1).or_insert(1)
    }

    /// Notes `first` as lost, with all other lost blobs of `finished`, so that one retry is enough.
    fn find_losses(&self, first: Blob, finished: &Finished) -> HashSet<Blob> {
        let Build { store, options, lost, .. } = self.build;
        let mut blobs: HashSet<_> = finished.records().flat_map(Record::sections).collect();
        let is_lost = |blob| store.check(blob).is_err_and(|error| Lost::behind(&error).is_some());
        blobs.retain(|&blob| blob != first && is_lost(blob));
        blobs.insert(first);
        let mut lost = lost.write();
        let is_explained = store.remote().is_some_and(|remote| remote.has_warned());
        if lost.is_empty() && !options.dry_run && !is_explained {
            mlkiln_exec::warn("some cached files are missing or damaged; making them again");
        }
        lost.extend(&blobs);
        blobs
    }

    fn distrust(&self) -> Distrust<'_> {
        let Build { lost, options, .. } = self.build;
        Distrust { lost, unconfined: options.runner.sandbox, uncached: !options.reuse_uncached }
    }

    fn now(&self) -> f32 {
        self.build.began.elapsed().as_secs_f32()
    }
}

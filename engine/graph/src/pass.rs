//! One pass over the graph: the worker threads, and what they do with each node.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::Result;
use mlkiln_cache::{Blob, CacheKey, Digest, Lost, Record, Store};
use mlkiln_exec::check_interrupt;

use crate::attempt::{Task, without_panic};
use crate::finished::Product;
use crate::graph::Vertex;
use crate::lookup::{self, Distrust, Found, LOCK_POLL, Unusable};
use crate::queue::{Missed, Queue};
use crate::required::{RequiredVisits, Slot};
use crate::{
    Description, Finished, Graph, Node, NodeId, NodeRef, Options, Outcome, Reason, Status, Visit,
};

/// Threads beyond the job count when look-ups cross a network.
const REMOTE_LOOKUPS: usize = 16;

/// What a worker made of a node.
#[expect(clippy::large_enum_variant, reason = "the large variant is the usual one")]
enum Step {
    Settled(NodeRef, Visit),
    Missed(Box<Missed>),
    LockedOut(Box<Missed>),
    RetryAlone(Box<Missed>),
    Expanded(NodeRef, NodeRef),
    Acted(NodeRef, Product),
    Lost(Vec<Lost>),
}

struct State<'a> {
    queue: Queue<'a>,
    visits: BTreeMap<NodeRef, Visit>,
    failed_keys: HashSet<CacheKey>,
    claimed: HashSet<Digest>,
    lost: Vec<Lost>,
    busy: usize,
    idle: usize,
    stopping: bool,
}

pub(crate) struct Pass<'a> {
    graph: &'a Graph,
    options: &'a Options<'a>,
    store: &'a Store,
    lost: &'a HashSet<Blob>,
    required: &'a RequiredVisits,
    may_heal: bool,
    began: Instant,
    state: Mutex<State<'a>>,
    changed: Condvar,
}

impl<'a> Pass<'a> {
    /// Gives the outcome, and the lost blobs that call for another pass.
    pub(crate) fn run(
        graph: &'a Graph,
        goals: &[NodeRef],
        options: &'a Options<'a>,
        lost: &'a HashSet<Blob>,
        required: &'a RequiredVisits,
        may_heal: bool,
        began: Instant,
    ) -> (Outcome, Vec<Lost>) {
        let (store, jobs) = (options.runner.store(), options.jobs.max(1));
        let state = Mutex::new(State {
            queue: Queue::new(graph, goals, jobs, options.memory),
            visits: BTreeMap::new(),
            failed_keys: HashSet::new(),
            claimed: HashSet::new(),
            lost: Vec::new(),
            busy: 0,
            idle: 0,
            stopping: false,
        });
        let pass = Self {
            graph,
            options,
            store,
            lost,
            required,
            may_heal,
            began,
            state,
            changed: Condvar::new(),
        };
        std::thread::scope(|scope| {
            let pass = &pass;
            for worker in 1..jobs + store.remote().map_or(0, |_| REMOTE_LOOKUPS) {
                // Fewer threads than jobs only make the build slower.
                let thread = std::thread::Builder::new().stack_size(16 << 20);
                let _ = thread.spawn_scoped(scope, move || pass.work(worker));
            }
            pass.work(0);
        });
        let state = pass.state.into_inner().expect("no panic holds the lock");
        let lost = if state.stopping { Vec::new() } else { state.lost.clone() };
        (state.into_outcome(graph, goals, options), lost)
    }

    fn work(&self, worker: usize) {
        let mut state = self.lock();
        loop {
            state.stopping |= check_interrupt().is_err();
            let (step, held) = if state.stopping {
                break;
            } else if let Some(node) = state.queue.next_to_examine() {
                let vertex = self.graph.vertex(node);
                let finished = self.take(state, &vertex.dependencies());
                (self.examine(node, &vertex, &finished, worker), None)
            } else if let Some(missed) = state.queue.next_to_run() {
                let (vertex, memory) = (self.graph.vertex(missed.node), missed.memory);
                let Vertex::Work(node, _) = &*vertex else { unreachable!("only work can miss") };
                let finished =
                    self.take(state, &[vertex.dependencies(), node.needs.clone()].concat());
                (self.run_node(missed, &vertex, &finished, worker), Some(memory))
            } else if state.busy == 0 && !state.queue.has_locked_out() {
                break;
            } else {
                state = self.wait(state);
                continue;
            };
            state = self.lock();
            state.busy -= 1;
            if let Some(memory) = held {
                state.queue.release(memory);
            }
            self.apply(&mut state, step);
            if state.idle > 0 {
                self.changed.notify_all();
            }
        }
        self.changed.notify_all();
    }

    /// Leaves the lock with the results that a node may read.
    fn take(&self, mut state: MutexGuard<'_, State<'a>>, dependencies: &[NodeRef]) -> Finished {
        state.busy += 1;
        Finished { store: self.store.clone(), products: state.queue.products(dependencies) }
    }

    fn wait<'s>(&self, mut state: MutexGuard<'s, State<'a>>) -> MutexGuard<'s, State<'a>> {
        state.idle += 1;
        let patience =
            if state.queue.has_locked_out() { LOCK_POLL } else { Duration::from_secs(1) };
        let (mut state, waited) =
            self.changed.wait_timeout(state, patience).expect("no panic holds the lock");
        state.idle -= 1;
        if waited.timed_out() {
            state.queue.retry_locked_out();
        }
        state
    }

    fn apply(&self, state: &mut State<'a>, step: Step) {
        let needs_of = |node| match &*self.graph.vertex(node) {
            Vertex::Work(node, _) => node.needs.clone(),
            _ => Vec::new(),
        };
        match step {
            Step::Settled(node, visit) => {
                if let Some(record) = visit.record.clone() {
                    state.queue.finish(node, Product { id: visit.id.clone(), record });
                }
                match visit.status {
                    Status::Ran => state.queue.retry_locked_out(),
                    Status::WouldRun => state.queue.would_need(&needs_of(node)),
                    Status::Failed => state.stopping |= !self.options.keep_going,
                    _ if self.options.visit_needs => state.queue.would_need(&needs_of(node)),
                    _ => {}
                }
                self.options.observer.settled(&visit, state.visits.len() + 1, state.queue.total);
                state.visits.insert(node, visit);
            }
            Step::Missed(missed) => {
                let needs = needs_of(missed.node);
                state.queue.missed(missed, &needs);
            }
            Step::LockedOut(missed) => state.queue.lock_out(missed),
            Step::RetryAlone(missed) => state.queue.queue_run(missed),
            Step::Expanded(node, target) => state.queue.alias(node, target),
            Step::Acted(node, product) => state.queue.finish(node, product),
            Step::Lost(lost) => state.lost.extend(lost),
        }
    }

    fn examine(&self, at: NodeRef, vertex: &Vertex, finished: &Finished, worker: usize) -> Step {
        let step = without_panic(|| match vertex {
            Vertex::Work(node, _) => self.look_up(at, node, finished, worker),
            Vertex::Deferred(_, _, expand) => Ok(Step::Expanded(at, expand(self.graph, finished)?)),
            Vertex::View(_, after, compose) => {
                let record = Arc::new(Record { outputs: compose(finished)?, ..Record::default() });
                Ok(Step::Acted(at, Product { id: finished.product(after[0])?.id.clone(), record }))
            }
            Vertex::Goal(_, root, act) => {
                if !self.options.dry_run {
                    act(finished)?;
                }
                Ok(Step::Acted(at, finished.product(*root)?.clone()))
            }
        });
        step.unwrap_or_else(|error| {
            self.fail(at, Visit::failed(vertex.id().clone(), error), finished)
        })
    }

    fn look_up(
        &self,
        at: NodeRef,
        node: &Node,
        finished: &Finished,
        worker: usize,
    ) -> Result<Step> {
        let start = self.now();
        let found =
            lookup::find(self.store, node, Description::of(node, finished)?, self.distrust())?;
        let mut visit = Visit { start, worker, ..Visit::new(node.id.clone(), Status::WouldRun) };
        visit.after = edges(node, |at| Some(finished.product(at).ok()?.id.clone()));
        visit.reasons = match &found.result {
            Ok(_) => {
                if self.options.visit_needs {
                    self.required.recall(self.store, found.key)?;
                }
                return Ok(self.hit(at, visit, found));
            }
            Err(Unusable::BlobLost) => vec![Reason::BlobLost],
            Err(Unusable::Unconfined) => vec![Reason::Unconfined],
            Err(Unusable::Miss(miss)) => {
                self.options.history.reasons(&node.id, &found.description, *miss)
            }
        };
        visit.keyed = Some((found.key, found.description));
        let recorded = self.options.history.cost(&node.id);
        let seconds = recorded.map_or(node.estimate.seconds, |cost| cost.seconds);
        if self.options.dry_run {
            return Ok(Step::Settled(at, Visit { seconds, ..visit }));
        }
        // Work inside this process has no recorded peak, and the last run may have been a smaller one.
        let memory = recorded.map_or(0, |cost| cost.peak_memory).max(node.estimate.memory);
        let declared = Description::of(node, finished)?;
        Ok(Step::Missed(Box::new(Missed {
            node: at,
            declared,
            visit,
            seconds,
            memory,
            alone: false,
        })))
    }

    fn hit(&self, at: NodeRef, mut visit: Visit, found: Found) -> Step {
        if let Ok((record, origin)) = found.result {
            visit.set_found(record, origin);
        }
        visit.keyed = Some((found.key, found.description));
        visit.seconds = self.now() - visit.start;
        Step::Settled(at, visit)
    }

    fn run_node(
        &self,
        mut missed: Box<Missed>,
        vertex: &Vertex,
        finished: &Finished,
        worker: usize,
    ) -> Step {
        let Vertex::Work(node, work) = vertex else { unreachable!("only work can miss") };
        let (at, key) = (missed.node, missed.declared.key());
        let failed = |error| Step::Settled(at, Visit::failed(node.id.clone(), error));
        let _held = match self.store.try_lock(key) {
            Ok(Some(lock)) => lock,
            Ok(None) => return Step::LockedOut(missed),
            Err(error) => return failed(error),
        };
        missed.visit.after = edges(node, |at| Some(finished.product(at).ok()?.id.clone()));
        (missed.visit.start, missed.visit.worker) = (self.now(), worker);
        // Whoever held the key may have made the result, or shown that it cannot be made.
        match lookup::find_local(self.store, node, missed.declared.clone(), self.distrust()) {
            Ok(found) if found.result.is_ok() => return self.hit(at, missed.visit, found),
            Ok(_) => {}
            Err(error) => return failed(error),
        }
        if self.lock().failed_keys.contains(&key) {
            missed.visit.notes.push("a node with the same key has failed".to_owned());
            return Step::Settled(at, Visit { status: Status::Skipped, ..missed.visit });
        }

        let helpers = self.claim_helpers(node, finished);
        let announce = |visit: &Visit| {
            let state = self.lock();
            self.options.observer.settled(visit, state.visits.len(), state.queue.total);
        };
        let Self { options, required, began, .. } = *self;
        let task = Task { node, work, declared: &missed.declared, finished, helpers };
        Slot { options, required, announce: &announce, began, worker }
            .run(&task, &mut missed.visit);

        let Some(failure) = &missed.visit.failure else { return Step::Settled(at, missed.visit) };
        if !missed.alone && failure.suggests_no_memory() {
            let note = "was killed, probably for lack of memory, and is run once more, alone";
            mlkiln_exec::warn(format_args!("{} {note}", node.id));
            missed.visit.notes.push(note.to_owned());
            (missed.visit.failure, missed.alone) = (None, true);
            return Step::RetryAlone(missed);
        }
        let step = self.fail(at, missed.visit, finished);
        if matches!(step, Step::Settled(..)) {
            self.lock().failed_keys.insert(key);
        }
        step
    }

    /// The seconds that went into those of a node's needs that no other node has counted yet.
    fn claim_helpers(&self, node: &Node, finished: &Finished) -> f32 {
        let records = node.needs.iter().filter_map(|&need| finished.record(need).ok());
        let unclaimed = records.filter(|record| self.lock().claimed.insert(record.digest()));
        unclaimed.fold(0.0, |sum, record| sum + record.cost.seconds + record.cost.helper_seconds)
    }

    /// Settles a failure, unless it is an interruption or a loss that another pass can heal.
    fn fail(&self, at: NodeRef, mut visit: Visit, finished: &Finished) -> Step {
        if check_interrupt().is_err() {
            (visit.status, visit.failure) = (Status::Skipped, None);
        }
        match visit.failure.as_ref().and_then(|failure| Lost::behind(&failure.error)) {
            Some(first) if self.may_heal => {
                // Finding all losses now saves a pass for each.
                let blobs =
                    finished.products.values().flat_map(|product| product.record.sections());
                let others =
                    blobs.collect::<HashSet<_>>().into_iter().filter(|&blob| blob != first.0);
                let others = others.filter_map(|blob| Lost::behind(&self.store.check(blob).err()?));
                Step::Lost(others.chain([first]).collect())
            }
            _ => Step::Settled(at, visit),
        }
    }

    fn distrust(&self) -> Distrust<'a> {
        Distrust { lost: self.lost, unconfined: self.options.runner.sandbox }
    }

    fn now(&self) -> f32 {
        self.began.elapsed().as_secs_f32()
    }

    fn lock(&self) -> MutexGuard<'_, State<'a>> {
        self.state.lock().expect("no panic holds the lock")
    }
}

impl State<'_> {
    /// Adds a visit for each node that was never settled.
    fn into_outcome(mut self, graph: &Graph, goals: &[NodeRef], options: &Options<'_>) -> Outcome {
        let id_of = |at| self.queue.resolve(at).id().clone();
        for at in self.queue.unfinished() {
            let vertex = graph.vertex(at);
            let after = match &*vertex {
                Vertex::Work(node, _) => edges(node, |at| Some(id_of(at))),
                Vertex::Deferred(_, after, _) => {
                    after.iter().map(|&at| (None, id_of(at))).collect()
                }
                Vertex::View(..) | Vertex::Goal(..) => continue,
            };
            let visit = self.visits.entry(at).or_insert_with(|| {
                let mut visit = Visit::new(vertex.id().clone(), Status::Skipped);
                if options.dry_run {
                    let open = vertex
                        .dependencies()
                        .into_iter()
                        .find(|&at| self.queue.product(at).is_none());
                    let declared = match &*vertex {
                        Vertex::Work(node, _) => node.estimate.seconds,
                        _ => 0.0,
                    };
                    visit.status = Status::MayRun;
                    visit.reasons.extend(open.map(|at| Reason::Awaits(id_of(at))));
                    visit.seconds =
                        options.history.cost(&visit.id).map_or(declared, |cost| cost.seconds);
                }
                visit
            });
            visit.after = after;
        }
        if let Some(essential) = self.queue.essential(goals) {
            self.visits.iter_mut().for_each(|(at, visit)| visit.incidental = !essential[at.0]);
        }
        let reached = |&goal| Some((goal, self.queue.product(goal)?.record.clone()));
        Outcome {
            reached: goals.iter().filter_map(reached).collect(),
            visits: self.visits.into_values().collect(),
        }
    }
}

fn edges(
    node: &Node,
    id_of: impl Fn(NodeRef) -> Option<NodeId>,
) -> Vec<(Option<Arc<str>>, NodeId)> {
    let keyed = node.producers().map(|(label, at)| (Some(label.clone()), at));
    let all = keyed.chain(node.needs.iter().map(|&at| (None, at)));
    all.filter_map(|(label, at)| Some((label, id_of(at)?))).collect()
}

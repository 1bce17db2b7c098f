//! One pass over the graph: threads take nodes from the queue, and enter what they made of them.

use std::time::Duration;

use mlkiln_exec::check_interrupt;
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::finished::Product;
use crate::graph::Vertex;
use crate::ledger::Ledger;
use crate::lookup::LOCK_POLL;
use crate::observed::LastList;
use crate::queue::{Queue, Taken};
use crate::worker::{Build, Step, Worker};
use crate::{NodeRef, Status, Visit};

/// Threads beyond the job count when look-ups cross a network.
const REMOTE_LOOKUPS: usize = 16;

/// The most nodes that a thread examines between two turns at the lock. A local look-up takes a
/// few microseconds, which is less than it takes to hand the lock to a sleeping thread.
const LARGEST_BATCH: usize = 64;

/// A batch is at most this fraction of a thread's share of the ready nodes, so that a few slow
/// ones, such as large deliveries, are still spread over the threads.
const BATCHES_PER_SHARE: usize = 4;

/// How long an idle thread sleeps before it looks for an interrupt.
const INTERRUPT_POLL: Duration = Duration::from_secs(1);

/// Work runs on these threads, and some of it parses deeply nested input.
const STACK_SIZE: usize = 16 << 20;

/// What the threads of a pass change, under one lock.
pub(crate) struct State<'a> {
    pub(crate) queue: Queue<'a>,
    pub(crate) ledger: Ledger,
    busy_threads: usize,
    idle_threads: usize,
    /// A failure or an interrupt ends the build.
    stopping: bool,
    /// A dry run has gone on to the needs of nodes that only may run.
    speculating: bool,
}

impl State<'_> {
    /// The next node to examine, with the visits behind it if it asks for them.
    fn next_to_examine(&mut self) -> Option<Taken> {
        let mut taken = self.queue.next_to_examine()?;
        if let Vertex::View { after, with_visits: true, .. } = &*taken.vertex {
            let visits =
                self.queue.behind(after).into_iter().filter_map(|it| self.ledger.visit(it));
            taken.finished.visits = visits.map(Visit::of_result).collect();
        }
        Some(taken)
    }

    /// Whether healing gave a node another result, so that the keys after it are out of date.
    pub(crate) fn needs_another_pass(&self) -> bool {
        self.queue.has_replaced_a_result() && !self.stopping
    }
}

pub(crate) struct Pass<'a> {
    build: &'a Build<'a>,
    state: Mutex<State<'a>>,
    changed: Condvar,
}

impl<'a> Pass<'a> {
    /// Works until nothing more can be done for `goals`.
    pub(crate) fn run<'g: 'a>(
        build: &'a Build<'g>,
        goals: &[NodeRef],
        ledger: Ledger,
    ) -> State<'a> {
        let jobs = build.options.jobs.max(1);
        let state = Mutex::new(State {
            queue: Queue::new(build.graph, build.store, goals, jobs, build.options.memory),
            ledger,
            busy_threads: 0,
            idle_threads: 0,
            stopping: false,
            speculating: false,
        });
        let pass = Self { build, state, changed: Condvar::new() };
        std::thread::scope(|scope| {
            let pass = &pass;
            for number in 1..jobs + build.store.remote().map_or(0, |_| REMOTE_LOOKUPS) {
                // Fewer threads than jobs only make the build slower.
                let thread = std::thread::Builder::new().stack_size(STACK_SIZE);
                let _ = thread.spawn_scoped(scope, move || pass.work(number));
            }
            pass.work(0);
        });
        pass.state.into_inner()
    }

    fn work(&self, number: usize) {
        let announce = |visit: &Visit| {
            let state = self.state.lock();
            self.build.options.observer.settled(visit, state.ledger.settled(), state.queue.total);
        };
        let worker = Worker {
            build: self.build,
            number,
            announce: &announce,
            last_list: LastList::default(),
        };
        let mut batch = Vec::new();
        let mut steps = Vec::new();
        let mut state = self.state.lock();
        loop {
            state.stopping |= check_interrupt().is_err();
            if state.stopping || state.queue.has_replaced_a_result() {
                break;
            }
            let size = self.batch_size(state.queue.ready_to_examine());
            batch.extend(std::iter::from_fn(|| state.next_to_examine()).take(size));
            if !batch.is_empty() {
                Self::unlocked(&mut state, || {
                    steps.extend(batch.drain(..).map(|taken| (taken.node, worker.examine(&taken))));
                });
            } else if let Some((missed, taken)) = state.queue.next_to_run() {
                let memory = missed.memory;
                Self::unlocked(&mut state, || steps.push((taken.node, worker.run(missed, &taken))));
                state.queue.release(memory);
            } else if state.busy_threads > 0 || state.queue.has_locked_out() {
                self.wait(&mut state);
                continue;
            } else if self.build.options.dry_run && state.queue.want_needs_of_waiting_nodes() {
                state.speculating = true;
            } else {
                break;
            }
            steps.drain(..).for_each(|(node, step)| self.apply(&mut state, node, step));
            if state.idle_threads > 0 {
                self.changed.notify_all();
            }
        }
        self.changed.notify_all();
    }

    fn batch_size(&self, ready: usize) -> usize {
        if self.build.store.remote().is_some() {
            return 1;
        }
        (ready / self.build.options.jobs.max(1) / BATCHES_PER_SHARE).clamp(1, LARGEST_BATCH)
    }

    fn unlocked(state: &mut MutexGuard<'_, State<'a>>, work: impl FnOnce()) {
        state.busy_threads += 1;
        MutexGuard::unlocked(state, work);
        state.busy_threads -= 1;
    }

    fn wait(&self, state: &mut MutexGuard<'_, State<'a>>) {
        state.idle_threads += 1;
        let patience = if state.queue.has_locked_out() { LOCK_POLL } else { INTERRUPT_POLL };
        let waited = self.changed.wait_for(state, patience);
        state.idle_threads -= 1;
        if waited.timed_out() {
            state.queue.retry_locked_out();
        }
    }

    fn apply(&self, state: &mut State<'a>, node: NodeRef, step: Step) {
        match step {
            Step::Settled(visit) => self.settle(state, node, visit),
            Step::Missed(missed) => state.queue.missed(missed),
            Step::LockedOut(missed) => state.queue.lock_out(missed),
            Step::RetryAlone(missed) => state.queue.queue_run(missed),
            Step::Expanded(target) => state.queue.alias(node, target),
            Step::Acted(product) => state.queue.finish(node, product),
            Step::Lost(blobs) => {
                let producers = state.queue.retry_after_producers(node, &blobs);
                producers.into_iter().for_each(|producer| state.ledger.reopen(producer));
            }
        }
    }

    fn settle(&self, state: &mut State<'a>, node: NodeRef, mut visit: Box<Visit>) {
        let options = self.build.options;
        if let Some(record) = visit.record.clone() {
            state.queue.finish(node, Product { id: visit.id.clone(), record });
        }
        match visit.status {
            Status::Ran => state.queue.retry_locked_out(),
            Status::WouldRun if state.speculating => {
                visit.status = Status::MayRun;
                state.queue.want_needs(node, 0.0);
            }
            Status::WouldRun => state.queue.want_needs(node, 0.0),
            Status::Failed => state.stopping |= !options.keep_going,
            _ if options.visit_needs => state.queue.want_needs(node, 0.0),
            _ => {}
        }
        options.observer.settled(&visit, state.ledger.settled() + 1, state.queue.total);
        state.ledger.settle(node, visit);
    }
}

//! Nodes that a running node [asks for](crate::Run::require).
//!
//! They have no place in the graph. Each is settled on the thread that asks, and is reported once
//! for each key. A list of them is stored beside the asker's result, so that a bundle can hold
//! them although the asker is cached and asks for nothing.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use mlkiln_cache::{CacheKey, KeyLock, Lost, Origin, Record, Store};
use mlkiln_exec::check_interrupt;
use parking_lot::Mutex;

use crate::attempt::{self, Task};
use crate::lookup::LOCK_POLL;
use crate::run::{Provider, Work};
use crate::waiting::Waiting;
use crate::{Description, Finished, Node, NodeId, Options, Reason, Status, Visit};

/// The nodes that one run asked for.
type Requests = Vec<(NodeId, Description)>;

/// The visits of a build's required nodes, by key.
#[derive(Default)]
pub(crate) struct RequiredVisits(Mutex<HashMap<CacheKey, Visit>>);

impl RequiredVisits {
    /// Adds a visit for each stored node that the run behind the result `asker` asked for.
    pub(crate) fn recall(&self, store: &Store, asker: CacheKey) -> Result<()> {
        let requests: Requests = store.recall(requests_key(asker))?.unwrap_or_default();
        for (id, description) in requests {
            let key = description.key();
            if !self.0.lock().contains_key(&key)
                && let Ok((record, origin)) = store.record(key)?
            {
                let mut visit = new_visit(id, description);
                visit.set_found(record, origin);
                self.0.lock().insert(key, visit);
                self.recall(store, key)?;
            }
        }
        Ok(())
    }

    /// The visits, in the order of their ids.
    pub(crate) fn into_visits(self) -> Vec<Visit> {
        let visits = self.0.into_inner();
        let mut visits: Vec<_> = visits.into_values().collect();
        visits.sort_by_key(|visit| (visit.id.clone(), visit.key()));
        visits
    }
}

/// The job slot of a running node, in which the nodes that it requires run too.
#[derive(Clone, Copy)]
pub(crate) struct Slot<'a> {
    pub(crate) options: &'a Options<'a>,
    pub(crate) required: &'a RequiredVisits,
    pub(crate) waiting: &'a Waiting,
    /// Tells the observer of a settled node.
    pub(crate) announce: &'a dyn Fn(&Visit),
    /// When the build began.
    pub(crate) began: Instant,
    pub(crate) worker: usize,
}

impl Slot<'_> {
    /// Runs a node's work, and writes what happened into `visit`.
    pub(crate) fn run(self, task: &Task<'_>, visit: &mut Visit) {
        let asker = Asker { slot: self, requests: RefCell::default() };
        self.options.observer.started(&visit.id);
        attempt::run(task, self.options, &asker, visit);
        self.options.observer.stopped(&visit.id);
        visit.seconds = self.began.elapsed().as_secs_f32() - visit.start;
        let requests = asker.requests.into_inner();
        if let (Status::Ran, Some(key), false) = (visit.status, visit.key(), requests.is_empty())
            && let Err(error) = self.options.runner.store().remember(requests_key(key), &requests)
        {
            visit.notes.push(format!("bundles will lack the nodes that it asked for: {error:#}"));
        }
    }
}

/// Serves the requests of one run.
struct Asker<'a> {
    slot: Slot<'a>,
    requests: RefCell<Requests>,
}

impl Provider for Asker<'_> {
    fn require(&self, node: &Node, work: &Work<'_>) -> Result<Arc<Record>> {
        let finished = Finished::none(self.store());
        let declared = describe(node, &finished)?;
        let key = declared.key();
        let _held = self.wait_for_lock(&node.id, key)?;
        if let Some(failed) = self.slot.required.0.lock().get(&key).filter(|v| v.record.is_none()) {
            bail!("it needs {}, which failed", failed.id);
        }
        let mut visit = self.look_up(node, declared.clone())?;
        if visit.record.is_none() {
            let task =
                Task { node, work, declared: &declared, finished: &finished, helper_seconds: 0.0 };
            self.slot.run(&task, &mut visit);
            check_interrupt()?;
            // The scheduler answers this by running the asker once more, alone.
            if let Some(failure) = visit.failure.take_if(|failure| failure.suggests_no_memory()) {
                return Err(failure.error.context(format!("cannot build {}", node.id)));
            }
        }
        match self.settle(key, visit) {
            Some(record) => Ok(record),
            None => bail!("it needs {}, which failed", node.id),
        }
    }
}

impl Asker<'_> {
    /// A visit with the stored result, if all its files are sound, or else with reasons to run.
    fn look_up(&self, node: &Node, declared: Description) -> Result<Visit> {
        let Slot { options, began, worker, .. } = self.slot;
        let start = began.elapsed().as_secs_f32();
        let found = self.store().record(declared.key())?;
        let mut visit = Visit { start, worker, ..new_visit(node.id.clone(), declared.clone()) };
        match found {
            Err(miss) => visit.reasons = options.history.reasons(&node.id, &declared, miss),
            Ok((record, _)) if options.runner.sandbox && record.unconfined => {
                visit.reasons = vec![Reason::Unconfined];
            }
            Ok((record, origin)) => self.use_if_sound(&mut visit, record, origin)?,
        }
        Ok(visit)
    }

    fn use_if_sound(&self, visit: &mut Visit, record: Record, origin: Origin) -> Result<()> {
        let checked = record.sections().try_for_each(|blob| self.store().check(blob));
        match checked {
            Ok(()) => visit.set_found(record, origin),
            Err(error) if Lost::behind(&error).is_some() => visit.reasons = vec![Reason::BlobLost],
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Reports `visit`, unless it only finds again what this build has reported. Gives its result.
    fn settle(&self, key: CacheKey, visit: Visit) -> Option<Arc<Record>> {
        let record = visit.record.clone();
        let request = visit.keyed.clone().map(|(_, description)| (visit.id.clone(), description));
        let mut requests = self.requests.borrow_mut();
        if let Some(request) = request.filter(|request| !requests.contains(request)) {
            requests.push(request);
        }
        let mut visits = self.slot.required.0.lock();
        if matches!(visit.status, Status::Ran | Status::Failed) || !visits.contains_key(&key) {
            (self.slot.announce)(&visit);
            visits.insert(key, visit);
        }
        record
    }

    /// Polls, so that Ctrl-C ends the wait.
    fn wait_for_lock(&self, id: &NodeId, key: CacheKey) -> Result<KeyLock> {
        loop {
            check_interrupt()?;
            match self.store().try_lock(key)? {
                Some(lock) => return Ok(lock),
                None => self.slot.waiting.note(self.store(), id, key),
            }
            std::thread::sleep(LOCK_POLL);
        }
    }

    fn store(&self) -> &Store {
        self.slot.options.runner.store()
    }
}

fn describe(node: &Node, finished: &Finished) -> Result<Description> {
    ensure!(
        node.producers.is_empty() && node.needs.is_empty() && node.undeclared.is_none(),
        "internal error: the required node {} depends on other nodes or has undeclared inputs",
        node.id
    );
    Description::of(node, finished)
}

fn new_visit(id: NodeId, description: Description) -> Visit {
    let keyed = Some((description.key(), description));
    Visit { keyed, incidental: true, ..Visit::new(id, Status::WouldRun) }
}

fn requests_key(asker: CacheKey) -> CacheKey {
    CacheKey::of("required nodes", &asker)
}

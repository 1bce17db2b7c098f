//! The visits of a build so far, and the outcome that they add up to.

use std::collections::HashMap;

use crate::graph::Vertex;
use crate::queue::Queue;
use crate::{NodeId, NodeRef, Options, Outcome, Reason, Status, Visit};

/// Holds one visit for each node, also for a node that healing settles more than once.
#[derive(Default)]
pub(crate) struct Ledger {
    /// By place in the graph.
    visits: Vec<Option<Box<Visit>>>,
    settled: usize,
    /// The runs and downloads of nodes that are being looked up again.
    earlier: HashMap<NodeId, Box<Visit>>,
}

impl Ledger {
    /// How many nodes are settled.
    pub(crate) fn settled(&self) -> usize {
        self.settled
    }

    /// Enters a visit. A node that this build ran or downloaded before stays reported as that.
    pub(crate) fn settle(&mut self, node: NodeRef, mut visit: Box<Visit>) {
        if !self.earlier.is_empty()
            && let Some(before) = self.earlier.remove(&visit.id)
            && visit.status == Status::Cached
            && before.key() == visit.key()
        {
            visit = before;
        }
        self.settled += 1;
        *self.place(node) = Some(visit);
    }

    /// The visit of `node`, if that is settled.
    pub(crate) fn visit(&self, node: NodeRef) -> Option<&Visit> {
        self.visits.get(node.0)?.as_deref()
    }

    /// Takes back the visit of a node that will be looked up again.
    pub(crate) fn reopen(&mut self, node: NodeRef) {
        let Some(visit) = self.place(node).take() else { return };
        self.settled -= 1;
        if matches!(visit.status, Status::Ran | Status::Downloaded) {
            self.earlier.insert(visit.id.clone(), visit);
        }
    }

    /// Takes back all visits.
    pub(crate) fn for_another_pass(mut self) -> Self {
        (0..self.visits.len()).for_each(|index| self.reopen(NodeRef(index)));
        self
    }

    /// Ends the build, with a visit also for each node that was wanted but never settled.
    pub(crate) fn into_outcome(
        mut self,
        queue: &Queue<'_>,
        goals: &[NodeRef],
        options: &Options<'_>,
    ) -> Outcome {
        let id_of = |node| queue.resolve(node).id().clone();
        for node in queue.unfinished() {
            let vertex = queue.vertex(node);
            let after = match &**vertex {
                Vertex::Work(work, _) => work.edges(|node| Some(id_of(node))),
                Vertex::Deferred { after, .. } => {
                    after.iter().map(|&node| (None, id_of(node))).collect()
                }
                Vertex::View { .. } | Vertex::Goal(..) => continue,
            };
            let unsettled = || Box::new(unsettled_visit(vertex, queue, options));
            self.place(node).get_or_insert_with(unsettled).after = after;
        }
        let essential = queue.essential(goals);
        let mut visits = Vec::with_capacity(self.settled);
        for (index, visit) in self.visits.into_iter().enumerate() {
            let Some(mut visit) = visit else { continue };
            visit.incidental = essential.as_ref().is_some_and(|essential| !essential[index]);
            if !self.earlier.is_empty() {
                self.earlier.remove(&visit.id);
            }
            visits.push(*visit);
        }
        let unreached = self.earlier.into_values().filter(|visit| visit.status == Status::Ran);
        visits.extend(unreached.map(|visit| *visit));
        let reached = |&goal| Some((goal, queue.product(goal)?.record.clone()));
        Outcome { visits, reached: goals.iter().filter_map(reached).collect() }
    }

    fn place(&mut self, node: NodeRef) -> &mut Option<Box<Visit>> {
        if self.visits.len() <= node.0 {
            self.visits.resize_with(node.0 + 1, || None);
        }
        &mut self.visits[node.0]
    }
}

/// The visit of a node whose dependencies never finished.
fn unsettled_visit(vertex: &Vertex, queue: &Queue<'_>, options: &Options<'_>) -> Visit {
    let id = vertex.id().clone();
    if !options.dry_run {
        return Visit::new(id, Status::Skipped);
    }
    let awaited = vertex.dependencies().iter().find(|&&node| queue.product(node).is_none());
    let reason = awaited.map(|&node| Reason::Awaits(queue.resolve(node).id().clone()));
    let seconds = options.history.cost(&id).map_or(vertex.seconds(), |cost| cost.seconds);
    Visit { reasons: Vec::from_iter(reason), seconds, ..Visit::new(id, Status::MayRun) }
}

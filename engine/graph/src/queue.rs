//! Which node is ready for what. This is the scheduler's state; it runs nothing itself.
//!
//! A node is *examined* once its dependencies have finished, which is cheap: a look-up, an
//! expansion or a goal. After a miss it waits for what it [needs](crate::Node::needs), then for a
//! job slot and memory. The longest remaining path goes first.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};
use std::sync::Arc;

use crate::finished::Product;
use crate::graph::Vertex;
use crate::{Description, Graph, NodeRef, Visit};

/// A node that has to run.
pub(crate) struct Missed {
    pub(crate) node: NodeRef,
    pub(crate) declared: Description,
    pub(crate) visit: Visit,
    pub(crate) seconds: f32,
    pub(crate) memory: u64,
    /// Nothing may run beside it.
    pub(crate) alone: bool,
}

#[derive(Default)]
enum Phase {
    #[default]
    Unwanted,
    AwaitingInputs,
    AwaitingNeeds(Box<Missed>),
    /// A deferred node that stands for another.
    AwaitingAlias,
    Taken,
    Done(Product),
}

#[derive(Default)]
struct Cell {
    phase: Phase,
    alias: Option<NodeRef>,
    waiting_for: usize,
    dependents: Vec<NodeRef>,
    /// The estimated seconds of the longest chain of work that waits for it.
    downstream: f32,
}

/// Milliseconds of work on the longest path through a node; then earlier nodes first.
type Priority = (u64, Reverse<NodeRef>);

/// The state of one pass over the graph.
pub(crate) struct Queue<'a> {
    graph: &'a Graph,
    cells: Vec<Cell>,
    to_examine: VecDeque<NodeRef>,
    to_run: BTreeMap<Priority, Box<Missed>>,
    /// Nodes whose key someone else holds.
    locked_out: VecDeque<Box<Missed>>,
    free_jobs: usize,
    free_memory: i128,
    running: usize,
    running_alone: bool,
    any_needs: bool,
    /// How many nodes with work have been wanted.
    pub(crate) total: usize,
}

impl<'a> Queue<'a> {
    pub(crate) fn new(graph: &'a Graph, goals: &[NodeRef], jobs: usize, memory: u64) -> Self {
        let (cells, to_examine, to_run, locked_out, running, running_alone, total) =
            Default::default();
        let (free_jobs, free_memory) = (jobs, memory.into());
        let mut queue = Self {
            graph,
            cells,
            to_examine,
            to_run,
            locked_out,
            free_jobs,
            free_memory,
            running,
            running_alone,
            any_needs: false,
            total,
        };
        queue.want(goals, 0.0);
        queue
    }

    /// Brings nodes and all behind them into the build. Dependents come later in the graph than
    /// their dependencies, so going backwards sees each node after all paths to it.
    fn want(&mut self, nodes: &[NodeRef], downstream: f32) {
        let Some(last) = nodes.iter().max() else { return };
        if self.cells.len() <= last.0 {
            self.cells.resize_with(last.0 + 1, Cell::default);
        }
        let mut pending = BinaryHeap::new();
        self.reach(nodes, downstream, &mut pending);
        let mut ready = Vec::new();
        while let Some(node) = pending.pop() {
            let vertex = self.graph.vertex(node);
            let own = match &*vertex {
                Vertex::Work(node, _) => {
                    self.total += 1;
                    node.estimate.seconds.max(0.001)
                }
                _ => 0.0,
            };
            let dependencies = vertex.dependencies();
            self.reach(&dependencies, self.cells[node.0].downstream + own, &mut pending);
            if !self.wait_for(node, &dependencies) {
                ready.push(node);
            }
        }
        self.to_examine.extend(ready.into_iter().rev());
    }

    fn reach(&mut self, nodes: &[NodeRef], downstream: f32, pending: &mut BinaryHeap<NodeRef>) {
        for &node in nodes {
            let cell = &mut self.cells[node.0];
            cell.downstream = cell.downstream.max(downstream);
            if matches!(cell.phase, Phase::Unwanted) {
                cell.phase = Phase::AwaitingInputs;
                pending.push(node);
            }
        }
    }

    /// Makes `node` wait for those of `others` that are not done, and says if there are any.
    fn wait_for(&mut self, node: NodeRef, others: &[NodeRef]) -> bool {
        for other in others {
            if !matches!(self.cells[other.0].phase, Phase::Done(_)) {
                self.cells[other.0].dependents.push(node);
                self.cells[node.0].waiting_for += 1;
            }
        }
        self.cells[node.0].waiting_for > 0
    }

    pub(crate) fn next_to_examine(&mut self) -> Option<NodeRef> {
        let node = self.to_examine.pop_front()?;
        self.cells[node.0].phase = Phase::Taken;
        Some(node)
    }

    /// The most urgent node, if it fits. Smaller ones do not overtake it, so it cannot starve.
    pub(crate) fn next_to_run(&mut self) -> Option<Box<Missed>> {
        let next = self.to_run.last_entry()?;
        let shares = !next.get().alone && !self.running_alone && self.free_jobs > 0;
        if self.running > 0 && !(shares && i128::from(next.get().memory) <= self.free_memory) {
            return None;
        }
        let missed = next.remove();
        self.running += 1;
        self.running_alone = missed.alone;
        self.free_jobs -= 1;
        self.free_memory -= i128::from(missed.memory);
        Some(missed)
    }

    /// Gives back what [`next_to_run`](Self::next_to_run) set aside.
    pub(crate) fn release(&mut self, memory: u64) {
        self.running -= 1;
        self.running_alone = false;
        self.free_jobs += 1;
        self.free_memory += i128::from(memory);
    }

    /// Queues a node to run once its `needs` have finished.
    pub(crate) fn missed(&mut self, missed: Box<Missed>, needs: &[NodeRef]) {
        let node = missed.node;
        self.any_needs |= !needs.is_empty();
        self.want(needs, self.cells[node.0].downstream + missed.seconds);
        if self.wait_for(node, needs) {
            self.cells[node.0].phase = Phase::AwaitingNeeds(missed);
        } else {
            self.queue_run(missed);
        }
    }

    /// Brings in what a node would need, for a dry run.
    pub(crate) fn would_need(&mut self, needs: &[NodeRef]) {
        self.any_needs |= !needs.is_empty();
        self.want(needs, 0.0);
    }

    pub(crate) fn queue_run(&mut self, missed: Box<Missed>) {
        let path = self.cells[missed.node.0].downstream + missed.seconds;
        let urgency = if missed.alone { u64::MAX } else { (path * 1000.0) as u64 };
        self.to_run.insert((urgency, Reverse(missed.node)), missed);
    }

    pub(crate) fn lock_out(&mut self, missed: Box<Missed>) {
        self.locked_out.push_back(missed);
    }

    pub(crate) fn has_locked_out(&self) -> bool {
        !self.locked_out.is_empty()
    }

    pub(crate) fn retry_locked_out(&mut self) {
        std::mem::take(&mut self.locked_out).into_iter().for_each(|missed| self.queue_run(missed));
    }

    /// Makes the deferred `node` stand for `target`.
    pub(crate) fn alias(&mut self, node: NodeRef, target: NodeRef) {
        self.want(&[target], self.cells[node.0].downstream);
        self.cells[node.0].alias = Some(target);
        match self.product(target).cloned() {
            Some(product) => self.finish(node, product),
            None => {
                self.wait_for(node, &[target]);
                self.cells[node.0].phase = Phase::AwaitingAlias;
            }
        }
    }

    pub(crate) fn finish(&mut self, node: NodeRef, product: Product) {
        let mut finished = vec![node];
        while let Some(node) = finished.pop() {
            self.cells[node.0].phase = Phase::Done(product.clone());
            for dependent in std::mem::take(&mut self.cells[node.0].dependents) {
                let cell = &mut self.cells[dependent.0];
                cell.waiting_for -= 1;
                if cell.waiting_for == 0 {
                    match std::mem::replace(&mut cell.phase, Phase::Taken) {
                        Phase::AwaitingNeeds(missed) => self.queue_run(missed),
                        Phase::AwaitingAlias => finished.push(dependent),
                        _ => self.to_examine.push_back(dependent),
                    }
                }
            }
        }
    }

    pub(crate) fn product(&self, node: NodeRef) -> Option<&Product> {
        match &self.cells.get(node.0)?.phase {
            Phase::Done(product) => Some(product),
            _ => None,
        }
    }

    pub(crate) fn products(&self, nodes: &[NodeRef]) -> BTreeMap<NodeRef, Product> {
        nodes.iter().filter_map(|&node| Some((node, self.product(node)?.clone()))).collect()
    }

    /// The vertex that `node` has turned out to be.
    pub(crate) fn resolve(&self, mut node: NodeRef) -> Arc<Vertex> {
        loop {
            let vertex = self.graph.vertex(node);
            node = match (self.cells.get(node.0).and_then(|cell| cell.alias), &*vertex) {
                (Some(target), _) => target,
                (None, Vertex::View(_, after, _)) => after[0],
                (None, _) => return vertex,
            };
        }
    }

    /// For each place, whether `goals` lead to it other than through a need. `None` if all do.
    pub(crate) fn essential(&self, goals: &[NodeRef]) -> Option<Vec<bool>> {
        self.any_needs.then(|| {
            let (mut reached, mut open) = (vec![false; self.cells.len()], goals.to_vec());
            while let Some(node) = open.pop() {
                if !std::mem::replace(&mut reached[node.0], true) {
                    open.extend(self.graph.vertex(node).dependencies());
                    open.extend(self.cells[node.0].alias);
                }
            }
            reached
        })
    }

    /// The wanted nodes that have no result and stand for no other.
    pub(crate) fn unfinished(&self) -> impl Iterator<Item = NodeRef> {
        let open = |cell: &Cell| !matches!(cell.phase, Phase::Unwanted | Phase::Done(_));
        let cells = self.cells.iter().enumerate();
        cells.filter(move |(_, cell)| open(cell) && cell.alias.is_none()).map(|(at, _)| NodeRef(at))
    }
}

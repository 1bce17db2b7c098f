//! Putting finished nodes back into the queue, when a blob that they made turns out to be lost.

use std::collections::HashSet;

use mlkiln_cache::Blob;

use super::{Phase, Queue};
use crate::NodeRef;
use crate::graph::Vertex;

impl Queue<'_> {
    /// Has `node` examined again, after those of its dependencies that made a `lost` blob have
    /// been examined again themselves. Gives those producers that had been done until this call.
    pub(crate) fn retry_after_producers(
        &mut self,
        node: NodeRef,
        lost: &HashSet<Blob>,
    ) -> Vec<NodeRef> {
        let producers = self.producers_of(node, lost);
        let mut reopened = producers.clone();
        reopened.retain(|producer| matches!(self.cells[producer.0].phase, Phase::Done));
        for &producer in &reopened {
            self.cells[producer.0].phase = Phase::AwaitingInputs;
        }
        for &producer in &reopened {
            self.examine_after(producer, self.vertex(producer).clone().dependencies());
        }
        self.examine_after(node, &producers);
        reopened
    }

    fn examine_after(&mut self, node: NodeRef, others: &[NodeRef]) {
        self.cells[node.0].phase = Phase::AwaitingInputs;
        if !self.wait_for(node, others) {
            self.to_examine.push_back(node);
        }
    }

    /// The nodes with work that `node` reads, also through views and aliases, and that hold one
    /// of `blobs`.
    fn producers_of(&self, node: NodeRef, blobs: &HashSet<Blob>) -> Vec<NodeRef> {
        let mut open = [self.vertex(node).dependencies(), self.vertex(node).needs()].concat();
        let mut seen = HashSet::new();
        let mut producers = Vec::new();
        let holds_one = |other: NodeRef| {
            let product = self.cells[other.0].product.as_ref();
            product.is_some_and(|found| found.record.sections().any(|blob| blobs.contains(&blob)))
        };
        while let Some(other) = open.pop() {
            if seen.insert(other) && holds_one(other) {
                match &**self.vertex(other) {
                    Vertex::Work(..) => producers.push(other),
                    Vertex::Deferred { .. } => open.extend(self.cells[other.0].alias),
                    view_or_goal => open.extend(view_or_goal.dependencies()),
                }
            }
        }
        if producers.is_empty() {
            // A node that `then` added may name a blob by its digest alone, with no edge to its maker.
            let earlier = (0..node.0).map(NodeRef).filter(|&other| holds_one(other));
            producers
                .extend(earlier.filter(|&other| matches!(**self.vertex(other), Vertex::Work(..))));
        }
        producers
    }
}

//! Runs a graph.
//!
//! A node that finds a blob lost has the blob's producer run again, and then tries once more. If
//! the producer gives the same bytes, that is all, so healing costs only the nodes that it touches.
//! If it gives other bytes, the keys of its dependents are out of date, and the build starts a
//! further *pass* over the graph.

use crate::pass::Pass;
use crate::worker::Build;
use crate::{Graph, NodeRef, Options, Outcome};

/// Builds `goals` and all that they lead to.
pub fn build(graph: &Graph, goals: &[NodeRef], options: &Options<'_>) -> Outcome {
    let build = Build::new(graph, options);
    let mut ledger = Default::default();
    loop {
        let state = Pass::run(&build, goals, ledger);
        if state.needs_another_pass() {
            ledger = state.ledger.for_another_pass();
        } else {
            let mut outcome = state.ledger.into_outcome(&state.queue, goals, options);
            outcome.visits.extend(build.required.into_visits());
            return outcome;
        }
    }
}

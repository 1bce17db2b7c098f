//! The chain of nodes that no number of workers could shorten.

use std::collections::HashMap;

use petgraph::algo::toposort;
use petgraph::graph::{DiGraph, NodeIndex};

use crate::Visit;

/// The longest chain of dependencies in `visits` by their seconds, from first to last.
pub fn critical_path(visits: &[Visit]) -> Vec<&Visit> {
    let mut graph = DiGraph::<&Visit, ()>::new();
    let places: HashMap<_, _> =
        visits.iter().map(|visit| (&visit.id, graph.add_node(visit))).collect();
    for (at, visit) in visits.iter().enumerate() {
        for &dependency in visit.after.iter().filter_map(|(_, id)| places.get(id)) {
            graph.add_edge(NodeIndex::new(at), dependency, ());
        }
    }
    // For each node: the length of the longest chain that ends in it, and the node before it.
    let mut longest = vec![(0.0_f32, None); visits.len()];
    for node in toposort(&graph, None).unwrap_or_default().into_iter().rev() {
        let before = graph
            .neighbors(node)
            .max_by(|a, b| longest[a.index()].0.total_cmp(&longest[b.index()].0));
        longest[node.index()] =
            (graph[node].seconds + before.map_or(0.0, |at| longest[at.index()].0), before);
    }
    let last =
        graph.node_indices().max_by(|a, b| longest[a.index()].0.total_cmp(&longest[b.index()].0));
    let mut path: Vec<_> =
        std::iter::successors(last, |at| longest[at.index()].1).map(|at| graph[at]).collect();
    path.reverse();
    path
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Status;

    #[test]
    fn the_longest_chain_wins_over_the_longest_node() {
        let visit = |id: &str, seconds, after: &[&str]| Visit {
            seconds,
            after: after.iter().map(|&id| (None, id.into())).collect(),
            ..Visit::new(id.into(), Status::Ran)
        };
        let visits = [
            visit("end", 1.0, &["big", "b"]),
            visit("big", 3.0, &[]),
            visit("a", 2.0, &[]),
            visit("b", 2.0, &["a"]),
        ];
        let path: Vec<_> = critical_path(&visits).iter().map(|visit| visit.id.as_str()).collect();
        assert_eq!(path, ["a", "b", "end"]);
    }
}

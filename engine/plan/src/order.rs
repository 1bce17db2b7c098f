//! The order in which targets are planned: each after those whose outputs it reads.

use std::collections::HashMap;

use petgraph::algo::{kosaraju_scc, toposort};
use petgraph::graph::{DiGraph, NodeIndex};

use crate::value::Value;
use crate::{BuildFile, Problem, Target, setting};

/// `chosen` and all the targets that they depend on, dependencies first.
pub(crate) fn order(file: &BuildFile, chosen: &[usize]) -> Result<Vec<usize>, Problem> {
    let mut graph = DiGraph::<usize, &Value>::new();
    let mut places: HashMap<usize, NodeIndex> =
        chosen.iter().map(|&at| (at, graph.add_node(at))).collect();
    let mut next = 0;
    while let Some(&at) = graph.node_weight(NodeIndex::new(next)) {
        for (path, producer) in reads(file, &file.targets()[at]) {
            let producer = *places.entry(producer).or_insert_with(|| graph.add_node(producer));
            graph.add_edge(NodeIndex::new(next), producer, path);
        }
        next += 1;
    }
    if graph.edge_count() == 0 {
        return Ok(chosen.to_vec());
    }
    match toposort(&graph, None) {
        Ok(sorted) => Ok(sorted.into_iter().rev().map(|place| graph[place]).collect()),
        Err(cycle) => Err(name_cycle(file, &graph, cycle.node_id())),
    }
}

/// The paths in a target's settings that lie in another's output folder, with that target.
fn reads<'a>(file: &BuildFile, target: &'a Target) -> Vec<(&'a Value, usize)> {
    let mut found = Vec::new();
    setting::paths_in(target.kind.keys, &target.settings.entries, &mut |path| {
        let producers = file.producers_of(path.as_text().unwrap_or_default());
        // A pattern such as out/*/x means the other targets.
        let is_own =
            |&at: &usize| producers.len() > 1 && file.targets()[at].name() == target.name();
        found.extend(producers.iter().filter(|at| !is_own(at)).map(|&at| (path, at)));
    });
    found
}

fn name_cycle(file: &BuildFile, graph: &DiGraph<usize, &Value>, near: NodeIndex) -> Problem {
    let is_cycle =
        |group: &Vec<NodeIndex>| group.len() > 1 || graph.contains_edge(group[0], group[0]);
    let group = kosaraju_scc(graph).into_iter().find(is_cycle).unwrap_or(vec![near]);
    let members: std::collections::HashSet<_> = group.iter().copied().collect();
    let (mut walk, mut step) = (Vec::new(), HashMap::new());
    let mut at = group.iter().copied().min().unwrap_or(near);
    while !step.contains_key(&at) {
        step.insert(at, walk.len());
        walk.push(at);
        at = graph.neighbors(at).find(|next| members.contains(next)).unwrap_or(at);
    }
    let cycle = &walk[step[&at]..];
    let mut names: Vec<_> =
        cycle.iter().take(20).map(|&place| file.targets()[graph[place]].name()).collect();
    names.extend((cycle.len() > 20).then_some("..."));
    let message = format!("these targets form a cycle: {} -> {}", names.join(" -> "), names[0]);
    let closing = graph.find_edge(cycle[cycle.len() - 1], at).map(|edge| &graph[edge].span);
    closing
        .map_or(Problem::new(&message), |span| Problem::at(span, &message))
        .help("remove one of the inputs that join them")
}

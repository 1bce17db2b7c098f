//! What a dry run says, and how long it expects that to take.

use mlkiln_exec::Job;
use mlkiln_logic::Logic;

use super::bench::{Bench, append, deliver, fails, node, ran, visit, with_status};
use crate::{Estimate, Graph, Node, NodeRef, Options, Outcome, Reason, Status};

fn plan(bench: &Bench, graph: &Graph, goals: &[NodeRef]) -> Outcome {
    bench.build_with(graph, goals, |options| Options { dry_run: true, ..options })
}

#[test]
fn it_runs_no_work_and_acts_on_no_goal() {
    let bench = Bench::new();
    let graph = Graph::default();
    let first = append(&graph, "a", &[]);
    let second = append(&graph, "b", &[first]);
    let (goal, delivered) = deliver(&graph, second);
    let outcome = plan(&bench, &graph, &[goal]);
    assert_eq!(with_status(&outcome, Status::WouldRun), ["a"]);
    assert_eq!(visit(&outcome, "b").reasons, [Reason::Awaits("a".into())]);
    assert_eq!(ran(&bench.build(&graph, &[second])), ["a", "b"]);
    assert_eq!(with_status(&plan(&bench, &graph, &[goal]), Status::Cached), ["a", "b"]);
    assert_eq!(*delivered.lock().unwrap(), "");
}

#[test]
fn without_a_history_all_that_may_run_counts_with_its_own_estimate() {
    let graph = Graph::default();
    let add = |node: Node, seconds| {
        graph.add(node.estimate(Estimate { seconds, ..Estimate::default() }), fails)
    };
    let first = add(node("first"), 2.0);
    let helper = add(node("helper"), 3.0);
    let user = add(node("user").result_of("first", first).needs(helper), 4.0);
    let deferred = graph.then_estimated("deferred", [user], 5.0, move |_, _| Ok(user));
    let outcome = plan(&Bench::new(), &graph, &[deferred]);
    assert_eq!(with_status(&outcome, Status::MayRun), ["helper", "user", "deferred"]);
    let seconds: Vec<_> = outcome.visits.iter().map(|visit| visit.seconds).collect();
    assert_eq!(seconds, [2.0, 3.0, 4.0, 5.0]);
}

#[test]
fn a_command_without_an_estimate_counts_as_a_second_until_it_is_timed() {
    let bench = Bench::new();
    let seconds = |node: Node| {
        let graph = Graph::default();
        let goals = [graph.add(node, |_| Ok(()))];
        let planned = plan(&bench, &graph, &goals).visits[0].seconds;
        (planned, bench.build(&graph, &goals).reached[&goals[0]].cost.seconds)
    };
    let in_rust = |id| Node::new(id, "test", Logic { own: [0; 32], uses: &[] });
    assert_eq!(seconds(in_rust("rust")).0, 0.0);
    let (guessed, measured) = seconds(in_rust("job").job(&Job::default()));
    assert_eq!(guessed, 1.0);
    assert_eq!(seconds(in_rust("job").job(&Job::default()).setting("changed", 1)).0, measured);
}

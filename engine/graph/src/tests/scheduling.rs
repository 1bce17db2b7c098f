//! What runs, in which order, and beside what.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier, Mutex};

use super::bench::{Bench, append, constant, deliver, fails, node, ran, visit, with_status};
use crate::queue::{Missed, Queue};
use crate::{Description, Estimate, Graph, Node, NodeRef, Options, Status, Visit};

#[test]
fn a_diamond_runs_each_node_once_and_then_none() {
    let bench = Bench::new();
    let graph = Graph::default();
    let top = append(&graph, "a", &[]);
    let sides = [append(&graph, "b", &[top]), append(&graph, "c", &[top])];
    append(&graph, "unwanted", &[top]);
    let (goal, delivered) = deliver(&graph, append(&graph, "d", &sides));
    assert_eq!(ran(&bench.build(&graph, &[goal])), ["a", "b", "c", "d"]);
    assert_eq!(*delivered.lock().unwrap(), "abacd");
    assert_eq!(with_status(&bench.build(&graph, &[goal]), Status::Cached), ["a", "b", "c", "d"]);
}

#[test]
fn a_wide_graph_is_settled_whole_by_several_threads() {
    let bench = Bench::new();
    let graph = Graph::default();
    let goals: Vec<_> = (0..600).map(|n| graph.add(node(&n.to_string()), |_| Ok(()))).collect();
    for status in [Status::Ran, Status::Cached] {
        let outcome = bench.build_with(&graph, &goals, |options| Options { jobs: 2, ..options });
        assert_eq!((with_status(&outcome, status).len(), outcome.reached.len()), (600, 600));
    }
}

#[test]
fn the_longest_estimated_path_starts_first() {
    let graph = Graph::default();
    let order = Arc::new(Mutex::new(Vec::new()));
    let add = |node: Node, seconds| {
        let order = order.clone();
        graph.add(node.estimate(Estimate { seconds, ..Estimate::default() }), move |run| {
            order.lock().unwrap().push(run.id().to_string());
            Ok(())
        })
    };
    let medium = add(node("medium"), 5.0);
    let short = add(node("short"), 1.0);
    let long = add(node("long").result_of("short", short), 9.0);
    Bench::new().build(&graph, &[medium, long]);
    assert_eq!(*order.lock().unwrap(), ["short", "long", "medium"]);
}

#[test]
fn as_many_nodes_as_jobs_run_at_once() {
    let graph = Graph::default();
    let three_have_started = Arc::new(Barrier::new(3));
    let add = |n: u8| {
        let barrier = three_have_started.clone();
        graph.add(node(&n.to_string()), move |_| {
            barrier.wait();
            Ok(())
        })
    };
    let goals: Vec<_> = (0..6).map(add).collect();
    let outcome = Bench::new().build_with(&graph, &goals, |options| Options { jobs: 3, ..options });
    assert_eq!(ran(&outcome).len(), 6);
}

/// How many nodes with these estimates of memory the queue lets start before any has ended.
fn started_together(memories: &[u64], jobs: usize, limit: u64) -> usize {
    let bench = Bench::new();
    let graph = Graph::default();
    let goals: Vec<_> = memories.iter().map(|_| constant(&graph, node("n"), "")).collect();
    let mut queue = Queue::new(&graph, &bench.store, &goals, jobs, limit);
    for &memory in memories {
        let taken = queue.next_to_examine().unwrap();
        queue.missed(Box::new(Missed {
            node: taken.node,
            declared: Description::of(&node("n"), &taken.finished).unwrap(),
            visit: Visit::new("n".into(), Status::WouldRun),
            seconds: 1.0,
            memory,
            alone: false,
        }));
    }
    std::iter::from_fn(|| queue.next_to_run()).count()
}

#[test]
fn jobs_and_memory_limit_what_starts() {
    assert_eq!(started_together(&[0, 0, 0, 0], 3, 100), 3);
    assert_eq!(started_together(&[50, 50, 50], 3, 100), 2);
    assert_eq!(started_together(&[500, 1], 3, 100), 1, "a node over the limit runs alone");
    assert_eq!(started_together(&[60, 60, 1], 3, 100), 1, "a small node does not overtake");
}

#[test]
fn a_failure_stops_the_build_unless_it_keeps_going() {
    let graph = Graph::default();
    let bad = graph.add(node("bad"), fails);
    let goals = [append(&graph, "after", &[bad]), append(&graph, "other", &[])];
    let bench = Bench::new();
    assert_eq!(with_status(&bench.build(&graph, &goals), Status::Skipped), ["after", "other"]);
    let outcome =
        bench.build_with(&graph, &goals, |options| Options { keep_going: true, ..options });
    assert_eq!(with_status(&outcome, Status::Failed), ["bad"]);
    assert_eq!(ran(&outcome), ["other"]);
    assert_eq!(Vec::from_iter(outcome.reached.into_keys()), [goals[1]]);
}

#[test]
fn a_panic_fails_only_its_node() {
    let graph = Graph::default();
    let goals = [graph.add(node("bug"), |_| panic!("on purpose")), append(&graph, "other", &[])];
    let outcome =
        Bench::new().build_with(&graph, &goals, |options| Options { keep_going: true, ..options });
    assert_eq!(with_status(&outcome, Status::Failed), ["bug"]);
    assert_eq!(ran(&outcome), ["other"]);
}

#[test]
fn of_nodes_with_one_key_one_runs_also_if_it_fails() {
    for (succeeds, of_the_others) in [(true, Status::Cached), (false, Status::Skipped)] {
        let graph = Graph::default();
        let runs = Arc::new(AtomicUsize::new(0));
        let twin = |id| {
            let runs = runs.clone();
            graph.add(Node::without_logic(id, "twin"), move |run| {
                runs.fetch_add(1, SeqCst);
                if succeeds { Ok(()) } else { fails(run) }
            })
        };
        let outcome = Bench::new().build_with(&graph, &["a", "b", "c"].map(twin), |options| {
            Options { jobs: 3, keep_going: true, ..options }
        });
        assert_eq!((runs.load(SeqCst), with_status(&outcome, of_the_others).len()), (1, 2));
    }
}

#[test]
fn a_deferred_node_stands_for_the_node_that_it_adds() {
    let graph = Graph::default();
    let survey = graph.add(node("survey"), |run| run.set_facts(&"found"));
    let deferred = graph.then("deferred", [survey], move |graph, finished| {
        Ok(append(graph, &finished.facts::<String>(survey)?, &[]))
    });
    let (goal, delivered) = deliver(&graph, append(&graph, "!", &[deferred]));
    let outcome = Bench::new().build(&graph, &[goal]);
    assert_eq!(*delivered.lock().unwrap(), "found!");
    assert_eq!(ran(&outcome), ["survey", "!", "found"]);
    assert_eq!(visit(&outcome, "!").after[0].1.as_str(), "found");
}

#[test]
fn a_need_is_built_only_for_a_node_that_runs_and_is_in_no_key() {
    let bench = Bench::new();
    let build = |helper: &str| {
        let graph = Graph::default();
        let helper: NodeRef = append(&graph, helper, &[]);
        let user =
            graph.add(node("user").needs(helper), move |run| run.read(helper, "o").map(drop));
        bench.build(&graph, &[user])
    };
    let first = build("helper");
    assert_eq!(ran(&first), ["helper", "user"]);
    assert!(visit(&first, "helper").incidental && !visit(&first, "user").incidental);
    let second = build("another helper");
    assert_eq!((second.visits.len(), second.visits[0].status), (1, Status::Cached));
}

#[test]
fn a_result_that_was_not_declared_cannot_be_read() {
    let graph = Graph::default();
    let other = append(&graph, "other", &[]);
    let reader = graph.add(node("reader"), move |run| run.read(other, "o").map(drop));
    let outcome = Bench::new().build(&graph, &[other, reader]);
    let error = &visit(&outcome, "reader").failure.as_ref().unwrap().error;
    assert!(error.to_string().contains("does not depend on"));
}

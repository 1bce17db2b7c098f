//! Nodes that a running node asks for.

use std::sync::Arc;

use super::bench::{Bench, Shared, fails, node, ran, visit, with_status};
use crate::{Graph, NodeRef, Options, Reason, Status};

/// Adds a node that requires the node `kernel`, and reads its output.
fn asker(graph: &Graph, id: &str) -> NodeRef {
    graph.add(node(id), |run| {
        let kernel = run.require(node("kernel"), |run| run.output_bytes("o", "code"))?;
        assert_eq!(run.store().read_content(&kernel.outputs["o"])?, b"code");
        Ok(())
    })
}

#[test]
fn many_askers_share_one_run_and_one_visit() {
    for jobs in [1, 3] {
        let graph = Graph::default();
        let goals = ["a", "b", "c"].map(|id| asker(&graph, id));
        let outcome =
            Bench::new().build_with(&graph, &goals, |options| Options { jobs, ..options });
        assert_eq!(ran(&outcome), ["a", "b", "c", "kernel"]);
        assert_eq!(outcome.visits.len(), 4);
        assert!(visit(&outcome, "kernel").incidental);
    }
}

#[test]
fn it_is_cached_shared_and_healed_like_any_node() {
    let graph = Graph::default();
    let kernel_for = |bench: &Bench, id| {
        let kernel = bench.build(&graph, &[asker(&graph, id)]).visits.pop().unwrap();
        (kernel.status, kernel.reasons)
    };
    let shared = Arc::new(Shared::default());
    let bench = shared.machine();
    assert_eq!(kernel_for(&bench, "a"), (Status::Ran, vec![Reason::New]));
    assert_eq!(kernel_for(&bench, "b"), (Status::Cached, vec![]));
    assert_eq!(kernel_for(&shared.machine(), "c"), (Status::Downloaded, vec![]));
    shared.blobs.lock().unwrap().clear();
    bench.lose_all_blobs();
    assert_eq!(kernel_for(&bench, "d"), (Status::Ran, vec![Reason::BlobLost]));
}

#[test]
fn an_export_finds_it_behind_a_cached_asker() {
    let bench = Bench::new();
    let graph = Graph::default();
    let goals = [asker(&graph, "a")];
    let key = visit(&bench.build(&graph, &goals), "kernel").key();
    assert_eq!(bench.build(&graph, &goals).visits.len(), 1);
    let export = bench.build_with(&graph, &goals, |options| Options {
        dry_run: true,
        visit_needs: true,
        ..options
    });
    assert_eq!(visit(&export, "kernel").key(), key);
}

#[test]
fn its_failure_is_reported_once_and_fails_each_asker() {
    let graph = Graph::default();
    let goals = ["a", "b"]
        .map(|id| graph.add(node(id), |run| run.require(node("kernel"), fails).map(drop)));
    let outcome =
        Bench::new().build_with(&graph, &goals, |options| Options { keep_going: true, ..options });
    assert_eq!(with_status(&outcome, Status::Failed), ["a", "b", "kernel"]);
    let error = |id| visit(&outcome, id).failure.as_ref().unwrap().error.to_string();
    assert_eq!([error("kernel"), error("b")], ["broken", "it needs kernel, which failed"]);
}

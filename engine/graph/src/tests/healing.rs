//! Lost blobs are made again, at a cost that grows only with the nodes concerned.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use mlkiln_cache::{Blob, Lost};

use super::bench::{Bench, Shared, append, deliver, node, ran, visit, with_status};
use crate::{Graph, NodeRef, Options, Reason, Status};

const LENGTH: usize = 40;

/// Adds an alias of `root` that counts the passes over the graph, as each expands it once.
fn count_passes(graph: &Graph, root: NodeRef) -> (NodeRef, Arc<AtomicUsize>) {
    let passes = Arc::new(AtomicUsize::new(0));
    let counter = passes.clone();
    let alias = graph.then("count", [], move |_, _| {
        counter.fetch_add(1, SeqCst);
        Ok(root)
    });
    (alias, passes)
}

#[test]
fn a_chain_whose_remote_blobs_have_expired_is_healed_in_one_pass() {
    let graph = Graph::default();
    let first = append(&graph, "0", &[]);
    let last = (1..LENGTH).fold(first, |last, n| append(&graph, &n.to_string(), &[last]));
    let (alias, passes) = count_passes(&graph, last);
    let (goal, delivered) = deliver(&graph, alias);
    let shared = Arc::new(Shared::default());
    shared.machine().build(&graph, &[goal]);
    let expected = std::mem::take(&mut *delivered.lock().unwrap());
    shared.blobs.lock().unwrap().clear();
    passes.store(0, SeqCst);
    let outcome = shared.machine().build(&graph, &[goal]);
    assert_eq!((ran(&outcome).len(), outcome.visits.len()), (LENGTH, LENGTH));
    assert_eq!(visit(&outcome, "0").reasons, [Reason::BlobLost]);
    assert_eq!(passes.load(SeqCst), 1);
    assert_eq!(*delivered.lock().unwrap(), expected);
}

#[test]
fn a_chain_that_finds_a_loss_at_each_link_is_healed_in_one_pass() {
    let bench = Bench::new();
    let graph = Graph::default();
    let sides: Vec<_> = (0..LENGTH).map(|n| append(&graph, &format!("side {n}"), &[])).collect();
    bench.build(&graph, &sides);
    bench.lose_all_blobs();
    let link = |last, n: usize| append(&graph, &n.to_string(), &[last, sides[n]]);
    let (alias, passes) = count_passes(&graph, (1..LENGTH).fold(sides[0], link));
    let outcome = bench.build_with(&graph, &[alias], |options| Options { jobs: 3, ..options });
    assert_eq!((ran(&outcome).len(), passes.load(SeqCst)), (2 * LENGTH - 1, 1));
}

#[test]
fn a_producer_that_gives_other_bytes_has_all_its_dependents_keyed_again() {
    let bench = Bench::new();
    let graph = Graph::default();
    let runs = AtomicUsize::new(0);
    let noise = graph.add(node("noise"), move |run| {
        run.output_bytes("o", runs.fetch_add(1, SeqCst).to_string())
    });
    let bystander = append(&graph, "bystander", &[noise]);
    let last = (0..LENGTH).fold(noise, |last, n| append(&graph, &format!("-{n}"), &[last]));
    let (alias, passes) = count_passes(&graph, last);
    let (goal, delivered) = deliver(&graph, alias);
    bench.build(&graph, &[goal, bystander]);
    bench.lose_all_blobs();
    passes.store(0, SeqCst);
    let outcome = bench.build(&graph, &[goal, bystander]);
    assert_eq!((ran(&outcome).len(), passes.load(SeqCst)), (LENGTH + 2, 2));
    assert!(delivered.lock().unwrap().starts_with("1-0-1"));
}

#[test]
fn a_loss_is_healed_through_a_view_and_only_where_it_is_read() {
    let bench = Bench::new();
    let graph = Graph::default();
    let [unread, read] = ["unread", "read"].map(|id| append(&graph, id, &[]));
    let view =
        graph.view("view", unread, [read], move |done| Ok(done.record(read)?.outputs.clone()));
    let (goal, _) = deliver(&graph, view);
    bench.build(&graph, &[goal]);
    bench.lose_all_blobs();
    let outcome = bench.build(&graph, &[goal]);
    assert_eq!(ran(&outcome), ["read"]);
    assert!(outcome.reached.contains_key(&goal));
}

#[test]
fn a_loss_that_nothing_heals_ends_as_a_failure() {
    let graph = Graph::default();
    let hopeless = graph.add(node("hopeless"), |_| Err(Lost(Blob::of(b"never stored")).into()));
    let outcome = Bench::new().build(&graph, &[hopeless]);
    assert_eq!(with_status(&outcome, Status::Failed), ["hopeless"]);
}

#[test]
fn a_producer_whose_ever_new_bytes_are_lost_at_once_ends_the_build_too() {
    let graph = Graph::default();
    let runs = AtomicUsize::new(0);
    let never_stores = graph.add(node("noise"), move |run| {
        run.output("o", Blob::of(&runs.fetch_add(1, SeqCst).to_le_bytes()))
    });
    let outcome = Bench::new().build(&graph, &[deliver(&graph, never_stores).0]);
    assert_eq!(with_status(&outcome, Status::Failed), ["deliver"]);
}

#[test]
fn a_blob_that_is_read_without_an_edge_to_its_maker_is_made_again() {
    let bench = Bench::new();
    let graph = Graph::default();
    let maker = append(&graph, "maker", &[]);
    bench.build(&graph, &[maker]);
    bench.lose_all_blobs();
    let reader = graph.then("reader", [maker], move |graph, done| {
        let blob = done.record(maker)?.sections().next().unwrap();
        let reader = node("reader").digest("the blob", blob.digest);
        Ok(graph.add(reader, move |run| run.store().read(blob).map(drop)))
    });
    assert_eq!(ran(&bench.build(&graph, &[reader])), ["maker", "reader"]);
}

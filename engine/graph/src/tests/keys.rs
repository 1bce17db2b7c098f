//! What is in a key, and the reasons that a change gives.

use mlkiln_cache::Digest;
use mlkiln_exec::{Command, Job, Staged, Text};
use mlkiln_logic::Logic;

use super::bench::{Bench, append, constant, fails, node, ran};
use crate::{Estimate, Graph, Node, Reason, Status, Visit};

fn build_one(bench: &Bench, node: Node) -> Visit {
    let graph = Graph::default();
    bench.build(&graph, &[constant(&graph, node, "")]).visits.remove(0)
}

fn shell(script: &str) -> Job<'static> {
    Job { commands: vec![Command::new("sh").args(["-c", script])], ..Job::default() }
}

/// No upgrade of mlkiln by itself may rerun a `[task]`, which can take hours. If this test fails,
/// the encoding of a description, a job or a text has changed: undo that, and keep the literal.
#[test]
fn the_key_of_a_node_without_logic_never_changes() {
    let mut job = shell("cp in out");
    job.commands.push(Command::new("./run").in_folder(mlkiln_cache::TreePath::new("d").unwrap()));
    let tool = mlkiln_exec::Tool::new(
        "cc",
        Digest::of("cc"),
        std::sync::Arc::new(std::path::PathBuf::new()),
    );
    job.env.insert("AT".into(), Text::work() + "/d");
    job.path.push(tool.path("bin"));
    job.programs.push(tool.clone());
    job.input("d/run", Staged::Script("true")).unwrap().output("out").unwrap();
    let task = Node::without_logic("any", "task").job(&job).setting("run", "cp in out");
    let task = task.tool(&tool).digest("file in", Digest::of("content")).absent("variable CC");
    assert_eq!(
        build_one(&Bench::new(), task).key().unwrap().to_string(),
        "6560ef4dba3f51c88a2410de2a393861308126d3a46aa5a9678b9bfbda6e41ad"
    );
}

#[test]
fn each_change_of_a_key_has_its_reason() {
    let [x, y] = ["x", "y"].map(Digest::of);
    let base = || node("n");
    let with_logic = |byte| Node::new("n", "test", Logic { own: [byte; 32], uses: &[] });
    let setting =
        Reason::Setting { name: "s".into(), old: Some("1".into()), new: Some("2".into()) };
    let rows = [
        (with_logic(1), with_logic(2), Reason::Logic),
        (base().job(&shell("a")), base().job(&shell("b")), Reason::Job),
        (base().setting("s", 1), base().setting("s", 2), setting),
        (base().digest("i", x), base().digest("i", y), Reason::InputChanged("i".into())),
        (base().absent("i"), base().digest("i", x), Reason::InputAdded("i".into())),
        (base().digest("i", x), base(), Reason::InputRemoved("i".into())),
        (base().absent("i").absent("j"), base().absent("j").absent("i"), Reason::InputsReordered),
    ];
    for (before, after, reason) in rows {
        let bench = Bench::new();
        assert_eq!(build_one(&bench, before).reasons, [Reason::New]);
        assert_eq!(build_one(&bench, after).reasons, [reason]);
    }
}

#[test]
fn a_node_that_failed_runs_again_as_unfinished() {
    let bench = Bench::new();
    let graph = Graph::default();
    bench.build(&graph, &[graph.add(node("n"), fails)]);
    assert_eq!(build_one(&bench, node("n")).reasons, [Reason::Unfinished]);
}

#[test]
fn the_id_the_estimate_and_the_order_of_settings_are_in_no_key() {
    let bench = Bench::new();
    build_one(&bench, Node::without_logic("one", "test").setting("a", 1).setting("b", 2));
    let other = Node::without_logic("other", "test").setting("b", 2).setting("a", 1);
    let other = other.estimate(Estimate { seconds: 9.0, memory: 9, disk: 9 });
    assert_eq!(build_one(&bench, other).status, Status::Cached);
}

#[test]
fn an_unchanged_output_stops_a_rebuild() {
    let bench = Bench::new();
    for (version, text, expected) in [(1, "x", 2), (2, "x", 1), (3, "y", 2)] {
        let graph = Graph::default();
        let source = constant(&graph, node("source").setting("version", version), text);
        let outcome = bench.build(&graph, &[append(&graph, "user", &[source])]);
        assert_eq!(ran(&outcome), ["source", "user"][..expected]);
    }
}

#[test]
fn only_the_inputs_that_were_read_are_in_a_discovering_nodes_key() {
    let bench = Bench::new();
    let status_after_writing = |name: &str, text: &str| {
        let folder = bench.folder.path().to_owned();
        std::fs::write(folder.join(name), text).unwrap();
        let files = bench.store.files(&folder);
        let declared = node("n").discovers(move |label| files.file(&folder.join(label)).map(Some));
        let graph = Graph::default();
        let reader = graph.add(declared, |run| run.depend_on("read").map(drop));
        bench.build(&graph, &[reader]).visits[0].status
    };
    assert_eq!(status_after_writing("read", "1"), Status::Ran);
    assert_eq!(status_after_writing("unread", "1"), Status::Cached);
    assert_eq!(status_after_writing("read", "22"), Status::Ran);
    assert_eq!(status_after_writing("read", "1"), Status::Cached);
}

#[test]
fn what_an_observed_node_read_is_checked_beside_its_one_key() {
    let bench = Bench::new();
    let visit_with = |version: &str| {
        let package = Some(Digest::of(version));
        let graph = Graph::default();
        let reader = graph.add(node("n").observed(move |_| Ok(package)), move |run| {
            run.note_observed("package", package);
            Ok(())
        });
        bench.build(&graph, &[reader]).visits.remove(0)
    };
    let visits = ["1", "1", "2", "1"].map(visit_with);
    let statuses = visits.each_ref().map(|visit| visit.status);
    assert_eq!(statuses, [Status::Ran, Status::Cached, Status::Ran, Status::Cached]);
    assert!(visits.iter().all(|visit| visit.key() == visits[0].key()));
}

#[test]
fn a_job_that_the_node_did_not_declare_is_refused() {
    for (script, status) in [("true", Status::Ran), ("true undeclared", Status::Failed)] {
        let graph = Graph::default();
        let declared = node("n").job(&shell("true"));
        let goal = graph.add(declared, move |run| run.execute_and_keep(&shell(script)));
        assert_eq!(Bench::new().build(&graph, &[goal]).visits[0].status, status);
    }
}

#[test]
fn a_note_comes_back_with_the_cached_result() {
    let bench = Bench::new();
    for status in [Status::Ran, Status::Cached] {
        let graph = Graph::default();
        let goal = graph.add(node("n"), |run| {
            run.note("mind this");
            Ok(())
        });
        let visit = bench.build(&graph, &[goal]).visits.remove(0);
        assert_eq!((visit.status, visit.notes), (status, vec!["mind this".to_owned()]));
    }
}

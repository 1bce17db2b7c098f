//! A store and a history in a temporary folder, and small nodes to build in them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use mlkiln_cache::{Blob, CacheKey, Record, Remote, Store};
use mlkiln_exec::Runner;

use crate::{Graph, History, Node, NodeRef, Options, Outcome, Run, Status, Visit};

pub struct Bench {
    pub folder: tempfile::TempDir,
    pub store: Store,
}

impl Bench {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { store: Store::open(&folder.path().join("cache")).unwrap(), folder }
    }

    pub fn build(&self, graph: &Graph, goals: &[NodeRef]) -> Outcome {
        self.build_with(graph, goals, |options| options)
    }

    pub fn build_with(
        &self,
        graph: &Graph,
        goals: &[NodeRef],
        change: impl FnOnce(Options<'_>) -> Options<'_>,
    ) -> Outcome {
        let runner = Runner::new(self.store.clone());
        let history = History::in_folder(&self.store.project_folder(self.folder.path()));
        let options = change(Options::new(&runner, &history));
        let outcome = crate::build(graph, goals, &options);
        if !options.dry_run {
            history.save(&self.store, &outcome.visits).unwrap();
        }
        outcome
    }

    /// Deletes all stored files, and keeps the results that name them.
    pub fn lose_all_blobs(&self) {
        let blobs = self.store.folder().join("v1/blobs");
        for folder in std::fs::read_dir(blobs).unwrap() {
            std::fs::remove_dir_all(folder.unwrap().path()).unwrap();
        }
    }
}

/// A node whose key differs from that of nodes with other ids.
pub fn node(id: &str) -> Node {
    Node::without_logic(id, "test").setting("name", id)
}

/// Adds a node whose output `o` is `text`.
pub fn constant(graph: &Graph, node: Node, text: &'static str) -> NodeRef {
    graph.add(node, move |run| run.output_bytes("o", text))
}

/// Adds a node whose output `o` is that of all `inputs`, then its id.
pub fn append(graph: &Graph, id: &str, inputs: &[NodeRef]) -> NodeRef {
    let declare = |node: Node, (index, &input)| node.result_of(format!("input {index}"), input);
    let declared = inputs.iter().enumerate().fold(node(id), declare);
    let inputs = inputs.to_vec();
    graph.add(declared, move |run| {
        let read = inputs.iter().map(|&input| run.read(input, "o"));
        let mut bytes = read.collect::<Result<Vec<_>>>()?.concat();
        bytes.extend(run.id().as_str().bytes());
        run.output_bytes("o", bytes)
    })
}

/// Adds a goal that reads the output `o` of `root`, as a delivery does.
pub fn deliver(graph: &Graph, root: NodeRef) -> (NodeRef, Arc<Mutex<String>>) {
    let delivered = Arc::new(Mutex::default());
    let place = Arc::clone(&delivered);
    let goal = graph.goal("deliver", root, move |finished| {
        *place.lock().unwrap() = String::from_utf8(finished.read(root, "o")?)?;
        Ok(())
    });
    (goal, delivered)
}

pub fn fails(_: &mut Run<'_>) -> Result<()> {
    anyhow::bail!("broken")
}

pub fn with_status(outcome: &Outcome, status: Status) -> Vec<&str> {
    let visits = outcome.visits.iter().filter(|visit| visit.status == status);
    visits.map(|visit| visit.id.as_str()).collect()
}

pub fn ran(outcome: &Outcome) -> Vec<&str> {
    with_status(outcome, Status::Ran)
}

pub fn visit<'a>(outcome: &'a Outcome, id: &str) -> &'a Visit {
    outcome.visits.iter().find(|visit| visit.id.as_str() == id).unwrap()
}

/// A shared cache in memory.
#[derive(Default)]
pub struct Shared {
    records: Mutex<HashMap<CacheKey, Record>>,
    pub blobs: Mutex<HashMap<Blob, Vec<u8>>>,
}

impl Remote for Shared {
    fn record(&self, key: CacheKey) -> Result<Option<Record>> {
        Ok(self.records.lock().unwrap().get(&key).cloned())
    }

    fn download(&self, store: &Store, wanted: &[Blob]) -> Result<()> {
        let blobs = self.blobs.lock().unwrap();
        let mut found = wanted.iter().filter_map(|blob| blobs.get(blob));
        found.try_for_each(|bytes| store.put(bytes).map(drop))
    }

    fn upload(&self, store: &Store, key: CacheKey, record: &Record) {
        let blobs: Vec<_> = record.blobs().map(|blob| (blob, store.read(blob).unwrap())).collect();
        self.blobs.lock().unwrap().extend(blobs);
        self.records.lock().unwrap().insert(key, record.clone());
    }

    fn finish(&self) -> Result<()> {
        Ok(())
    }
}

impl Shared {
    /// A new, empty store in front of this cache.
    pub fn machine(self: &Arc<Self>) -> Bench {
        let bench = Bench::new();
        bench.store.set_remote(self.clone());
        bench
    }
}

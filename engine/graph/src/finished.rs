//! The results that a node, an expansion or a goal may look at.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use mlkiln_cache::{Content, Record, Store, Tree, TreePath};
use mlkiln_exec::Staged;
use serde::de::DeserializeOwned;

use crate::{Input, NodeId, NodeRef, Visit};

/// A result, and the node that really made it.
#[derive(Clone)]
pub(crate) struct Product {
    pub(crate) id: NodeId,
    pub(crate) record: Arc<Record>,
}

/// The results of declared dependencies. Asking for any other is an error.
pub struct Finished {
    store: Store,
    /// Sorted by node.
    products: Vec<(NodeRef, Product)>,
    pub(crate) visits: Vec<Visit>,
}

impl Finished {
    pub(crate) fn new(store: &Store, mut products: Vec<(NodeRef, Product)>) -> Self {
        products.sort_unstable_by_key(|(node, _)| *node);
        products.dedup_by_key(|(node, _)| *node);
        Self { store: store.clone(), products, visits: Vec::new() }
    }

    /// No results, for a node without dependencies.
    pub(crate) fn none(store: &Store) -> Self {
        Self::new(store, Vec::new())
    }

    /// The store that holds the results' blobs.
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// For a [view with visits](crate::Graph::view_with_visits): those of its dependencies, and of
    /// the nodes behind each within the same target, in the order of the graph.
    pub fn visits(&self) -> &[Visit] {
        &self.visits
    }

    /// The whole result of `node`.
    pub fn record(&self, node: NodeRef) -> Result<&Record> {
        Ok(&self.product(node)?.record)
    }

    /// The facts of `node`.
    pub fn facts<T: DeserializeOwned>(&self, node: NodeRef) -> Result<T> {
        self.record(node)?.facts()
    }

    /// The output file `path` of `node`.
    pub fn content(&self, node: NodeRef, path: &str) -> Result<&Content> {
        let product = self.product(node)?;
        product.record.outputs.get(path).with_context(|| no_output(product, path))
    }

    /// The bytes of the output file `path` of `node`.
    pub fn read(&self, node: NodeRef, path: &str) -> Result<Vec<u8>> {
        self.store.read_content(self.content(node, path)?)
    }

    /// The outputs of `node` that are `path` or lie below it, under their own paths.
    pub fn outputs_within(&self, node: NodeRef, path: &TreePath) -> Result<Tree> {
        let product = self.product(node)?;
        let candidates = product.record.outputs.range::<TreePath, _>(path..);
        let within = candidates
            .take_while(|(file, _)| file.as_str().starts_with(path.as_str()))
            .filter(|(file, _)| file.is_within(path.as_str()));
        let tree: Tree = within.map(|(file, content)| (file.clone(), content.clone())).collect();
        ensure!(!tree.is_empty(), no_output(product, path.as_str()));
        Ok(tree)
    }

    /// The bytes of an input file.
    pub fn read_input(&self, input: &Input) -> Result<Vec<u8>> {
        match input {
            Input::Source(source) => source.read(),
            Input::Output(node, path) => self.read(*node, path.as_str()),
        }
    }

    /// An input file, ready for a job's folder.
    pub fn stage(&self, input: &Input) -> Result<Staged<'static>> {
        Ok(match input {
            Input::Source(source) => Staged::Source(source.clone()),
            Input::Output(node, path) => {
                Staged::Stored(self.content(*node, path.as_str())?.clone())
            }
        })
    }

    pub(crate) fn product(&self, node: NodeRef) -> Result<&Product> {
        self.get(node).context("a node read a result that it does not depend on")
    }

    pub(crate) fn get(&self, node: NodeRef) -> Option<&Product> {
        let index = self.products.binary_search_by_key(&node, |(node, _)| *node).ok()?;
        Some(&self.products[index].1)
    }

    pub(crate) fn records(&self) -> impl Iterator<Item = &Record> {
        self.products.iter().map(|(_, product)| &*product.record)
    }
}

fn no_output(product: &Product, path: &str) -> String {
    let some: Vec<_> = product.record.outputs.keys().take(8).map(TreePath::as_str).collect();
    format!("{} has no output `{path}`; it has {}", product.id, some.join(", "))
}

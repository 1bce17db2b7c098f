//! The graph. It only grows, and a node can refer only to earlier ones, so it has no cycles.

use std::sync::Arc;

use anyhow::Result;
use mlkiln_cache::{Digest, Tree};
use parking_lot::RwLock;

use crate::{Finished, Node, NodeId, NodeRef, Run};

type Work = Box<dyn Fn(&mut Run<'_>) -> Result<()> + Send + Sync>;
type Expand = Box<dyn Fn(&Graph, &Finished) -> Result<NodeRef> + Send + Sync>;
type Compose = Box<dyn Fn(&Finished) -> Result<Tree> + Send + Sync>;
type Act = Box<dyn Fn(&Finished) -> Result<()> + Send + Sync>;

pub(crate) enum Vertex {
    Work(Node, Work),
    Deferred { id: NodeId, after: Vec<NodeRef>, seconds: f32, expand: Expand },
    View { id: NodeId, after: Vec<NodeRef>, with_visits: bool, compose: Compose },
    Goal(NodeId, NodeRef, Act),
}

impl Vertex {
    pub(crate) fn id(&self) -> &NodeId {
        match self {
            Self::Work(node, _) => &node.id,
            Self::Deferred { id, .. } | Self::View { id, .. } | Self::Goal(id, ..) => id,
        }
    }

    /// What must finish before anything can be said about it.
    pub(crate) fn dependencies(&self) -> &[NodeRef] {
        match self {
            Self::Work(node, _) => &node.producers,
            Self::Deferred { after, .. } | Self::View { after, .. } => after,
            Self::Goal(_, root, _) => std::slice::from_ref(root),
        }
    }

    /// What must also finish before its work can run.
    pub(crate) fn needs(&self) -> &[NodeRef] {
        match self {
            Self::Work(node, _) => &node.needs,
            _ => &[],
        }
    }

    /// How long it should take, by its own estimate.
    pub(crate) fn seconds(&self) -> f32 {
        match self {
            Self::Work(node, _) => node.estimate.seconds,
            Self::Deferred { seconds, .. } => *seconds,
            Self::View { .. } | Self::Goal(..) => 0.0,
        }
    }
}

/// All that could be built. Only what a build's goals lead to is looked at.
#[derive(Default)]
pub struct Graph {
    vertices: RwLock<Vec<Arc<Vertex>>>,
}

impl Graph {
    /// Adds a node. `work` runs if no cache has its key, and may run again after a retry.
    pub fn add(
        &self,
        node: Node,
        work: impl Fn(&mut Run<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> NodeRef {
        self.push(Vertex::Work(node.with_sorted_settings(), Box::new(work)))
    }

    /// Lets the graph grow while it runs. Once `after` have finished, `expand` may add nodes, and
    /// returns the one that this stands for.
    ///
    /// `expand` runs in every build, no-op ones too, so it should read facts rather than blobs.
    /// `id` is reported only if `expand` fails or is never reached; give it the id of the node
    /// that it will return.
    pub fn then(
        &self,
        id: impl Into<NodeId>,
        after: impl IntoIterator<Item = NodeRef>,
        expand: impl Fn(&Graph, &Finished) -> Result<NodeRef> + Send + Sync + 'static,
    ) -> NodeRef {
        self.then_estimated(id, after, 0.0, expand)
    }

    /// Like [`then`](Self::then), for an `expand` whose nodes should take `seconds` together. A
    /// dry run that cannot expand it yet counts that time.
    pub fn then_estimated(
        &self,
        id: impl Into<NodeId>,
        after: impl IntoIterator<Item = NodeRef>,
        seconds: f32,
        expand: impl Fn(&Graph, &Finished) -> Result<NodeRef> + Send + Sync + 'static,
    ) -> NodeRef {
        let after = after.into_iter().collect();
        self.push(Vertex::Deferred { id: id.into(), after, seconds, expand: Box::new(expand) })
    }

    /// Adds a tree that `compose` picks from the outputs of `first` and `others`. It is no node: it
    /// is not stored, and dependents see `first` as its producer.
    pub fn view(
        &self,
        id: impl Into<NodeId>,
        first: NodeRef,
        others: impl IntoIterator<Item = NodeRef>,
        compose: impl Fn(&Finished) -> Result<Tree> + Send + Sync + 'static,
    ) -> NodeRef {
        let after = std::iter::once(first).chain(others).collect();
        self.push(Vertex::View {
            id: id.into(),
            after,
            with_visits: false,
            compose: Box::new(compose),
        })
    }

    /// Adds a [view](Self::view) of the first of `after` that tells how its sources were made:
    /// `compose` also gets [the visits](Finished::visits) behind all of `after`.
    pub fn view_with_visits(
        &self,
        id: NodeId,
        after: Vec<NodeRef>,
        compose: impl Fn(&Finished) -> Result<Tree> + Send + Sync + 'static,
    ) -> NodeRef {
        self.push(Vertex::View { id, after, with_visits: true, compose: Box::new(compose) })
    }

    /// Adds something to do with the result of `root` in every build, such as delivering it. It is
    /// not cached, and is reported only if it fails.
    pub fn goal(
        &self,
        id: impl Into<NodeId>,
        root: NodeRef,
        act: impl Fn(&Finished) -> Result<()> + Send + Sync + 'static,
    ) -> NodeRef {
        self.push(Vertex::Goal(id.into(), root, Box::new(act)))
    }

    /// Every node so far with its id, in the order of adding.
    pub fn ids(&self) -> Vec<(NodeId, NodeRef)> {
        let vertices = self.vertices.read();
        let nodes = vertices
            .iter()
            .enumerate()
            .filter(|(_, v)| matches!(***v, Vertex::Work(..) | Vertex::Deferred { .. }));
        nodes.map(|(index, vertex)| (vertex.id().clone(), NodeRef(index))).collect()
    }

    /// Calls `found` with each node's id, and with the label and digest of each of its inputs that
    /// no other node makes. These are known without a cache.
    pub fn for_each_source(&self, mut found: impl FnMut(&NodeId, &Arc<str>, Digest)) {
        for vertex in self.vertices.read().iter() {
            if let Vertex::Work(node, _) = &**vertex {
                node.source_digests().for_each(|(label, digest)| found(&node.id, label, digest));
            }
        }
    }

    pub(crate) fn vertex(&self, node: NodeRef) -> Arc<Vertex> {
        self.vertices.read()[node.0].clone()
    }

    fn push(&self, vertex: Vertex) -> NodeRef {
        let mut vertices = self.vertices.write();
        vertices.push(Arc::new(vertex));
        NodeRef(vertices.len() - 1)
    }
}

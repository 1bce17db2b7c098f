//! The outputs that a kind declares for a target.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use mlkiln_cache::{Tree, TreePath};
use mlkiln_graph::{Finished, NodeRef};

use crate::place::MANIFEST;

/// If a node's facts have a table of this name, its entries join the target's
/// [provenance](Planned::provenance). It is for what planning cannot know.
pub const PROVENANCE: &str = "provenance";

/// How the label of a node's input starts if that is a variable of the caller's. Its value may be a
/// secret, so a manifest shows neither its digest nor the node's key.
pub const PASSED_VARIABLE: &str = "passed variable ";

/// What appears in `out/NAME/`.
#[derive(Debug, Default)]
pub struct Planned {
    pub(crate) parts: Vec<Delivered>,
    pub(crate) checks: Vec<NodeRef>,
    pub(crate) least_size: u64,
    pub(crate) pieces_after: Option<NodeRef>,
    pub(crate) provenance: serde_json::Map<String, serde_json::Value>,
}

/// Outputs of one node that are among a target's.
#[derive(Debug)]
pub(crate) enum Delivered {
    /// All of a node's outputs, and their paths if they are known beforehand.
    All(NodeRef, Option<Vec<TreePath>>),
    /// The file or folder `from`, under the path `to`.
    One { to: TreePath, node: NodeRef, from: TreePath },
}

impl Planned {
    /// No outputs yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Delivers the file or folder `from` among the outputs of `node` as `to`. The first one added
    /// is the target's main output.
    pub fn add(mut self, to: &str, node: NodeRef, from: &str) -> Result<Self> {
        self.parts.push(Delivered::One {
            to: TreePath::new(to)?,
            node,
            from: TreePath::new(from)?,
        });
        Ok(self)
    }

    /// Delivers all outputs of `node` under their own paths. Give those as `known` if you can, so
    /// that a dependent's mistake is found before anything runs.
    pub fn add_all(mut self, node: NodeRef, known: Option<Vec<TreePath>>) -> Self {
        self.parts.push(Delivered::All(node, known));
        self
    }

    /// Delivers nothing unless `check` has succeeded too.
    pub fn after(mut self, check: NodeRef) -> Self {
        self.checks.push(check);
        self
    }

    /// Says that the outputs take at least so many bytes, so that a build with no room for them
    /// does not start.
    pub fn at_least(self, bytes: u64) -> Self {
        Self { least_size: bytes, ..self }
    }

    /// Says that the target's nodes are not all known while planning: the rest are added to the
    /// graph by the time that `node`, a [`Graph::then`](mlkiln_graph::Graph::then), has finished.
    /// `node` must do no more than is needed to know them.
    pub fn pieces_after(self, node: NodeRef) -> Self {
        Self { pieces_after: Some(node), ..self }
    }

    /// Adds to the manifest what the nodes' digests do not tell a person, such as a model's
    /// `revision` or the `toolchain`'s version.
    pub fn provenance(mut self, name: &str, value: impl Into<serde_json::Value>) -> Self {
        self.provenance.insert(name.to_owned(), value.into());
        self
    }

    /// The files and folders that will be delivered, if they are all known.
    pub(crate) fn promised(&self) -> Option<Vec<TreePath>> {
        let mut paths = Vec::new();
        for part in &self.parts {
            match part {
                Delivered::All(_, known) => paths.extend_from_slice(known.as_ref()?),
                Delivered::One { to, .. } => paths.push(to.clone()),
            }
        }
        Some(paths)
    }
}

impl Delivered {
    pub(crate) fn node(&self) -> NodeRef {
        match self {
            Self::All(node, _) | Self::One { node, .. } => *node,
        }
    }
}

/// The tree that `parts` make.
pub(crate) fn compose(parts: &[Delivered], finished: &Finished) -> Result<Tree> {
    let mut tree = Tree::new();
    for part in parts {
        let files = match part {
            Delivered::All(node, _) => finished.record(*node)?.outputs.clone(),
            Delivered::One { to, node, from } => {
                let moved = |path: &TreePath| {
                    TreePath::new(format!("{to}{}", &path.as_str()[from.as_str().len()..]))
                };
                let files = finished.outputs_within(*node, from)?.into_iter();
                files.map(|(path, content)| Ok((moved(&path)?, content))).collect::<Result<_>>()?
            }
        };
        for (path, content) in files {
            ensure!(!tree.contains_key(&path), "two outputs would be delivered to `{path}`");
            tree.insert(path, content);
        }
    }
    Ok(tree)
}

/// A path that is named twice, that holds another, or that the manifest takes.
pub(crate) fn clashing_output(paths: &[TreePath]) -> Option<&str> {
    if let [only] = paths {
        return only.is_within(MANIFEST).then_some(only.as_str());
    }
    let mut seen = BTreeSet::from([MANIFEST]);
    let twice = paths.iter().map(TreePath::as_str).find(|path| !seen.insert(path));
    twice.or_else(|| {
        paths.iter().find(|path| path.folders().any(|f| seen.contains(f))).map(TreePath::as_str)
    })
}

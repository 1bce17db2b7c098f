//! What a kind of target gives to mlkiln.

use anyhow::{Result, ensure};
use mlkiln_cache::{Tree, TreePath};
use mlkiln_graph::{Finished, NodeRef};

use crate::commands::Commands;
use crate::{Planner, Setting, Settings, Type};

/// The file in each output folder that says how the outputs were made.
pub const MANIFEST: &str = "mlkiln-manifest.json";

/// Keys that every kind has.
pub(crate) const COMMON_KEYS: &[Setting] =
    &[Setting::new("timeout", Type::Duration, "How long the commands of each node may take.")];

/// A kind of target, such as `llm` in `[llm.NAME]`.
#[derive(Debug)]
pub struct Kind {
    /// The name in Build.toml.
    pub name: &'static str,
    /// One sentence.
    pub about: &'static str,
    /// Its keys, besides `timeout`, `variant` and `matrix`.
    pub keys: &'static [Setting],
    /// Adds a target's nodes to the graph, and says which outputs are the target's. It checks all
    /// that can be checked, and runs in every build, so it must be quick when nothing has changed.
    /// Each node's id starts with [`Settings::name`].
    pub plan: fn(&Planner, &Settings) -> Result<Planned>,
    /// Its part of commands such as `run` and `verify`.
    pub commands: Commands,
}

/// What appears in `out/NAME/`.
#[derive(Debug, Default)]
pub struct Planned {
    pub(crate) parts: Vec<Part>,
    pub(crate) checks: Vec<NodeRef>,
    pub(crate) least_size: u64,
    pub(crate) pieces_after: Option<NodeRef>,
    pub(crate) provenance: serde_json::Map<String, serde_json::Value>,
}

#[derive(Debug)]
pub(crate) enum Part {
    /// All of a node's outputs, and their paths if they are known beforehand.
    All(NodeRef, Option<Vec<TreePath>>),
    One {
        to: TreePath,
        node: NodeRef,
        from: TreePath,
    },
}

impl Planned {
    /// No outputs yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Delivers the file or folder `from` among the outputs of `node` as `to`. The first one added
    /// is the target's main output.
    pub fn add(mut self, to: &str, node: NodeRef, from: &str) -> Result<Self> {
        self.parts.push(Part::One { to: TreePath::new(to)?, node, from: TreePath::new(from)? });
        Ok(self)
    }

    /// Delivers all outputs of `node` under their own paths. Give those as `known` if you can, so
    /// that a dependent's mistake is found before anything runs.
    pub fn add_all(mut self, node: NodeRef, known: Option<Vec<TreePath>>) -> Self {
        self.parts.push(Part::All(node, known));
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
        let paths = self.parts.iter().map(|part| match part {
            Part::All(_, known) => known.clone(),
            Part::One { to, .. } => Some(vec![to.clone()]),
        });
        Some(paths.collect::<Option<Vec<_>>>()?.concat())
    }
}

impl Part {
    pub(crate) fn node(&self) -> NodeRef {
        match self {
            Self::All(node, _) | Self::One { node, .. } => *node,
        }
    }
}

/// The tree that `parts` make.
pub(crate) fn compose(parts: &[Part], finished: &Finished) -> Result<Tree> {
    let mut tree = Tree::new();
    for part in parts {
        let files = match part {
            Part::All(node, _) => finished.record(*node)?.outputs.clone(),
            Part::One { to, node, from } => {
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

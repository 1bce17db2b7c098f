//! Outputs of other targets, at the paths where a task sees them.

use std::ops::Bound;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use mlkiln_cache::{Content, Tree, TreePath};
use mlkiln_graph::{Graph, NodeRef};
use mlkiln_plan::MANIFEST;

use crate::pattern::Pattern;

/// A path in the project that leads into a target's folder.
#[derive(Clone)]
pub(crate) struct Mount {
    /// The path in the project, and so in the task's folder.
    pub(crate) at: TreePath,
    /// The target's index.
    pub(crate) target: usize,
    /// The file or folder among its outputs. `None` is all of them.
    pub(crate) inside: Option<TreePath>,
}

/// What one input of a task takes from other targets.
pub(crate) struct Selection {
    pub(crate) mounts: Vec<Mount>,
    pub(crate) pattern: Option<Arc<Pattern>>,
    /// Whether the input also has files of the user's, so that no output need match.
    pub(crate) has_own_files: bool,
}

impl Selection {
    /// Adds the selected outputs to the graph as one tree. `roots` has a node for each mount.
    pub(crate) fn view(
        self,
        graph: &Graph,
        task: &str,
        written: &str,
        roots: Vec<NodeRef>,
    ) -> Result<NodeRef> {
        let first = *roots.first().context("no other target matches")?;
        let others = roots[1..].to_vec();
        let written = written.to_owned();
        Ok(graph.view(task, first, others, move |finished| {
            let mut tree = Tree::new();
            for (mount, root) in self.mounts.iter().zip(&roots) {
                let mut is_empty = true;
                for (path, content) in mount.files(&finished.record(*root)?.outputs, self.start()) {
                    is_empty = false;
                    if self.pattern.as_ref().is_none_or(|pattern| pattern.matches(&path)) {
                        tree.insert(TreePath::new(path)?, content.clone());
                    }
                }
                let is_missing = is_empty && mount.inside.is_some() && self.pattern.is_none();
                ensure!(!is_missing, "no output matches the input `{}`", mount.at);
            }
            let needs_match = self.pattern.is_some() && !self.has_own_files;
            ensure!(!needs_match || !tree.is_empty(), "no output matches the input `{written}`");
            Ok(tree)
        }))
    }

    /// Whether it takes the manifest of the target that `mount` leads to.
    pub(crate) fn takes_manifest(&self, mount: &Mount) -> bool {
        let matches = |pattern: &Arc<Pattern>| pattern.matches(&format!("{}/{MANIFEST}", mount.at));
        match &mount.inside {
            Some(inside) => inside.as_str() == MANIFEST,
            None => self.pattern.as_ref().is_none_or(matches),
        }
    }

    /// The text that every selected path starts with.
    fn start(&self) -> &str {
        self.pattern.as_ref().map_or("", |pattern| pattern.literal_start())
    }
}

impl Mount {
    /// The files of `outputs` that it leads to, under their paths in the project. If `start` lies
    /// below it, no file is looked at whose path does not start so.
    pub(crate) fn files<'a>(
        &'a self,
        outputs: &'a Tree,
        start: &str,
    ) -> impl Iterator<Item = (String, &'a Content)> + use<'a> {
        let file = self.inside.as_ref().and_then(|inside| outputs.get(inside));
        let folder = self.inside.as_ref().map(|inside| format!("{inside}/")).unwrap_or_default();
        let below = start.strip_prefix(self.at.as_str()).and_then(|rest| rest.strip_prefix('/'));
        let start = format!("{folder}{}", below.unwrap_or_default());
        let from_start = outputs.range::<str, _>((Bound::Included(&*start), Bound::Unbounded));
        let within = from_start.take_while(move |(path, _)| path.as_str().starts_with(&start)).map(
            move |(path, content)| {
                (format!("{}/{}", self.at, &path.as_str()[folder.len()..]), content)
            },
        );
        file.map(|content| (self.at.to_string(), content)).into_iter().chain(within)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_outputs_that_can_match_are_looked_at() {
        let path = |text: &str| TreePath::new(text).unwrap();
        let outputs: Tree =
            (0..1000).map(|n| (path(&format!("d/{n}.txt")), Content::folder())).collect();
        let seen = |inside: &str, start: &str| -> Vec<String> {
            let mount = Mount { at: path("link"), target: 0, inside: Some(path(inside)) };
            mount.files(&outputs, start).map(|(path, _)| path).collect()
        };
        assert_eq!(seen("d/7.txt", ""), ["link"]);
        assert_eq!(seen("d", "link/7."), ["link/7.txt"]);
        assert_eq!(seen("d", "li").len(), 1000);
    }
}

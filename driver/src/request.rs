//! What a word on the command line asks for: a target, a piece of one, or a single node.

use std::collections::HashSet;

use anyhow::{Result, bail};
use mlkiln_cache::{Tree, TreePath};
use mlkiln_graph::{NodeId, NodeRef};
use mlkiln_plan::Problem;

use crate::delivery::folder_of_piece;
use crate::project::Project;

/// Something to build and deliver.
pub struct Request {
    /// The target's name, or the node's id.
    pub name: String,
    /// The index of the target.
    pub target: usize,
    /// The place in the graph whose outputs are delivered.
    pub root: NodeRef,
    /// The folder that they are delivered to, below `out/`.
    pub folder: String,
}

impl Request {
    /// The targets that must be planned for `words`.
    pub fn targets(project: &Project, words: &[String]) -> Result<Vec<usize>> {
        let names: Vec<_> = words.iter().map(|word| split(word).0).collect();
        Ok(project.planner.file().select_to_build(&names)?)
    }

    /// The targets of which `words` name a piece or a node.
    pub fn targets_of_pieces(project: &Project, words: &[String]) -> Result<Vec<usize>> {
        let pieces: Vec<_> =
            words.iter().filter(|word| !split(word).1.is_empty()).cloned().collect();
        if pieces.is_empty() { Ok(Vec::new()) } else { Self::targets(project, &pieces) }
    }

    /// The requests in `words`, but for those whose target could not be planned.
    pub fn all(project: &Project, words: &[String]) -> Result<Vec<Self>> {
        Self::all_except(project, words, &[])
    }

    /// The requests in `words`, but for those whose target could not be planned or is `left_out`.
    pub(crate) fn all_except(
        project: &Project,
        words: &[String],
        left_out: &[usize],
    ) -> Result<Vec<Self>> {
        let file = project.planner.file();
        let plan_of = |at| project.planner.plan_of(at).filter(|_| !left_out.contains(&at));
        let (whole, pieces): (Vec<_>, Vec<_>) =
            words.iter().map(|word| split(word)).partition(|(_, rest)| rest.is_empty());
        let mut requests = Vec::new();
        if pieces.is_empty() || !whole.is_empty() {
            let names: Vec<_> = whole.iter().map(|(name, _)| *name).collect();
            for target in file.select_to_build(&names)? {
                let Some(plan) = plan_of(target) else { continue };
                let name = project.name_of(target).to_owned();
                requests.push(Self { folder: name.clone(), name, target, root: plan.root });
            }
        }
        let mut folders = HashSet::new();
        for (name, rest) in pieces {
            for target in
                file.select_to_build(&[name])?.into_iter().filter(|&at| plan_of(at).is_some())
            {
                let request = Self::piece(project, target, rest)?;
                if folders.insert(request.folder.clone()) {
                    requests.push(request);
                }
            }
        }
        Ok(requests)
    }

    /// Whether this asks for one node, and not for a whole target.
    pub fn is_piece(&self) -> bool {
        self.folder != self.name
    }

    /// The request for one node of `target`. `rest` is `/PIECE:STEP`, `:STEP`, or `/PIECE` for that
    /// piece's last step.
    fn piece(project: &Project, target: usize, rest: &str) -> Result<Self> {
        let name = project.name_of(target);
        let wanted = format!("{name}{rest}");
        let graph = project.planner.graph();
        let mut ids = graph.ids();
        ids.retain(|(id, _)| id.target() == name);
        let matches = |id: &NodeId| {
            let step = id.as_str().strip_prefix(&wanted);
            step.is_some_and(|step| step.is_empty() || step.starts_with(':'))
        };
        let Some((id, node)) = ids.iter().rfind(|(id, _)| matches(id)).cloned() else {
            let problem = Problem::new(format_args!("there is no node `{wanted}`"));
            bail!(problem.suggest(&wanted, ids.iter().map(|(id, _)| id.as_str())));
        };
        let request_name = id.to_string();
        let folder = folder_of_piece(&id);
        let root = graph.view(id.clone(), node, [], move |finished| {
            named_after_piece(&id, &finished.record(node)?.outputs)
        });
        Ok(Self { name: request_name, target, root, folder })
    }
}

/// A node's outputs, with the main one called `PIECE.STEP`. An output is the main one if no other
/// has the step as its extension.
fn named_after_piece(id: &NodeId, outputs: &Tree) -> Result<Tree> {
    let piece = id.piece().unwrap_or(id.target());
    let step = id.step().unwrap_or_default();
    let has_step = |path: &&TreePath| {
        path.as_str().rsplit_once('.').is_some_and(|(_, extension)| extension == step)
    };
    let mut renamed = outputs.clone();
    if let [main] = outputs.keys().filter(has_step).collect::<Vec<_>>()[..] {
        renamed.remove(main);
        renamed.insert(TreePath::new(format!("{piece}.{step}"))?, outputs[main].clone());
    }
    Ok(renamed)
}

/// A word as its target and the rest.
fn split(word: &str) -> (&str, &str) {
    let word = word.trim_end_matches('/');
    word.split_at(word.find(['/', ':']).unwrap_or(word.len()))
}

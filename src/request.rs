//! What a word on the command line asks for: a target, a piece of one, or a single node.

use std::path::Path;

use anyhow::{Result, bail};
use mlkiln_cache::{Content, Tree, TreePath};
use mlkiln_graph::{NodeId, NodeRef};
use mlkiln_plan::{MANIFEST, Problem};

use crate::deliver::{Deliveries, remove_listed};
use crate::execution::Built;
use crate::manifest;
use crate::project::Project;

/// The folder within a target's for nodes that are built alone.
const PIECES: &str = "pieces";

/// Something to build and deliver.
pub struct Request {
    /// The target's name, or the node's id.
    pub name: String,
    /// The index of the target.
    pub target: usize,
    pub root: NodeRef,
    /// Where it goes, below `out/`.
    pub folder: String,
}

impl Request {
    /// The targets that must be planned for `words`.
    pub fn targets(project: &Project, words: &[String]) -> Result<Vec<usize>> {
        let names: Vec<_> = words.iter().map(|word| split(word).0).collect();
        Ok(project.planner.file().select(&names)?)
    }

    /// The requests in `words`, but for those whose target could not be planned.
    pub fn all(project: &Project, words: &[String]) -> Result<Vec<Self>> {
        let (whole, parts): (Vec<_>, Vec<_>) =
            words.iter().map(|word| split(word)).partition(|(_, rest)| rest.is_empty());
        let mut requests = Vec::new();
        if parts.is_empty() || !whole.is_empty() {
            let names: Vec<_> = whole.iter().map(|(name, _)| *name).collect();
            requests.extend(project.planner.file().select(&names)?.into_iter().filter_map(
                |target| {
                    let (name, root) =
                        (project.name_of(target).to_owned(), project.planner.plan_of(target)?.root);
                    Some(Self { folder: name.clone(), name, target, root })
                },
            ));
        }
        for (name, rest) in parts {
            for target in project.planner.file().select(&[name])? {
                if project.planner.plan_of(target).is_some() {
                    requests.push(Self::part(project, target, rest)?);
                }
            }
        }
        Ok(requests)
    }

    /// `rest` is `/PIECE:STEP`, `:STEP`, or `/PIECE` for that piece's last step.
    fn part(project: &Project, target: usize, rest: &str) -> Result<Self> {
        let (name, graph) = (project.name_of(target), project.planner.graph());
        let (wanted, mut ids) = (format!("{name}{rest}"), graph.ids());
        ids.retain(|(id, _)| id.target() == name);
        let matches = |id: &NodeId| {
            id.as_str().strip_prefix(&wanted).is_some_and(|s| s.is_empty() || s.starts_with(':'))
        };
        let Some((id, node)) = ids.iter().rfind(|(id, _)| matches(id)).cloned() else {
            let problem = Problem::new(format_args!("there is no node `{wanted}`"));
            bail!(problem.suggest(&wanted, ids.iter().map(|(id, _)| id.as_str())));
        };
        let (piece, step) =
            (id.piece().unwrap_or(name).to_owned(), id.step().unwrap_or_default().to_owned());
        let folder = format!("{name}/{PIECES}/{piece}/{step}");
        let root = graph.view(id.clone(), node, [], move |finished| {
            let outputs = &finished.record(node)?.outputs;
            let is_main = |path: &TreePath| {
                path.as_str().rsplit_once('.').is_some_and(|(_, end)| end == step)
            };
            let only_main = outputs.keys().filter(|path| is_main(path)).count() == 1;
            let named = |path: &TreePath| match only_main && is_main(path) {
                true => TreePath::new(format!("{piece}.{step}")),
                false => Ok(path.clone()),
            };
            outputs
                .iter()
                .map(|(path, content)| Ok((named(path)?, content.clone())))
                .collect::<Result<Tree>>()
        });
        Ok(Self { name: id.to_string(), target, root, folder })
    }
}

/// Removes the pieces that earlier builds left in a target's folder, if this build has delivered that
/// target and made other pieces, or none.
pub fn remove_stale_pieces(
    out: &Path,
    deliveries: &Deliveries,
    requests: &[Request],
    built: &Built,
) -> Result<()> {
    let marker = format!("/{PIECES}/");
    for (folder, delivered) in deliveries.earlier() {
        let Some((target, _)) = folder.split_once(&marker) else { continue };
        if !built.targets.get(target).is_some_and(|report| report.ok)
            || requests.iter().any(|request| request.folder == folder)
        {
            continue;
        }
        let visits = built.visits.iter().filter(|visit| visit.id.target() == target);
        let records = visits.filter_map(|visit| visit.record.as_ref());
        let current = records.flat_map(|record| record.outputs.values()).map(Content::digest);
        if !delivered.is_made_of(&current.collect()) {
            let listed = manifest::files_listed_in(&out.join(folder));
            let names = listed.iter().map(TreePath::as_str).chain([MANIFEST]);
            let paths = names.map(|name| TreePath::new(format!("{folder}/{name}")));
            remove_listed(out, &paths.collect::<Result<Vec<_>>>()?)?;
        }
    }
    Ok(())
}

/// A word as its target and the rest.
fn split(word: &str) -> (&str, &str) {
    let word = word.trim_end_matches('/');
    word.split_at(word.find(['/', ':']).unwrap_or(word.len()))
}

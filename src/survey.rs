//! What the commands that only look have in common: naming nodes, and saying what is not known.

use anyhow::{Result, bail};
use mlkiln_graph::NodeId;
use mlkiln_plan::Problem;

/// Says of each of `targets` that its pieces are not known. It goes to standard error, so that the
/// answer stays fit for another program.
pub fn note_unknown_pieces(targets: &[String]) {
    for target in targets {
        mlkiln_exec::status(
            "Note",
            format_args!(
                "the pieces of `{target}` are not known yet; its first build works them out"
            ),
        );
    }
}

/// The target in a word that names a target, a piece or a node.
pub fn target_of(word: &str) -> String {
    NodeId::from(word).target().to_owned()
}

/// The ids among `known` that `word` names: one node, a piece's, a target's, or a family's.
pub fn matching<'a>(
    word: &str,
    known: impl IntoIterator<Item = &'a NodeId>,
) -> Result<Vec<&'a NodeId>> {
    let mut known: Vec<_> = known.into_iter().collect();
    known.sort_by_cached_key(|id| crate::fold::natural_order(id.as_str()));
    known.dedup();
    for boundary in [&['/', ':'][..], &['.']] {
        let names = |id: &&NodeId| {
            id.as_str()
                .strip_prefix(word)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with(boundary))
        };
        let found: Vec<_> = known.iter().copied().filter(names).collect();
        if !found.is_empty() {
            return Ok(found);
        }
    }
    let problem = Problem::new(format_args!("no node `{word}` is known in this project"));
    bail!(problem.help("build it first").suggest(word, known.iter().map(|id| id.as_str())))
}

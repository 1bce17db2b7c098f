//! The node that joins the bmodels of pieces into one.

use anyhow::{Result, ensure};
use mlkiln_cache::{Digest, TreePath};
use mlkiln_graph::{Graph, Input, Node, NodeRef};

use crate::bmodel;
use crate::paths::BMODEL;

/// The factor by which a combined bmodel may exceed its pieces with weights of their own, as in
/// `llm_convert.py`.
const SIZE_ALLOWANCE: f64 = 1.2;

/// One of the bmodels to combine.
#[derive(Clone, Debug)]
pub struct CombineInput {
    /// The label of this input in explanations, as in "NAME changed".
    pub name: String,
    /// A node with the output [`BMODEL`], stored by this crate.
    pub node: NodeRef,
    /// Whether its size counts towards the expected size of the whole. False if another input holds
    /// the same weights, so that this one should add next to nothing.
    pub counts: bool,
}

/// Adds the node `id`, whose output [`BMODEL`] has the nets of all `parts`, those with weights of
/// their own first.
///
/// It reads only their tables, so it takes milliseconds for a model of any size. Like
/// `llm_convert.py` it fails if the parts that should share weights turn out not to.
pub fn combine(graph: &Graph, id: impl Into<String>, parts: Vec<CombineInput>) -> Result<NodeRef> {
    combine_checked(graph, id, parts, Digest::of(""), |_| Ok(()))
}

/// Like [`combine`], but the node also fails if `check` refuses the nets. `identity` stands for
/// `check` in the key.
pub fn combine_checked(
    graph: &Graph,
    id: impl Into<String>,
    mut parts: Vec<CombineInput>,
    identity: Digest,
    check: impl Fn(&[bmodel::Net]) -> Result<()> + Send + Sync + 'static,
) -> Result<NodeRef> {
    parts.sort_by_key(|part| !part.counts);
    let counted = parts.iter().filter(|part| part.counts).count();
    let mut node = Node::new(id.into(), "tpu combine", crate::logic::COMBINE)
        .setting("pieces with weights of their own", counted)
        .digest("the expected nets", identity);
    for part in &parts {
        node = node.input(part.name.clone(), &Input::Output(part.node, TreePath::new(BMODEL)?));
    }
    Ok(graph.add(node, move |run| {
        let finished = run.finished();
        let contents = parts
            .iter()
            .map(|part| finished.content(part.node, BMODEL))
            .collect::<Result<Vec<_>>>()?;
        run.store()
            .prefetch(contents.iter().filter_map(|content| content.sections.first().copied()))?;
        let tables = contents
            .iter()
            .map(|content| bmodel::edit(run.store(), content))
            .collect::<Result<_>>()?;
        let combined = bmodel::save(run.store(), mlkiln_bmodel::combine(tables)?)?;
        let size = combined.size();
        let expected = contents[..counted].iter().map(|content| content.size()).sum::<u64>();
        ensure!(
            size as f64 <= expected as f64 * SIZE_ALLOWANCE,
            "the combined bmodel would have {size} bytes, but its pieces account for {expected}: \
             pieces that should share their weights do not, so it might not fit the device"
        );
        check(&bmodel::load(run.store(), &combined)?.nets())?;
        run.output(BMODEL, combined)
    }))
}

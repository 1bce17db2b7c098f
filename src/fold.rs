//! Repeated layers as one line: `block_0` to `block_29` become `block_{0..29}`.

use std::collections::HashMap;
use std::hash::Hash;

use mlkiln_graph::NodeId;

/// Fewer like nodes than this are listed one by one.
const WORTH_FOLDING: usize = 3;

/// Items that differ only in their layer.
pub struct Fold<T> {
    /// The items' ids as one, such as `m/block_{0..29}:mlir`.
    pub label: String,
    pub items: Vec<T>,
}

/// An id as the text before its layer number, that number, and the text after it. The layer number
/// is the first number in the id's piece.
fn around_layer(id: &NodeId) -> Option<(&str, u32, &str)> {
    let start = id.target().len() + 1 + id.piece()?.find(|c: char| c.is_ascii_digit())?;
    let (before, rest) = id.as_str().split_at(start);
    let (digits, after) =
        rest.split_at(rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(rest.len()));
    Some((before, digits.parse().ok()?, after))
}

/// Whether the node belongs to a numbered layer, and so may be folded with others.
pub fn has_layer(id: &NodeId) -> bool {
    around_layer(id).is_some()
}

/// `text` with the layer number of `id` replaced, so that like nodes' reasons compare equal.
pub fn without_layer(id: &NodeId, text: &str) -> String {
    let Some((_, layer, _)) = around_layer(id) else { return text.to_owned() };
    // As in a tensor's name, `layers.3.mlp`, and in a node's id, `block_3:mlir`.
    let surroundings = [(".", "."), ("_", ":")];
    surroundings.iter().fold(text.to_owned(), |text, (a, b)| {
        text.replace(&format!("{a}{layer}{b}"), &format!("{a}N{b}"))
    })
}

/// Groups the items whose ids differ only in the layer and whose `likeness` is equal, in the order
/// of each group's first item.
pub fn fold<'a, T, L: Eq + Hash>(
    items: impl IntoIterator<Item = (&'a NodeId, T)>,
    likeness: impl Fn(&T) -> L,
) -> Vec<Fold<T>> {
    let mut groups = Vec::<Vec<_>>::new();
    let mut places = HashMap::new();
    for (id, item) in items {
        let like = around_layer(id).map(|(before, _, after)| (before, after, likeness(&item)));
        let place = like.map_or(groups.len(), |like| *places.entry(like).or_insert(groups.len()));
        groups.resize_with(groups.len().max(place + 1), Vec::new);
        groups[place].push((id, item));
    }
    let mut folds = Vec::new();
    for group in groups {
        match around_layer(group[0].0).filter(|_| group.len() >= WORTH_FOLDING) {
            Some((before, _, after)) => {
                let layers = group.iter().filter_map(|(id, _)| Some(around_layer(id)?.1)).collect();
                let label = format!("{before}{{{}}}{after}", ranges(layers));
                folds
                    .push(Fold { label, items: group.into_iter().map(|(_, item)| item).collect() });
            }
            None => folds.extend(
                group
                    .into_iter()
                    .map(|(id, item)| Fold { label: id.to_string(), items: vec![item] }),
            ),
        }
    }
    folds
}

/// `[0, 1, 2, 4]` as `0..2,4`.
fn ranges(mut numbers: Vec<u32>) -> String {
    numbers.sort_unstable();
    let text = |run: &[u32]| match run {
        [first, .., last] => format!("{first}..{last}"),
        _ => run[0].to_string(),
    };
    numbers.chunk_by(|a, b| b - a <= 1).map(text).collect::<Vec<_>>().join(",")
}

/// A sort key that puts `block_2` before `block_10`.
pub fn natural_order(text: &str) -> Vec<(usize, String)> {
    let parts = text.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    parts
        .map(|part| {
            (
                if part[0].is_ascii_digit() { part.len() } else { 0 },
                String::from_utf8_lossy(part).into(),
            )
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn like_layers_fold_and_others_stay() {
        let names = [
            "q2/block_0:mlir",
            "q2/block_1:mlir",
            "q2/block_2:mlir",
            "q2/block_3:mlir",
            "q2/block_4:mlir",
            "q2:combine",
        ];
        let ids = names.map(NodeId::from);
        let folds = fold(ids.iter().map(|id| (id, id.piece() == Some("block_3"))), |&odd| odd);
        let labels: Vec<_> = folds.iter().map(|fold| fold.label.as_str()).collect();
        assert_eq!(labels, ["q2/block_{0..2,4}:mlir", "q2/block_3:mlir", "q2:combine"]);
    }
}

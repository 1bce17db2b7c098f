//! Causal attention, within windows or after the tokens that a net has seen.

use std::collections::HashMap;
use std::ops::Range;

use crate::product::{View, cut, from_tiles, multiply};
use crate::program::ValueId;
use crate::rows::Rows;
use crate::simd::{exponentiate, largest};

/// How many queries are scored at a time. Later keys than the last one's are not looked at.
const QUERIES_PER_TILE: usize = 128;

/// The KV cache of one net: the keys and values of the tokens that it has read.
#[derive(Clone, Debug, Default)]
pub struct History {
    pub(crate) tokens: usize,
    /// By the result of the step that attends to them.
    keys_and_values: HashMap<ValueId, [Rows; 2]>,
}

impl History {
    /// Adds `new` keys and values to those of `step`, and gives them all.
    pub(crate) fn extend(&mut self, step: ValueId, new: [&Rows; 2]) -> [&Rows; 2] {
        let empty = || new.map(|rows| Rows::zeros(0, rows.width));
        let known = self.keys_and_values.entry(step).or_insert_with(empty);
        known.iter_mut().zip(new).for_each(|(known, new)| known.values.extend(&new.values));
        known.each_ref()
    }
}

/// Lets each query attend to its own token and the earlier ones of its window.
///
/// `windows` are the rows of `queries`, in order. With one window, `keys` and `values` may start with
/// the rows of earlier tokens. Neighbouring query heads share a head of keys and values.
pub(crate) fn attend(
    queries: &Rows,
    [keys, values]: [&Rows; 2],
    windows: &[Range<usize>],
    head_dim: usize,
    scale: f32,
) -> Rows {
    let earlier = keys.count() - queries.count();
    let sharing = queries.width / keys.width;
    let bands = windows.iter().flat_map(|window| cut(window.clone(), QUERIES_PER_TILE));
    from_tiles(&bands.collect::<Vec<_>>(), queries.width, head_dim, |tokens, head| {
        let window = &windows[windows.partition_point(|window| window.end <= tokens.start)];
        let visible = window.start..earlier + tokens.end;
        let shared = head.start / head_dim / sharing * head_dim;
        let [keys, values] =
            [keys, values].map(|rows| View::of(rows, visible.clone(), shared..shared + head_dim));

        let mut scores = multiply(View::of(queries, tokens.clone(), head), keys, true, scale);
        let mut sums = Vec::with_capacity(tokens.len());
        for (row, token) in scores.values.chunks_mut(visible.len()).zip(tokens.clone()) {
            let (seen, later) = row.split_at_mut(earlier + token + 1 - window.start);
            let shift = largest(seen);
            sums.push(exponentiate(seen, shift));
            later.fill(0.0);
        }
        let scores = View::of(&scores, 0..tokens.len(), 0..visible.len());
        let mut mixed = multiply(scores, values, false, 1.0);
        for (row, sum) in mixed.values.chunks_mut(head_dim).zip(sums) {
            row.iter_mut().for_each(|value| *value /= sum);
        }
        mixed
    })
}

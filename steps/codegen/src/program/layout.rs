//! Keeping a tensor in the order in which it lies in memory.
//!
//! A convolution gives its result with the channels last, under a transpose to the order that the
//! module asks for. An operation that works in the stored order moves that transpose to its own
//! result, where the next convolution's cancels it. So no layer copies a tensor to reorder it.

use std::cmp::Reverse;
use std::ops::Range;

use mlkiln_stablehlo::Type;

use super::builder::Builder;
use super::value::{Indexing, Op, Value, ValueId};

impl Builder {
    /// The dimensions of a transposed tensor in the order in which they lie in memory.
    pub fn stored_order(&self, id: ValueId) -> Option<Vec<usize>> {
        let Value { op: Op::View(view), operands, ty, .. } = &self.program[id] else { return None };
        let steps = view.walk(ty.rank(), &self.ty(operands[0]).shape).steps;
        let (mut order, mut moving): (Vec<_>, Vec<_>) =
            (0..ty.rank()).partition(|&d| ty.shape[d] == 1);
        if !self.keeps_order || moving.iter().any(|&along| steps[along] <= 0) {
            return None;
        }
        moving.sort_by_key(|&along| Reverse(steps[along]));
        order.extend(&moving);
        (!moving.is_sorted()).then_some(order)
    }

    /// The [stored order](Self::stored_order), or else the tensor's own.
    pub fn order_in_memory(&self, id: ValueId) -> Vec<usize> {
        self.stored_order(id).unwrap_or_else(|| (0..self.ty(id).rank()).collect())
    }

    /// Reshapes each run of dimensions that is split or merged where it lies.
    pub fn reshape(&mut self, id: ValueId, shape: &[usize]) -> ValueId {
        let Some(stored) = self.stored_order(id).filter(|_| self.ty(id).shape != shape) else {
            return self.reshape_row_major(id, shape);
        };
        let old = self.shape(id);
        let mut runs = matching_runs(&old, shape);
        runs.sort_by_key(|(run, _)| stored.iter().rposition(|d| run.contains(d) && old[*d] > 1));
        let before: Vec<_> = runs.iter().flat_map(|(run, _)| run.clone()).collect();
        let after: Vec<_> = runs.iter().flat_map(|(_, run)| run.clone()).collect();
        let id = self.transpose(id, &before);
        let id = self.reshape_row_major(id, &Vec::from_iter(after.iter().map(|&d| shape[d])));
        self.untranspose(id, &after)
    }

    /// Joins `parts` in the order of the largest.
    pub fn concatenate(&mut self, parts: &[ValueId], dimension: usize, ty: Type) -> ValueId {
        let largest = parts.iter().max_by_key(|&&part| self.ty(part).count());
        let Some(order) = largest.and_then(|&part| self.stored_order(part)) else {
            return self.concatenate_row_major(parts, dimension, ty);
        };
        let parts: Vec<_> = parts.iter().map(|&part| self.transpose(part, &order)).collect();
        let joined =
            self.concatenate_row_major(&parts, place(&order, dimension), reordered(&ty, &order));
        self.untranspose(joined, &order)
    }

    /// Adds an [`Op::Gather`] whose result lies as its operand does.
    pub fn gather(&mut self, ty: Type, indexing: Indexing, operands: [ValueId; 2]) -> ValueId {
        let Some(stored) = self.stored_order(operands[0]) else {
            return self.add(ty, Op::Gather(indexing), &operands);
        };
        let mut dimensions: Vec<_> = stored.iter().map(|&d| indexing.dimensions[d]).collect();
        let first_indexed = dimensions.iter().position(|indexed| indexed.start.is_some());
        let mut order: Vec<_> = (0..ty.rank()).collect();
        order.sort_by_key(|&d| {
            dimensions.iter().position(|indexed| indexed.offset == Some(d)).or(first_indexed)
        });
        for indexed in &mut dimensions {
            indexed.offset = indexed.offset.map(|d| place(&order, d));
        }
        let batch = indexing.batch.iter().map(|&d| place(&order, d)).collect();
        let operands = [self.transpose(operands[0], &stored), operands[1]];
        let op = Op::Gather(Indexing { batch, dimensions });
        let gathered = self.add(reordered(&ty, &order), op, &operands);
        self.untranspose(gathered, &order)
    }
}

fn place(order: &[usize], dimension: usize) -> usize {
    order.iter().position(|&d| d == dimension).expect("an order has every dimension")
}

fn reordered(ty: &Type, order: &[usize]) -> Type {
    Type::new(ty.element, Vec::from_iter(order.iter().map(|&d| ty.shape[d])))
}

/// Cuts two shapes of one size, above 0, into the shortest runs of dimensions of equal sizes.
fn matching_runs(old: &[usize], new: &[usize]) -> Vec<(Range<usize>, Range<usize>)> {
    let mut runs = Vec::new();
    let mut starts = (0, 0);
    let mut ends = (0, 0);
    while ends != (old.len(), new.len()) {
        let size = |shape: &[usize], end: usize| shape[..end].iter().product::<usize>();
        let is_old_behind = size(old, ends.0) <= size(new, ends.1);
        let new_has_a_unit_next = starts == ends && new.get(ends.1) == Some(&1);
        if ends.0 < old.len() && is_old_behind && !new_has_a_unit_next {
            ends.0 += 1;
        } else {
            ends.1 += 1;
        }
        if size(old, ends.0) == size(new, ends.1) {
            runs.push((starts.0..ends.0, starts.1..ends.1));
            starts = ends;
        }
    }
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_cover_both_shapes_and_units_stand_alone() {
        let runs = matching_runs(&[1, 6, 4, 5], &[2, 3, 1, 20, 1]);
        let expected = [(0..1, 0..0), (1..2, 0..2), (2..2, 2..3), (2..4, 3..4), (4..4, 4..5)];
        assert_eq!(runs, expected);
    }
}

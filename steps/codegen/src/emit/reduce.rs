//! The loops of a reduction. For the host, they are ordered so that the innermost one vectorises.

use mlkiln_stablehlo::Element;

use super::index::{Affine, Index};
use super::kernel::Kernel;
use crate::fusion::Placement;
use crate::options::Profile;
use crate::program::{Block, Op, Scalar, Value, ValueId};

/// How many partial results a long row is reduced in: four vectors, to hide each one's latency.
const LANES: usize = 32;
/// The fewest neighbouring results that are worth computing side by side.
const FEWEST_COLUMNS: usize = 8;

impl Kernel<'_> {
    /// Writes the loops that fill the results of the [`Op::Reduce`] `value`.
    pub fn reduce(&mut self, value: &Value, body: &Block) {
        let program = self.program;
        let ([input, initial], [result]) = (&value.operands[..], &value.results[..]) else {
            return self.reduce_each(value, body);
        };
        let shape = &program[*input].ty.shape;
        let (kept, reduced) = shape.split_at(program[*result].ty.rank());
        let is_tuned = self.profile == Profile::Host && !shape.contains(&0);
        let last_kept = kept.iter().rposition(|&extent| extent > 1);
        let columns = last_kept.filter(|&d| kept[d] >= FEWEST_COLUMNS && !reduced.is_empty());
        let is_long = reduced.iter().rfind(|&&extent| extent > 1).is_some_and(|&n| n >= LANES);
        match (columns, self.lane_function(body)) {
            (Some(along), _) if is_tuned && self.innermost(*input) == Some(along) => {
                self.reduce_columns([*input, *initial, *result], along, body);
            }
            (_, Some(function)) if is_tuned && is_long => {
                self.reduce_in_lanes([*input, *initial, *result], function);
            }
            _ => self.reduce_each(value, body),
        }
    }

    /// The dimension of `id` along which the elements that it is computed from lie closest.
    fn innermost(&self, id: ValueId) -> Option<usize> {
        let value = &self.program[id];
        let long = (0..value.ty.rank()).filter(|&d| value.ty.shape[d] > 1);
        match &value.op {
            _ if self.placements[id.0] != Placement::Fused => long.max(),
            Op::View(view) => {
                let operand = &self.program[value.operands[0]].ty.shape;
                let steps = view.walk(value.ty.rank(), operand).steps;
                long.filter(|&d| steps[d] != 0).min_by_key(|&d| steps[d].abs())
            }
            Op::Map(_) => self.innermost(value.operands[0]),
            _ => long.max(),
        }
    }

    /// The function of a body whose terms may be taken in any order, and its neutral element.
    fn lane_function(&self, body: &Block) -> Option<(&'static str, &'static str)> {
        let result = &self.program[body.results[0]];
        let mut operands = result.operands.clone();
        operands.sort();
        let is_plain = result.ty.element == Element::F32 && operands == body.arguments;
        let known = [("add", "-0.0f"), ("max", "-INFINITY"), ("min", "INFINITY")];
        let Op::Map(Scalar::Call(name)) = result.op else { return None };
        known.into_iter().find(|(known, _)| is_plain && *known == name)
    }

    /// Computes a row of results at once, each in the order of its own terms.
    fn reduce_columns(
        &mut self,
        [input, initial, result]: [ValueId; 3],
        along: usize,
        body: &Block,
    ) {
        let program = self.program;
        let (kept, reduced) = program[input].ty.shape.split_at(program[result].ty.rank());
        let (outer, row) = kept.split_at(along);
        self.loops(outer, &mut |kernel, outer| {
            let initial = kernel.element(initial, &Index::ONLY);
            kernel.loops(row, &mut |kernel, column| {
                kernel.store(result, &Index::Each([outer, column].concat()), &initial);
            });
            kernel.loops(reduced, &mut |kernel, inner| {
                kernel.independent_turns();
                kernel.loops(row, &mut |kernel, column| {
                    let place = Index::Each([outer, column].concat());
                    let old = kernel.load(result, &place, true);
                    let next = kernel.element(input, &Index::Each([outer, column, inner].concat()));
                    let new = kernel.evaluate(body, vec![old, next]).remove(0);
                    kernel.store(result, &place, &new);
                });
            });
        });
    }

    fn reduce_in_lanes(
        &mut self,
        [input, initial, result]: [ValueId; 3],
        function: (&'static str, &str),
    ) {
        let program = self.program;
        let (name, neutral) = function;
        let (kept, reduced) = program[input].ty.shape.split_at(program[result].ty.rank());
        let along = reduced.iter().rposition(|&extent| extent > 1).unwrap_or(0);
        let length = reduced[along];
        let units = vec![Affine::default(); reduced.len() - along - 1];
        let combine = |kernel: &mut Self, lane: &Affine, term: String| {
            let both = [format!("lanes[{lane}]"), term];
            let new = kernel.profile.apply(Scalar::Call(name), Element::F32, Element::F32, &both);
            kernel.line(format!("lanes[{lane}] = {new};"));
        };
        self.loops(kept, &mut |kernel, outer| {
            kernel.line(format!("float lanes[{LANES}];"));
            kernel
                .loops(&[LANES], &mut |k, lane| k.line(format!("lanes[{}] = {neutral};", lane[0])));
            kernel.loops(&reduced[..along], &mut |kernel, middle| {
                let add_run = |kernel: &mut Self, start: Affine, count: usize| {
                    kernel.rolled_loop(count, &mut |kernel, lane| {
                        let at = [outer, middle, &[start.clone().plus(lane, 1)], &units].concat();
                        let term = kernel.element(input, &Index::Each(at));
                        combine(kernel, lane, term);
                    });
                };
                kernel.loops(&[length / LANES], &mut |kernel, run| {
                    add_run(kernel, Affine::default().plus(&run[0], LANES as i64), LANES);
                });
                add_run(kernel, Affine::constant((length / LANES * LANES) as i64), length % LANES);
            });
            for half in (0..LANES.ilog2()).rev().map(|power| 1 << power) {
                kernel.rolled_loop(half, &mut |kernel, lane| {
                    combine(kernel, lane, format!("lanes[{}]", lane.shifted(half as i64)));
                });
            }
            let initial = kernel.element(initial, &Index::ONLY);
            combine(kernel, &Affine::default(), initial);
            kernel.store(result, &Index::Each(outer.to_vec()), "lanes[0]");
        });
    }

    /// Writes a loop that the compiler is to vectorise rather than unroll.
    fn rolled_loop(&mut self, count: usize, body: &mut dyn FnMut(&mut Self, &Affine)) {
        if count > 1 {
            self.line("MK_ROLLED");
        }
        self.loops(&[count], &mut |kernel, at| body(kernel, &at[0]));
    }

    /// Computes one result after the other, each in row-major order.
    fn reduce_each(&mut self, value: &Value, body: &Block) {
        let program = self.program;
        let results = &value.results;
        let (inputs, initial) = value.operands.split_at(value.operands.len() - results.len());
        let (kept, reduced) = program[inputs[0]].ty.shape.split_at(program[results[0]].ty.rank());
        let types: Vec<_> = results.iter().map(|&id| program[id].ty.element).collect();
        self.loops(kept, &mut |kernel, outer| {
            let initial = kernel.elements(initial, &Index::ONLY);
            let sums: Vec<_> =
                types.iter().zip(initial).map(|(&ty, it)| kernel.variable(ty, &it)).collect();
            kernel.loops(reduced, &mut |kernel, inner| {
                let next = kernel.elements(inputs, &Index::Each([outer, inner].concat()));
                // With several, one may be read after it has been assigned.
                let old = match &sums[..] {
                    [_] => sums.clone(),
                    _ => types.iter().zip(&sums).map(|(&ty, sum)| kernel.define(ty, sum)).collect(),
                };
                let new = kernel.evaluate(body, [old, next].concat());
                let changed = sums.iter().zip(&new).filter(|(sum, new)| sum != new);
                changed.for_each(|(sum, new)| kernel.line(format!("{sum} = {new};")));
            });
            let index = Index::Each(outer.to_vec());
            results.iter().zip(&sums).for_each(|(&id, sum)| kernel.store(id, &index, sum));
        });
    }
}

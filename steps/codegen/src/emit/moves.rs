//! Loops that only move integers, as calls to the Coral NPU's vector unit.
//!
//! Around a product of bytes, they pad, transpose and widen. The plain loops stay beside each call,
//! for a compiler that has no vector unit.

use std::cmp::Reverse;

use mlkiln_stablehlo::Element;

use super::index::Affine;
use super::kernel::{Kernel, Place};
use crate::dialect::literal;
use crate::fusion::Placement;
use crate::program::{Op, Scalar, ValueId};

/// With fewer elements in its longest run, a loop is about as quick as the call.
const SHORTEST_RUN: usize = 4;

/// What a loop writes for each element.
#[derive(PartialEq)]
pub enum Move {
    /// This literal.
    Fill(String),
    /// An element of a buffer.
    Copy,
    /// A byte of a buffer as `i16`, less this literal if there is one.
    Widen(Option<String>),
}

/// One loop, with the elements by which each turn advances.
#[derive(Clone, Copy)]
struct Sweep {
    turns: usize,
    to_step: i64,
    from_step: i64,
}

impl Kernel<'_> {
    /// The move that [`element`](Self::element) makes of `id`, if it is one.
    pub fn move_to_read(&self, id: ValueId) -> Option<Move> {
        match &self.program[id].op {
            Op::Constant(tensor) if tensor.ty().count() == 1 => {
                Some(Move::Fill(literal(tensor, 0)))
            }
            _ if self.placements[id.0] == Placement::Fused => self.move_to_compute(id),
            _ => Some(Move::Copy),
        }
    }

    /// The move that [`compute`](Self::compute) makes of `id`, if it is one.
    pub fn move_to_compute(&self, id: ValueId) -> Option<Move> {
        let value = &self.program[id];
        let operand = |place: usize| self.move_to_read(value.operands[place]);
        match (&value.op, value.ty.element) {
            (Op::View(_) | Op::Reshape | Op::Copy(_), _) => operand(0),
            (Op::Map(Scalar::Convert), Element::I16) => {
                let from = self.program[value.operands[0]].ty.element;
                let is_byte = matches!(from, Element::I8 | Element::U8);
                (is_byte && operand(0)? == Move::Copy).then_some(Move::Widen(None))
            }
            (Op::Map(Scalar::Call("sub")), Element::I16) => match (operand(0)?, operand(1)?) {
                (Move::Widen(None), Move::Fill(zero)) => Some(Move::Widen(Some(zero))),
                _ => None,
            },
            _ => None,
        }
    }

    /// Writes `loops`, which store each element once. If they make the move `kind` with even steps,
    /// the vector unit takes their place.
    pub fn moving(&mut self, kind: Option<Move>, loops: impl FnOnce(&mut Self)) {
        let start = self.line_count();
        self.last_written = None;
        loops(self);
        let from = self.reads.pop().map(|(_, place)| place);
        let to = self.last_written.take();
        let (Some(kind), Some(to)) = (kind.filter(|_| self.vector_unit.moves), to) else { return };
        let from_index = from.as_ref().map(|from| from.index.clone()).unwrap_or_default();
        let mut variables = to.index.terms().chain(from_index.terms());
        let is_even = variables.all(|(name, _, step)| step > 0 && !self.defines_since(start, name));
        if !is_even || !to.element.is_integer() || to.element.bytes() > 4 {
            return;
        }
        let mut sweeps = sweeps(&to.index, &from_index);
        match (kind, from, &sweeps[..]) {
            (Move::Fill(value), _, &[Sweep { turns: turns @ SHORTEST_RUN.., to_step: 1, .. }]) => {
                let Place { pointer, element, index } = &to;
                let call =
                    format!("mk_fill_{element}({pointer} + {}, {turns}, {value});", index.start());
                self.with_vector_unit(start, |kernel| kernel.line(call));
            }
            (kind @ (Move::Copy | Move::Widen(_)), Some(from), _) => {
                let is_run = |sweep: &Sweep| sweep.from_step > 0 && sweep.turns >= SHORTEST_RUN;
                let Some(place) = sweeps.iter().position(is_run) else { return };
                sweeps[..=place].rotate_right(1);
                self.with_vector_unit(start, |kernel| kernel.copy_runs(&kind, &to, &from, &sweeps));
            }
            _ => {}
        }
    }

    /// The first of `sweeps` goes through a vector's lanes, and the runtime has a loop for the next.
    fn copy_runs(&mut self, kind: &Move, to: &Place, from: &Place, sweeps: &[Sweep]) {
        let run = sweeps[0];
        let rows = sweeps.get(1).copied().unwrap_or(Sweep { turns: 1, to_step: 0, from_step: 0 });
        let outer = sweeps.get(2..).unwrap_or_default();
        let (function, zero) = match kind {
            Move::Widen(zero) => ("widen", format!(", {}", zero.as_deref().unwrap_or("0"))),
            _ => ("copy", String::new()),
        };
        let shape = Vec::from_iter(outer.iter().map(|sweep| sweep.turns));
        self.loops(&shape, &mut |kernel, counters| {
            let arguments = |place: &Place, step: fn(&Sweep) -> i64| {
                let start = Affine::constant(place.index.start());
                let turns = counters.iter().zip(outer);
                let at = turns.fold(start, |at, (counter, sweep)| at.plus(counter, step(sweep)));
                format!("{} + {at}, {}, {}", place.pointer, step(&run), step(&rows))
            };
            kernel.line(format!(
                "mk_{function}_{}({}, {}, {}, {}{zero});",
                from.element,
                run.turns,
                rows.turns,
                arguments(to, |sweep| sweep.to_step),
                arguments(from, |sweep| sweep.from_step),
            ));
        });
    }
}

/// The loops whose counters make up `to`, the longest first. Those that continue one another in
/// both buffers are one.
fn sweeps(to: &Affine, from: &Affine) -> Vec<Sweep> {
    let sweep = |(name, turns, to_step)| {
        let from_step = from.terms().find(|term| term.0 == name).map_or(0, |term| term.2);
        Sweep { turns, to_step, from_step }
    };
    let mut sweeps: Vec<_> = to.terms().map(sweep).collect();
    sweeps.sort_by_key(|sweep| sweep.to_step);
    sweeps.dedup_by(|outer, inner| {
        let turns = inner.turns as i64;
        let continues =
            outer.to_step == inner.to_step * turns && outer.from_step == inner.from_step * turns;
        inner.turns *= if continues { outer.turns } else { 1 };
        continues
    });
    sweeps.sort_by_key(|sweep| Reverse(sweep.turns));
    sweeps
}

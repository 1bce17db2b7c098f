//! Which values get a buffer, and which are computed inside the loops of those that read them.
//!
//! Arithmetic is fused only where that computes each element once. Views cost nothing to repeat.
//! A tiled product is fused into the one loop that reads it in its own order.

use std::collections::HashSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use mlkiln_stablehlo::Element;

use crate::program::{Op, Program, Value, ValueId};

/// The longest fused chain. It bounds the depth of recursion and the size of a C function.
const MAX_DEPTH: usize = 96;
/// The most places that repeat a view's index arithmetic.
const MAX_ACCESSES: usize = 16;

/// Where the elements of a value are computed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Placement {
    /// Nothing depends on it.
    Dead,
    /// Inside the loops of the values that read it.
    Fused,
    /// In a buffer. A stored reshape is its operand's buffer.
    Stored,
}

/// One way in which a value's elements are read.
#[derive(Clone, Copy)]
struct Access {
    /// Identifies the stored value whose loops read, and the views between it and this one.
    path: u64,
    /// Whether an element may be read more than once.
    repeated: bool,
    /// How many fused values lie between the reader and the value.
    depth: usize,
    /// The loop that reads the elements in row-major order, if one does: the number of its stored
    /// value, and which of that value's loops it is.
    sweep: Option<(usize, usize)>,
}

/// How the later values need a value.
#[derive(Clone, Default)]
struct Demand {
    accesses: Vec<Access>,
    /// Whether one of them needs it in a buffer.
    buffer: bool,
}

impl Demand {
    fn add(&mut self, access: Access) {
        let room = self.accesses.len() <= MAX_ACCESSES;
        match self.accesses.iter_mut().find(|known| known.path == access.path) {
            Some(known) => {
                known.repeated |= access.repeated;
                known.sweep = known.sweep.filter(|_| known.sweep == access.sweep);
                known.depth = known.depth.max(access.depth);
            }
            None if room => self.accesses.push(access),
            None => {}
        }
    }

    fn exists(&self) -> bool {
        self.buffer || !self.accesses.is_empty()
    }
}

/// Places every value. Padding is a test of bounds for the types that `fuses_padding`, else a copy.
pub fn place(program: &Program, fuses_padding: &dyn Fn(Element) -> bool) -> Vec<Placement> {
    let mut demands = vec![Demand::default(); program.values.len()];
    let mut placements = vec![Placement::Dead; program.values.len()];
    let mut sweeps_with_a_product = HashSet::new();
    program.main.results.iter().for_each(|id| demands[id.0].buffer = true);
    for (number, value) in program.values.iter().enumerate().rev() {
        let demand = std::mem::take(&mut demands[number]);
        let controls = matches!(value.op, Op::Check(_) | Op::While(..) | Op::Case(_));
        if !demand.exists() && (!controls || program.checks.is_empty()) {
            continue;
        }
        let fused = match (&value.op, &demand.accesses[..]) {
            (Op::Product(_), [Access { sweep: Some(sweep), repeated: false, .. }]) => {
                !demand.buffer && sweeps_with_a_product.insert(*sweep)
            }
            _ => is_fused(value, &demand, fuses_padding(value.ty.element)),
        };
        placements[number] = if fused { Placement::Fused } else { Placement::Stored };
        let own = [Access { path: number as u64, repeated: false, depth: 0, sweep: None }];
        let accesses = if fused { &demand.accesses[..] } else { &own };
        for (place, &operand) in value.operands.iter().enumerate() {
            demands[operand.0].buffer |= match value.op {
                Op::Reshape => !fused,
                Op::Product(_) | Op::While(..) | Op::Case(_) | Op::Check(_) => true,
                _ => false,
            };
            let repeats = repeats(program, value, place, operand);
            for access in accesses {
                let hasher = BuildHasherDefault::<DefaultHasher>::new();
                let path = match &value.op {
                    Op::Map(_) | Op::Copy(_) | Op::Reduce(_) | Op::Reshape => access.path,
                    Op::View(view) => {
                        hasher.hash_one((access.path, view, &value.ty.shape, operand))
                    }
                    _ => hasher.hash_one((access.path, number, place)),
                };
                let sweep = match value.op {
                    Op::Map(_) | Op::Reshape if fused => access.sweep,
                    Op::Map(_) | Op::Copy(_) => Some((number, 0)),
                    Op::Pad(_) | Op::Concatenate(_) if !fused => Some((number, place)),
                    _ => None,
                };
                let repeated = access.repeated || repeats;
                let depth = access.depth + 1;
                demands[operand.0].add(Access { path, repeated, depth, sweep });
            }
        }
        for result in value.op.blocks().into_iter().flat_map(|block| &block.results) {
            demands[result.0].add(Access { repeated: true, ..own[0] });
        }
        if let Op::Result(whole) = value.op {
            demands[whole.0].buffer = true;
        }
    }
    placements
}

fn is_fused(value: &Value, demand: &Demand, fuse_padding: bool) -> bool {
    if !value.op.is_elemental() || demand.buffer {
        return false;
    }
    let shallow = demand.accesses.iter().all(|access| access.depth < MAX_DEPTH);
    match value.op {
        _ if value.scalar => true,
        Op::Pad(_) if !fuse_padding => false,
        Op::Iota(_) => true,
        Op::View(_) | Op::Reshape | Op::Pad(_) => shallow && demand.accesses.len() <= MAX_ACCESSES,
        _ => shallow && matches!(demand.accesses[..], [Access { repeated: false, .. }]),
    }
}

/// Whether `value` may read an element of its operand more than once.
fn repeats(program: &Program, value: &Value, place: usize, operand: ValueId) -> bool {
    let in_another_block = program[operand].block != value.block;
    in_another_block
        || match &value.op {
            Op::View(view) => {
                let moves =
                    |along| view.0.iter().any(|axis| axis.steps.iter().any(|step| step.0 == along));
                let broadcasts = (0..value.ty.rank()).any(|d| value.ty.shape[d] > 1 && !moves(d));
                broadcasts || value.ty.count() > program[operand].ty.count()
            }
            Op::Pad(_) | Op::DynamicSlice => place > 0,
            Op::Reduce(_) => place >= value.operands.len() - value.results.len(),
            Op::Scatter(..) => place == value.results.len(),
            Op::Gather(_) | Op::Sort(_) | Op::SelectAndScatter(..) => true,
            _ => false,
        }
}

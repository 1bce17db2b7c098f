//! Buffers, and their places in the arena.
//!
//! The arena has one array for each C type, and memory is reused only within an array. That costs
//! a little room, and keeps the C within the rules of strict aliasing.

use std::collections::{BTreeMap, HashMap};

use mlkiln_stablehlo::{Element, Tensor};

use crate::options::Profile;
use crate::program::{Op, Program, ValueId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BufferId(usize);

/// Where a buffer's bytes lie.
pub enum Home {
    Arena,
    Input(usize),
    Output(usize),
    Constant(Tensor),
    /// It has been merged into another.
    Same(BufferId),
}

pub struct Buffer {
    pub element: Element,
    pub count: usize,
    pub home: Home,
}

/// The buffers of a program.
#[derive(Default)]
pub struct Memory {
    buffers: Vec<Buffer>,
    of_value: HashMap<ValueId, BufferId>,
    /// Constants by the address of their bytes, which a function that is called twice shares.
    of_bytes: HashMap<usize, BufferId>,
}

/// The first and the last step at which a buffer's content matters.
pub type Lifetimes = BTreeMap<BufferId, (usize, usize)>;

/// The layout of the working memory.
#[derive(Default)]
pub struct Arena {
    /// The length of the array for each storage type.
    pub lengths: BTreeMap<Element, usize>,
    /// Where each buffer starts in its array.
    pub offsets: HashMap<BufferId, usize>,
}

impl Arena {
    /// The size of the arena's struct. Its arrays' lengths are rounded, so it has no padding.
    pub fn bytes(&self) -> usize {
        self.lengths.iter().map(|(element, length)| element.bytes() * length).sum::<usize>().max(1)
    }
}

impl std::ops::Index<BufferId> for Memory {
    type Output = Buffer;

    fn index(&self, id: BufferId) -> &Buffer {
        &self.buffers[id.0]
    }
}

impl Memory {
    /// The buffer of a stored value, made when it is first asked for.
    pub fn buffer_of(&mut self, program: &Program, mut id: ValueId) -> BufferId {
        while let Op::Reshape = program[id].op {
            id = program[id].operands[0];
        }
        let next = BufferId(self.buffers.len());
        let ty = &program[id].ty;
        let (buffer, home) = match &program[id].op {
            Op::Constant(tensor) if ty.count() > 0 => {
                let address = tensor.bytes().as_ptr().addr();
                (*self.of_bytes.entry(address).or_insert(next), Home::Constant(tensor.clone()))
            }
            _ => (*self.of_value.entry(id).or_insert(next), Home::Arena),
        };
        if buffer == next {
            self.buffers.push(Buffer { element: ty.element, count: ty.count(), home });
        }
        buffer
    }

    pub fn set_home(&mut self, buffer: BufferId, home: Home) {
        self.buffers[buffer.0].home = home;
    }

    /// Gives `buffer` to the value `id`, which has none yet.
    pub fn share(&mut self, id: ValueId, buffer: BufferId) {
        self.of_value.insert(id, buffer);
    }

    /// The buffer that `buffer` has been merged into, or else `buffer`.
    pub fn resolve(&self, mut buffer: BufferId) -> BufferId {
        while let Home::Same(other) = self[buffer].home {
            buffer = other;
        }
        buffer
    }

    /// Gives each buffer the tightest gap among those that are alive with it, the largest first.
    pub fn plan(&self, lifetimes: &Lifetimes, profile: Profile) -> Arena {
        /// With more buffers, they are placed in order of time, which needs no search of them all.
        const MOST_BY_SIZE: usize = 8192;
        let alignment = if profile == Profile::Host { 64 } else { 8 };
        let in_arena = lifetimes.iter().filter(|(id, _)| matches!(self[**id].home, Home::Arena));
        let mut buffers: Vec<_> = in_arena.map(|(&id, &life)| (id, life)).collect();
        let by_size = buffers.len() <= MOST_BY_SIZE;
        buffers.sort_by_key(|&(id, life)| {
            (std::cmp::Reverse(if by_size { self[id].count } else { 0 }), life)
        });
        let mut arena = Arena::default();
        let mut placed = BTreeMap::<Element, Vec<(usize, usize, (usize, usize))>>::new();
        for (id, (first, last)) in buffers {
            let element = profile.storage(self[id].element);
            let length = self[id].count.max(1).next_multiple_of(alignment / element.bytes());
            let others = placed.entry(element).or_default();
            others.retain(|(.., life)| by_size || life.1 >= first);
            let mut end = 0;
            let mut gaps = Vec::new();
            for &(start, stop, _) in
                others.iter().filter(|(.., life)| life.0 <= last && first <= life.1)
            {
                gaps.extend((start >= end + length).then(|| (start - end, end)));
                end = end.max(stop);
            }
            let offset = gaps.into_iter().min().map_or(end, |(_, offset)| offset);
            others.insert(
                others.partition_point(|other| other.0 < offset),
                (offset, offset + length, (first, last)),
            );
            arena.offsets.insert(id, offset);
            let total = arena.lengths.entry(element).or_default();
            *total = (*total).max(offset + length);
        }
        arena
    }
}

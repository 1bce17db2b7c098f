//! The buffers of a program, and where their bytes come from.

use std::collections::{BTreeMap, HashMap};

use mlkiln_stablehlo::{Element, Tensor};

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

    /// A new buffer in the arena that holds no value, for one kernel's own use.
    pub fn scratch(&mut self, element: Element, count: usize) -> BufferId {
        self.buffers.push(Buffer { element, count, home: Home::Arena });
        BufferId(self.buffers.len() - 1)
    }

    /// The size of all constants together.
    pub fn constant_bytes(&self) -> usize {
        let constants = self.buffers.iter().filter(|it| matches!(it.home, Home::Constant(_)));
        constants.map(|buffer| buffer.count * buffer.element.bytes()).sum()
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
}

//! The body of the entry function: calls of kernels, loops and branches, in order.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use anyhow::{Result, ensure};
use mlkiln_stablehlo::{Element, MAX_ELEMENTS};

use super::kernel::{Function, Kernel, Text, VectorUnit};
use super::memory::{BufferId, Home, Lifetimes, Memory};
use crate::fusion::{Placement, place};
use crate::options::Profile;
use crate::program::{Block, Op, Program, ValueId};

/// One line. Each `@` in its text stands for the next buffer's address, which is not known yet.
pub struct Step {
    pub depth: usize,
    pub text: String,
    pub buffers: Vec<BufferId>,
}

/// The steps of the entry function, with the kernels and buffers that they use.
pub struct Schedule<'a> {
    program: &'a Program,
    profile: Profile,
    vector_unit: VectorUnit,
    placements: Vec<Placement>,
    /// The stored values of each block.
    blocks: HashMap<usize, Vec<ValueId>>,
    pub memory: Memory,
    pub steps: Vec<Step>,
    /// The number and the origins of each distinct function, by its text.
    pub functions: HashMap<Text, (usize, BTreeSet<&'static str>)>,
    /// The steps that each loop spans.
    loops: Vec<Range<usize>>,
    depth: usize,
}

impl<'a> Schedule<'a> {
    /// With `has_room`, it spends code and constants on speed.
    pub fn new(program: &'a Program, profile: Profile, has_room: bool) -> Result<Self> {
        let is_coral = profile == Profile::Coral;
        let uses_vector_unit =
            is_coral && program.values.iter().any(|value| matches!(value.op, Op::Product(_)));
        let vector_unit =
            VectorUnit { moves: uses_vector_unit, quantises: uses_vector_unit && has_room };
        // Coral is short of memory, but its vector unit copies for less than the tests would take.
        let fuses_padding = |element: Element| {
            is_coral && !(uses_vector_unit && element.is_integer() && element.bytes() <= 2)
        };
        let placements = place(program, &fuses_padding);
        let mut blocks = HashMap::<_, Vec<_>>::new();
        for (number, value) in program.values.iter().enumerate() {
            if placements[number] == Placement::Stored {
                let ty = &value.ty;
                let origin = value.origin;
                ensure!(
                    ty.is_within_limit(),
                    "{origin} needs {ty}, which has over {MAX_ELEMENTS} elements"
                );
                blocks.entry(value.block).or_default().push(ValueId(number));
            }
        }
        let (memory, steps, functions, loops) = Default::default();
        let mut schedule = Self {
            program,
            profile,
            vector_unit,
            placements,
            blocks,
            memory,
            steps,
            functions,
            loops,
            depth: 1,
        };
        for (number, &id) in program.main.arguments.iter().enumerate() {
            schedule.set_home(id, Home::Input(number));
        }
        for (number, &id) in program.main.results.iter().enumerate() {
            schedule.set_home(id, Home::Output(number));
        }
        schedule.block(&program.main);
        Ok(schedule)
    }

    fn buffer(&mut self, id: ValueId) -> BufferId {
        self.memory.buffer_of(self.program, id)
    }

    fn set_home(&mut self, id: ValueId, home: Home) {
        let buffer = self.buffer(id);
        self.memory.set_home(buffer, home);
    }

    fn step(&mut self, text: impl Into<String>, reads: Option<ValueId>) {
        let buffers = Vec::from_iter(reads.map(|id| self.buffer(id)));
        self.steps.push(Step { depth: self.depth, text: text.into(), buffers });
    }

    fn call(&mut self, write: impl FnOnce(&mut Kernel)) {
        let Self { program, profile, vector_unit, .. } = *self;
        let mut kernel =
            Kernel::new(program, &self.placements, profile, vector_unit, &mut self.memory);
        write(&mut kernel);
        if let Some(Function { text, arguments, origins }) = kernel.finish() {
            let next = self.functions.len();
            let number = self.functions.entry(text).or_insert((next, origins)).0;
            let text = format!("kernel_{number}({});", vec!["@"; arguments.len()].join(", "));
            self.steps.push(Step { depth: self.depth, text, buffers: arguments });
        }
    }

    fn block(&mut self, block: &Block) {
        let program = self.program;
        for id in self.blocks.remove(&block.number).unwrap_or_default() {
            let value = &program[id];
            match &value.op {
                Op::Argument | Op::Result(_) | Op::Constant(_) | Op::Reshape => {}
                Op::Copy(true) if self.take_over(id) => {}
                Op::While(condition, body) => self.while_loop(id, condition, body),
                Op::Case(branches) => self.choose(id, branches),
                Op::Check(number) => {
                    self.step(format!("if (!*(@)) return {number};"), Some(value.operands[0]))
                }
                _ => self.call(|kernel| kernel.write(id)),
            }
        }
    }

    /// Has a copy's operand written straight to the copy's place, if it was made in the same block.
    fn take_over(&mut self, copy: ValueId) -> bool {
        let program = self.program;
        let mut source = self.program[copy].operands[0];
        while let Op::Reshape = program[source].op {
            source = program[source].operands[0];
        }
        let own = program[source].block == program[copy].block
            && !matches!(program[source].op, Op::Argument);
        if !own || self.placements[source.0] != Placement::Stored {
            return false;
        }
        let from = self.buffer(source);
        let to = self.buffer(copy);
        let free = matches!(self.memory[from].home, Home::Arena);
        if free {
            self.memory.set_home(from, Home::Same(to));
        }
        free
    }

    fn while_loop(&mut self, id: ValueId, condition: &Block, body: &Block) {
        let program = self.program;
        let value = &self.program[id];
        let mut changed = Vec::new();
        for (place, &state) in value.operands.iter().enumerate() {
            let buffer = self.buffer(state);
            let next = body.results[place];
            for same in [condition.arguments[place], body.arguments[place], value.results[place]] {
                self.memory.share(same, buffer);
            }
            if program[next].operands[0] == body.arguments[place] {
                self.blocks.entry(body.number).or_default().retain(|&stored| stored != next);
            } else {
                changed.push((state, next));
            }
        }
        let start = self.steps.len();
        self.step("for (;;) {", None);
        self.depth += 1;
        self.block(condition);
        self.step("if (!*(@)) break;", Some(condition.results[0]));
        self.block(body);
        changed.into_iter().for_each(|(state, next)| self.call(|kernel| kernel.copy(state, next)));
        self.depth -= 1;
        self.loops.push(start..self.steps.len());
        self.step("}", None);
    }

    fn choose(&mut self, id: ValueId, branches: &[Block]) {
        let value = &self.program[id];
        for (number, branch) in branches.iter().enumerate() {
            let otherwise = if number > 0 { "} else " } else { "" };
            match number + 1 < branches.len() {
                true => self
                    .step(format!("{otherwise}if (*(@) == {number}) {{"), Some(value.operands[0])),
                false => self.step(format!("{otherwise}{{"), None),
            }
            for (&own, &result) in branch.results.iter().zip(&value.results) {
                let result = self.buffer(result);
                self.set_home(own, Home::Same(result));
            }
            self.depth += 1;
            self.block(branch);
            self.depth -= 1;
        }
        self.step("}", None);
    }

    /// When each buffer that is used is alive. One that a loop finds filled lives until its end.
    pub fn lifetimes(&self) -> Lifetimes {
        let mut lifetimes = Lifetimes::new();
        for (time, step) in self.steps.iter().enumerate() {
            for &buffer in &step.buffers {
                lifetimes.entry(self.memory.resolve(buffer)).or_insert((time, time)).1 = time;
            }
        }
        for (first, last) in lifetimes.values_mut() {
            for steps in &self.loops {
                if *first < steps.start && steps.contains(last) {
                    *last = steps.end;
                }
            }
        }
        lifetimes
    }
}

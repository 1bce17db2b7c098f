//! The text of one C function: its loops, variables and buffers.

use std::collections::{BTreeSet, HashMap, HashSet};

use mlkiln_stablehlo::Element;

use super::index::{Affine, Index};
use super::memory::{BufferId, Memory};
use crate::dialect::c_type;
use crate::fusion::Placement;
use crate::options::Profile;
use crate::program::{Program, ValueId};
use crate::runtime::words;

struct Line {
    depth: usize,
    text: String,
    /// The variable that the line declares. The line is dropped if nothing reads the variable.
    defines: Option<String>,
}

impl Line {
    fn defines_index(&self) -> bool {
        self.defines.as_ref().is_some_and(|name| name.starts_with(INDEX))
    }
}

fn directive(text: &str) -> Line {
    Line { depth: 0, text: text.into(), defines: None }
}

/// How the names of indices start.
const INDEX: &str = "j";

struct Parameter {
    name: String,
    buffer: BufferId,
    written: bool,
}

/// What the Coral NPU's vector unit does besides the products.
#[derive(Clone, Copy)]
pub struct VectorUnit {
    pub moves: bool,
    pub quantises: bool,
}

/// An element of a buffer.
pub struct Place {
    /// The parameter that points to the buffer.
    pub pointer: String,
    pub element: Element,
    pub index: Affine,
}

/// The body of a loop.
pub struct Turn {
    pub counter: String,
    /// Where the counter ends, in C.
    pub end: String,
    /// The most turns.
    pub most: usize,
    /// An index that advances with the counter, or else the counter again.
    pub follower: String,
    /// The number of the body's first line after the follower's.
    pub first_line: usize,
}

impl Turn {
    /// How far `index` advances in each turn.
    pub fn step_of(&self, index: &Affine) -> i64 {
        let advances = |name: &str| name == self.counter || name == self.follower;
        index.terms().filter(|term| advances(term.0)).map(|term| term.2).sum()
    }
}

/// The C of a function, without its name.
#[derive(PartialEq, Eq, Hash)]
pub struct Text {
    /// The declarations of its parameters, with commas between them.
    pub parameters: String,
    /// The names of its parameters, with commas between them.
    pub names: String,
    pub body: String,
    /// Whether it has enough elements for wider vectors to matter.
    pub is_long: bool,
}

/// The elements of a buffer from which a kernel [is long](Text::is_long).
const LONG: usize = 512;

/// A function without its name, and what to call it with.
pub struct Function {
    pub text: Text,
    pub arguments: Vec<BufferId>,
    pub origins: BTreeSet<&'static str>,
}

/// A C function that is being written.
pub struct Kernel<'a> {
    pub program: &'a Program,
    pub placements: &'a [Placement],
    pub profile: Profile,
    pub vector_unit: VectorUnit,
    pub memory: &'a mut Memory,
    /// The elements that have been computed, for each open brace.
    pub known: Vec<HashMap<(ValueId, Index), String>>,
    /// The StableHLO operations that it does.
    pub origins: BTreeSet<&'static str>,
    /// Inside the loops of a product, the name of its current element.
    pub sum: Option<String>,
    /// The loop that was opened last.
    pub innermost: Option<Turn>,
    /// What has been read of which values since then.
    pub reads: Vec<(ValueId, Place)>,
    /// What the latest store has written.
    pub last_written: Option<Place>,
    /// What comes before the lines, and stays if they are written anew.
    preparations: Vec<Line>,
    lines: Vec<Line>,
    parameters: Vec<Parameter>,
    variables: usize,
    /// Whether an index had to be divided.
    divided: bool,
    /// The first [cut of a loop](Affine::cut_for) that would have spared a division.
    cut: Option<(String, usize)>,
}

impl<'a> Kernel<'a> {
    pub fn new(
        program: &'a Program,
        placements: &'a [Placement],
        profile: Profile,
        vector_unit: VectorUnit,
        memory: &'a mut Memory,
    ) -> Self {
        let (origins, lines, parameters, variables, divided) = Default::default();
        let known = vec![HashMap::new()];
        Self {
            program,
            placements,
            profile,
            vector_unit,
            memory,
            known,
            origins,
            sum: None,
            innermost: None,
            reads: Vec::new(),
            last_written: None,
            cut: None,
            preparations: Vec::new(),
            lines,
            parameters,
            variables,
            divided,
        }
    }

    pub fn line(&mut self, text: impl Into<String>) {
        self.lines.push(Line { depth: self.known.len(), text: text.into(), defines: None });
    }

    pub fn line_count(&self) -> usize {
        self.lines.len()
    }

    /// Whether one of the lines from `start` on defines `name`.
    pub fn defines_since(&self, start: usize, name: &str) -> bool {
        self.lines[start..].iter().any(|line| line.defines.as_deref() == Some(name))
    }

    /// Where there is a vector unit, has `instead` take the place of the lines from `start` on.
    pub fn with_vector_unit(&mut self, start: usize, instead: impl FnOnce(&mut Self)) {
        let plain = self.lines.split_off(start);
        self.lines.push(directive("#ifdef __riscv_vector"));
        instead(self);
        self.lines.push(directive("#else"));
        self.lines.extend(plain);
        self.lines.push(directive("#endif"));
    }

    /// Notes that the lines from here on are the body of a loop.
    pub fn begin_turn(&mut self, counter: &str, follower: &str, end: &str, most: usize) {
        let [counter, follower, end] = [counter, follower, end].map(String::from);
        self.innermost = Some(Turn { counter, end, most, follower, first_line: self.lines.len() });
        self.reads.clear();
    }

    /// Whether the open `turn` has only named values, and worked out no index from one of those or
    /// from its counter, as a quotient would be.
    pub fn has_even_steps(&self, turn: &Turn) -> bool {
        let lines = &self.lines[turn.first_line..];
        let is_value =
            |word: &str| !word.starts_with(INDEX) && self.defines_since(turn.first_line, word);
        let indices = lines.iter().filter(|line| line.defines_index());
        let mut used = indices.flat_map(|line| words(&line.text));
        lines.iter().all(|line| line.defines.is_some())
            && used.all(|word| word != turn.follower && !is_value(word))
    }

    /// Where there is a vector unit, has `lines` come between the open `turn`'s indices and the rest.
    pub fn start_turn_with_vector_unit(&mut self, turn: &Turn, lines: [String; 3]) {
        let (indices, rest): (Vec<_>, Vec<_>) =
            self.lines.drain(turn.first_line..).partition(Line::defines_index);
        self.lines.extend(indices);
        self.lines.push(directive("#ifdef __riscv_vector"));
        lines.into_iter().for_each(|line| self.line(line));
        self.lines.push(directive("#endif"));
        self.lines.extend(rest);
    }

    /// Where there is a vector unit, starts the function with `lines`, if it uses the `pointer` that
    /// they fill.
    pub fn prepare_for_vector_unit(&mut self, pointer: &str, lines: Vec<String>) {
        let lines = lines.into_iter().map(|text| Line { depth: 1, text, defines: None });
        let all = [directive("#ifdef __riscv_vector")].into_iter().chain(lines);
        let all = all.chain([directive("#endif")]);
        self.preparations.extend(all.map(|line| Line { defines: Some(pointer.into()), ..line }));
    }

    /// A name that no variable of the function has yet.
    pub fn fresh(&mut self, prefix: &str) -> String {
        self.variables += 1;
        format!("{prefix}{}", self.variables - 1)
    }

    fn constant(&mut self, prefix: &str, ty: &str, value: &str) -> String {
        let name = self.fresh(prefix);
        let text = format!("const {ty} {name} = {value};");
        self.lines.push(Line { depth: self.known.len(), text, defines: Some(name.clone()) });
        name
    }

    /// Names a value.
    pub fn define(&mut self, element: Element, value: &str) -> String {
        self.constant("t", c_type(element), value)
    }

    /// Names an index that lies in `0..extent` wherever it is used.
    pub fn define_index(&mut self, value: &str, extent: usize) -> Affine {
        Affine::variable(self.constant(INDEX, "int", value), extent)
    }

    /// Declares a variable that can change.
    pub fn variable(&mut self, element: Element, initial: &str) -> String {
        let name = self.fresh("v");
        self.line(format!("{} {name} = {initial};", c_type(element)));
        name
    }

    /// Writes `head { ... }`.
    pub fn braces(&mut self, head: &str, body: impl FnOnce(&mut Self)) {
        // Unrolled loops would overflow the chip's 8 KB of code.
        if self.profile == Profile::Coral && head.starts_with("for") {
            self.line("MK_ROLLED");
        }
        self.line(format!("{head} {{").trim_start());
        self.known.push(HashMap::new());
        body(self);
        self.known.pop();
        self.line("}");
    }

    /// Tells the compiler that no turn of the next loop reads what another writes.
    pub fn independent_turns(&mut self) {
        if self.profile == Profile::Host {
            self.line("MK_INDEPENDENT");
        }
    }

    /// Writes `body` for where all `conditions` hold.
    pub fn guarded(&mut self, conditions: &[String], body: impl FnOnce(&mut Self)) {
        match conditions {
            [] => body(self),
            _ => self.braces(&format!("if ({})", conditions.join(" && ")), body),
        }
    }

    /// Writes a loop for each dimension around `body`.
    pub fn loops(&mut self, shape: &[usize], body: &mut dyn FnMut(&mut Self, &[Affine])) {
        if !shape.contains(&0) {
            self.nest(shape, &mut Vec::new(), body);
        }
    }

    fn nest(
        &mut self,
        shape: &[usize],
        at: &mut Vec<Affine>,
        body: &mut dyn FnMut(&mut Self, &[Affine]),
    ) {
        match shape.get(at.len()) {
            None => body(self, at),
            Some(1) => {
                at.push(Affine::default());
                self.nest(shape, at, body);
            }
            Some(&extent) => {
                let i = self.fresh("i");
                at.push(Affine::variable(&i, extent));
                let head = format!("for (int {i} = 0; {i} < {extent}; {i}++)");
                self.braces(&head, |kernel| {
                    kernel.begin_turn(&i, &i, &extent.to_string(), extent);
                    kernel.nest(shape, at, body);
                });
            }
        }
    }

    /// Writes `body` for every element: in one loop if that needs no division, else in several.
    pub fn sweep(&mut self, shape: &[usize], body: &mut dyn FnMut(&mut Self, &Index)) {
        let lines = self.lines.len();
        let variables = self.variables;
        let count = shape.iter().product();
        self.divided = false;
        self.loops(&[count], &mut |k, at| body(k, &Index::Flat(at[0].clone())));
        // A single element has no loop, so the names in its lines are still in use.
        if self.divided && count > 1 {
            self.lines.truncate(lines);
            self.variables = variables;
            self.each_place(shape, body);
        }
    }

    /// Writes `body` for every element, in row-major order, with a loop for each dimension. A
    /// dimension gets several where that spares divisions, as after a shuffle of channels.
    pub fn each_place(&mut self, shape: &[usize], body: &mut dyn FnMut(&mut Self, &Index)) {
        let lines = self.lines.len();
        let variables = self.variables;
        // The dimension and the extent of each loop.
        let mut nest: Vec<_> = shape.iter().copied().enumerate().collect();
        loop {
            self.cut = None;
            let mut wanted = None;
            self.loops(&Vec::from_iter(nest.iter().map(|one| one.1)), &mut |kernel, counters| {
                let mut at = vec![Affine::default(); shape.len()];
                for (counter, &(along, extent)) in counters.iter().zip(&nest) {
                    at[along] = Affine::default().plus(&at[along], extent as i64).plus(counter, 1);
                }
                body(kernel, &Index::Each(at));
                wanted = kernel.cut.take().and_then(|(name, run)| {
                    Some((counters.iter().position(|counter| counter.is_variable(&name))?, run))
                });
            });
            let Some((place, run)) = wanted else { return };
            let (along, extent) = nest[place];
            nest.splice(place..=place, [(along, extent / run), (along, run)]);
            self.lines.truncate(lines);
            self.variables = variables;
        }
    }

    /// The quotient and the remainder of an index that is not negative.
    pub fn divide(&mut self, index: &Affine, divisor: usize) -> (Affine, Affine) {
        index.divide(divisor as i64).unwrap_or_else(|| {
            self.divided = true;
            self.cut = self.cut.take().or_else(|| index.cut_for(divisor as i64));
            let operand = index.operand();
            let extent = index.range().1.max(0) as usize / divisor + 1;
            let quotient = self.define_index(&format!("{operand} / {divisor}"), extent);
            (quotient, self.define_index(&format!("{operand} % {divisor}"), divisor))
        })
    }

    /// An index along each dimension of `shape`.
    pub fn per_dimension(&mut self, index: &Index, shape: &[usize]) -> Vec<Affine> {
        let mut rest = match index {
            Index::Each(each) => return each.clone(),
            Index::Flat(flat) => flat.clone(),
        };
        let mut each = vec![Affine::default(); shape.len()];
        let Some(outermost) = shape.iter().position(|&extent| extent > 1) else { return each };
        for dimension in (outermost + 1..shape.len()).rev() {
            (rest, each[dimension]) = self.divide(&rest, shape[dimension]);
        }
        each[outermost] = rest;
        each
    }

    /// The parameter that points to a buffer.
    pub fn pointer(&mut self, buffer: BufferId, written: bool) -> String {
        let same = |known: &&Parameter| (known.buffer, known.written) == (buffer, written);
        if let Some(known) = self.parameters.iter().find(same) {
            return known.name.clone();
        }
        let number = self.parameters.iter().filter(|known| known.written == written).count();
        let name = format!("{}{number}", if written { "out" } else { "in" });
        self.parameters.push(Parameter { name: name.clone(), buffer, written });
        name
    }

    /// The C for an element of a stored value.
    pub fn place(&mut self, id: ValueId, index: &Index, written: bool) -> String {
        let buffer = self.memory.buffer_of(self.program, id);
        let ty = &self.program[id].ty;
        let pointer = self.pointer(buffer, written);
        let index = index.flat(&ty.shape);
        let text = format!("{pointer}[{index}]");
        let place = Place { pointer, element: ty.element, index };
        match written {
            true => self.last_written = Some(place),
            false => self.reads.push((id, place)),
        }
        text
    }

    /// Reads an element of a stored value, which may be one that this function writes.
    pub fn load(&mut self, id: ValueId, index: &Index, written: bool) -> String {
        let element = self.program[id].ty.element;
        let place = self.place(id, index, written);
        self.define(element, &self.profile.load(element, place))
    }

    pub fn store(&mut self, id: ValueId, index: &Index, value: &str) {
        let element = self.program[id].ty.element;
        let place = self.place(id, index, true);
        self.line(format!("{place} = {};", self.profile.stored(element, value)));
    }

    /// The function, without unused variables and parameters, unless it writes nothing.
    pub fn finish(mut self) -> Option<Function> {
        let mut read = HashSet::new();
        let mut body = Vec::new();
        for Line { depth, text, defines } in self.preparations.iter().chain(&self.lines).rev() {
            if defines.as_ref().is_none_or(|name| read.contains(&**name)) {
                read.extend(words(text));
                body.push(format!("{}{text}\n", "  ".repeat(*depth)));
            }
        }
        body.reverse();
        self.parameters.retain(|parameter| read.contains(&*parameter.name));
        self.parameters.sort_by_key(|parameter| parameter.written);
        self.parameters.last().filter(|parameter| parameter.written)?;
        let declare = |Parameter { name, buffer, written }: &Parameter| {
            let ty = c_type(self.profile.storage(self.memory[*buffer].element));
            format!("{}{ty} *restrict {name}", if *written { "" } else { "const " })
        };
        let parameters: Vec<_> = self.parameters.iter().map(declare).collect();
        let names: Vec<_> = self.parameters.iter().map(|parameter| &*parameter.name).collect();
        let is_long = self.parameters.iter().any(|p| self.memory[p.buffer].count >= LONG);
        let text = Text {
            parameters: parameters.join(", "),
            names: names.join(", "),
            body: body.concat(),
            is_long,
        };
        let arguments = self.parameters.iter().map(|parameter| parameter.buffer).collect();
        Some(Function { text, arguments, origins: self.origins })
    }
}

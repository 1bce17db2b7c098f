//! The loops that fill the buffers of one operation.

use mlkiln_stablehlo::Element;

use super::element::within;
use super::index::{Affine, Index};
use super::kernel::Kernel;
use crate::fusion::Placement;
use crate::options::Profile;
use crate::program::{Block, Indexing, Op, Value, ValueId, Window};

impl Kernel<'_> {
    /// Writes the loops that fill the buffers of `id`.
    pub fn write(&mut self, id: ValueId) {
        let program = self.program;
        let value = &program[id];
        let operands = &program[id].operands;
        if !matches!(value.op, Op::Copy(_) | Op::Product(_)) {
            self.origins.insert(value.origin);
        }
        match &value.op {
            Op::Pad(places) => {
                self.fill_margins(id, places);
                self.set_into(id, operands[0], &mut |_, at| {
                    let place =
                        |(at, &(start, step))| Affine::constant(start as i64).plus(at, step as i64);
                    Index::Each(at.iter().zip(places).map(place).collect())
                });
            }
            Op::Concatenate(along) => {
                let mut start = 0;
                for &part in operands {
                    self.set_into(id, part, &mut |_, at| {
                        let mut at = at.to_vec();
                        at[*along] = at[*along].shifted(start);
                        Index::Each(at)
                    });
                    start += program[part].ty.shape[*along] as i64;
                }
            }
            Op::DynamicUpdate => {
                let window = &program[operands[1]].ty.shape;
                self.copy(id, operands[0]);
                self.set_into(id, operands[1], &mut |k, at| {
                    k.window_at(id, window, &operands[2..], at)
                });
            }
            Op::Reduce(body) => self.reduce(value, body),
            Op::Scatter(indexing, body) => self.scatter(value, indexing, body),
            Op::Sort(before) => self.sort(value, before),
            Op::SelectAndScatter(windows, select, scatter) => {
                self.select_and_scatter(id, windows, select, scatter);
            }
            op => {
                let mut store = |kernel: &mut Self, index: &Index| {
                    let element = kernel.compute(id, index);
                    kernel.estimate_run(id, id, index);
                    kernel.store(id, index, &element);
                };
                let product = match op {
                    Op::Product(_) => Some(id),
                    Op::Map(_) | Op::Copy(_) => self.fused_product(operands),
                    _ => None,
                };
                match product {
                    Some(product) => self.product(product, Some(id), &mut store),
                    None => self.moving(self.move_to_compute(id), |kernel| {
                        kernel.sweep(&value.ty.shape, &mut store);
                    }),
                }
            }
        }
    }

    pub fn copy(&mut self, to: ValueId, from: ValueId) {
        self.sweep(&self.program[to].ty.shape, &mut |kernel, index| {
            let element = kernel.element(from, index);
            kernel.store(to, index, &element);
        });
    }

    fn fill(&mut self, to: ValueId, scalar: ValueId) {
        let element = self.element(scalar, &Index::ONLY);
        self.moving(self.move_to_read(scalar), |kernel| {
            kernel.sweep(&kernel.program[to].ty.shape, &mut |kernel, index| {
                kernel.store(to, index, &element)
            });
        });
    }

    /// Fills what the operand of the padding `id` leaves free.
    fn fill_margins(&mut self, id: ValueId, places: &[(usize, usize)]) {
        let program = self.program;
        let Value { ty, operands, .. } = &program[id];
        // One loop is less code, which Coral is short of.
        if places.iter().any(|&(_, step)| step > 1) || self.profile == Profile::Coral {
            return self.fill(id, operands[1]);
        }
        let inner = &program[operands[0]].ty.shape;
        let element = self.element(operands[1], &Index::ONLY);
        for (along, &(before, _)) in places.iter().enumerate() {
            let end = before + inner[along];
            let run: usize = ty.shape[along + 1..].iter().product();
            for (start, stop) in [(0, before), (end, ty.shape[along])] {
                let shape = [&inner[..along], &[(stop - start) * run]].concat();
                self.loops(&shape, &mut |kernel, at| {
                    let outer = (0..along).map(|d| at[d].shifted(places[d].0 as i64)).collect();
                    let first = Index::Each(outer).flat(&ty.shape);
                    let place = first.plus(&at[along].shifted((start * run) as i64), 1);
                    kernel.store(id, &Index::Flat(place), &element);
                });
            }
        }
    }

    /// Writes each element of `part` where `place` says.
    fn set_into(
        &mut self,
        to: ValueId,
        part: ValueId,
        place: &mut dyn FnMut(&mut Self, &[Affine]) -> Index,
    ) {
        let shape = &self.program[part].ty.shape;
        let mut store = |kernel: &mut Self, index: &Index| {
            let element = kernel.element(part, index);
            let at = kernel.per_dimension(index, shape);
            let place = place(kernel, &at);
            if kernel.placements[part.0] == Placement::Fused {
                kernel.estimate_run(part, to, &place);
            }
            kernel.store(to, &place, &element);
        };
        match self.fused_product(&[part]) {
            Some(product) => self.product(product, None, &mut store),
            None => self.moving(self.move_to_read(part), |k| k.each_place(shape, &mut store)),
        }
    }

    pub fn elements(&mut self, ids: &[ValueId], index: &Index) -> Vec<String> {
        ids.iter().map(|&id| self.element(id, index)).collect()
    }

    /// Updates in row-major order. An element that falls outside is dropped.
    fn scatter(&mut self, value: &Value, indexing: &Indexing, body: &Block) {
        let program = self.program;
        let results = &value.results;
        let indices = value.operands[results.len()];
        let updates = &value.operands[results.len() + 1..];
        results.iter().zip(&value.operands).for_each(|(&to, &from)| self.copy(to, from));
        self.loops(&program[updates[0]].ty.shape, &mut |kernel, at| {
            let mut to = Vec::new();
            let mut conditions = Vec::new();
            for (indexed, &extent) in indexing.dimensions.iter().zip(&program[results[0]].ty.shape)
            {
                let mut place = indexed.offset.map(|along| at[along].clone()).unwrap_or_default();
                if let Some(component) = indexed.start {
                    let start = kernel.element(indices, &indexing.component(at, component));
                    let element = program[indices].ty.element;
                    let size = indexed.size;
                    let name = kernel.fresh("j");
                    let start = format!("mk_clamp_{element}({start}, -{size}, {extent})");
                    let offset = if place == Affine::default() {
                        String::new()
                    } else {
                        format!(" + {place}")
                    };
                    kernel.line(format!("const int {name} = {start}{offset};"));
                    conditions.push(format!("{name} >= 0 && {name} < {extent}"));
                    place = Affine::variable(name, extent);
                }
                to.push(place);
            }
            kernel.guarded(&conditions, |kernel| {
                let to = Index::Each(to);
                let old: Vec<_> = results.iter().map(|&id| kernel.load(id, &to, true)).collect();
                let next = kernel.elements(updates, &Index::Each(at.to_vec()));
                let new = kernel.evaluate(body, [old, next].concat());
                results.iter().zip(&new).for_each(|(&id, new)| kernel.store(id, &to, new));
            });
        });
    }

    /// A merge sort of indices, which stays within bounds whatever the comparator does.
    fn sort(&mut self, value: &Value, before: &Block) {
        let inputs = &value.operands;
        let shape = &self.program[value.operands[0]].ty.shape;
        let rows = &shape[..shape.len() - 1];
        let n = shape[shape.len() - 1];
        if shape.contains(&0) {
            return;
        }
        let room = self.memory.buffer_of(self.program, value.results[inputs.len()]);
        let room = self.pointer(room, true);
        self.loops(rows, &mut |kernel, row| {
            let at = |place: Affine| Index::Each([row, &[place]].concat());
            let compare = |kernel: &mut Self| {
                let sides = ["from[b]", "from[a]"].map(|side| at(kernel.define_index(side, n)));
                let pairs = inputs.iter().flat_map(|&id| sides.iter().map(move |side| (id, side)));
                let pairs = pairs.map(|(id, side)| kernel.element(id, side)).collect();
                let first = kernel.evaluate(before, pairs).remove(0);
                kernel.line(format!("right = {first};"));
            };
            kernel.line(format!("int32_t *from = {room}, *to = {room} + {n};"));
            kernel.loops(&[n], &mut |kernel, i| kernel.line(format!("from[{0}] = {0};", i[0])));
            kernel.braces(&format!("for (int run = 1; run < {n}; run *= 2)"), |kernel| {
                kernel.braces(&format!("for (int low = 0; low < {n}; low += 2 * run)"), |kernel| {
                    kernel.line(format!("const int middle = low + run < {n} ? low + run : {n};"));
                    kernel
                        .line(format!("const int high = middle + run < {n} ? middle + run : {n};"));
                    kernel.braces(
                        "for (int k = low, a = low, b = middle; k < high; k++)",
                        |kernel| {
                            kernel.line("int right = a == middle;");
                            kernel.braces("if (!right && b < high)", compare);
                            kernel.line("to[k] = from[right ? b++ : a++];");
                        },
                    );
                });
                kernel.line("int32_t *const merged = to;");
                kernel.line("to = from;");
                kernel.line("from = merged;");
            });
            kernel.loops(&[n], &mut |kernel, i| {
                let from = at(kernel.define_index(&format!("from[{}]", i[0]), n));
                for (&result, element) in value.results.iter().zip(kernel.elements(inputs, &from)) {
                    kernel.store(result, &at(i[0].clone()), &element);
                }
            });
        });
    }

    fn select_and_scatter(
        &mut self,
        id: ValueId,
        windows: &[Window],
        select: &Block,
        scatter: &Block,
    ) {
        let program = self.program;
        let shape = &self.program[id].ty.shape;
        let [input, source, initial] = [0, 1, 2].map(|place| program[id].operands[place]);
        let sizes: Vec<_> = windows.iter().map(|window| window.size).collect();
        self.fill(id, initial);
        self.loops(&program[source].ty.shape, &mut |kernel, outer| {
            let best = kernel.variable(program[input].ty.element, "0");
            let chosen = kernel.variable(Element::I32, "-1");
            kernel.loops(&sizes, &mut |kernel, inner| {
                let place = |d: usize| {
                    inner[d].shifted(-windows[d].low).plus(&outer[d], windows[d].stride as i64)
                };
                let at: Vec<_> = (0..shape.len()).map(place).collect();
                let inside: Vec<_> =
                    at.iter().zip(shape).flat_map(|(at, &n)| within(at, n)).collect();
                kernel.guarded(&inside, |kernel| {
                    let at = Index::Each(at);
                    let next = kernel.element(input, &at);
                    let keep = kernel.evaluate(select, vec![best.clone(), next.clone()]).remove(0);
                    kernel.braces(&format!("if ({chosen} < 0 || !{keep})"), |kernel| {
                        kernel.line(format!("{best} = {next};"));
                        kernel.line(format!("{chosen} = {};", at.flat(shape)));
                    });
                });
            });
            kernel.line(format!("(void){best};"));
            kernel.braces(&format!("if ({chosen} >= 0)"), |kernel| {
                let to = Index::Flat(Affine::variable(&chosen, program[id].ty.count()));
                let pair = vec![
                    kernel.load(id, &to, true),
                    kernel.element(source, &Index::Each(outer.to_vec())),
                ];
                let new = kernel.evaluate(scatter, pair).remove(0);
                kernel.store(id, &to, &new);
            });
        });
    }
}

//! Computing one element of a value, and through it those of the values fused into it.

use mlkiln_stablehlo::Element;

use super::index::{Affine, Index};
use super::kernel::Kernel;
use crate::dialect::literal;
use crate::fusion::Placement;
use crate::program::{Axis, Block, Indexing, Op, ValueId};

impl Kernel<'_> {
    /// A name or a literal for the element of `id` at `index`.
    pub fn element(&mut self, id: ValueId, index: &Index) -> String {
        let value = &self.program[id];
        let index = if value.ty.count() == 1 { &Index::ONLY } else { index };
        let key = (id, Index::Flat(index.flat(&value.ty.shape)));
        if let Some(known) = self.known.iter().rev().find_map(|scope| scope.get(&key)) {
            return known.clone();
        }
        let name = match &value.op {
            Op::Constant(tensor) if value.ty.count() == 1 => literal(tensor, 0),
            _ if self.placements[id.0] == Placement::Fused => self.compute(id, index),
            _ => self.load(id, index, false),
        };
        self.known.last_mut().expect("a function has a scope").insert(key, name.clone());
        name
    }

    /// Computes the element of `id` at `index` from its operands, even if `id` has a buffer.
    pub fn compute(&mut self, id: ValueId, index: &Index) -> String {
        let program = self.program;
        let value = &program[id];
        let shape = &program[id].ty.shape;
        let operands = &value.operands;
        let element = value.ty.element;
        if !matches!(value.op, Op::View(_) | Op::Reshape | Op::Copy(_) | Op::Product(_)) {
            self.origins.insert(value.origin);
        }
        match &value.op {
            Op::Map(scalar) => {
                let names: Vec<_> = operands.iter().map(|&id| self.element(id, index)).collect();
                let from = program[operands[0]].ty.element;
                self.define(element, &self.profile.apply(*scalar, from, element, &names))
            }
            Op::Iota(along) => {
                let place = self.per_dimension(index, shape)[*along].to_string();
                let place = self.define(Element::I32, &place);
                self.define(element, &self.profile.convert(&place, Element::I32, element))
            }
            Op::Reshape => self.element(operands[0], &Index::Flat(index.flat(shape))),
            Op::Copy(_) => self.element(operands[0], index),
            Op::View(_) if program[operands[0]].ty.count() == 1 => {
                self.element(operands[0], &Index::ONLY)
            }
            Op::View(view) => {
                let at = self.per_dimension(index, shape);
                let along = |Axis { start, steps }: &Axis| {
                    steps
                        .iter()
                        .fold(Affine::constant(*start), |sum, &(d, step)| sum.plus(&at[d], step))
                };
                self.element(operands[0], &Index::Each(view.0.iter().map(along).collect()))
            }
            Op::Pad(places) => self.padded(id, places, index),
            Op::DynamicSlice => {
                let at = self.per_dimension(index, shape);
                let at = self.window_at(operands[0], shape, &operands[1..], &at);
                self.element(operands[0], &at)
            }
            Op::Gather(indexing) => self.gathered(id, indexing, index),
            Op::Product(_) => self.sum.clone().expect("a product is read inside its own loops"),
            op => unreachable!("{op:?} is not elemental"),
        }
    }

    fn padded(&mut self, id: ValueId, places: &[(usize, usize)], index: &Index) -> String {
        let program = self.program;
        let ty = &program[id].ty;
        let inner = program[id].operands[0];
        let at = self.per_dimension(index, &ty.shape);
        let at: Vec<_> =
            at.iter().zip(places).map(|(at, place)| at.shifted(-(place.0 as i64))).collect();
        let mut conditions = Vec::new();
        for ((at, &(_, step)), extent) in at.iter().zip(places).zip(&program[inner].ty.shape) {
            conditions.extend(within(at, (extent - 1) * step + 1));
            conditions.extend((step > 1).then(|| format!("{} % {step} == 0", at.operand())));
        }
        let fill = self.element(program[id].operands[1], &Index::ONLY);
        let result = self.variable(ty.element, &fill);
        self.guarded(&conditions, |kernel| {
            let at =
                at.iter().zip(places).map(|(at, place)| kernel.divide(at, place.1).0).collect();
            let value = kernel.element(inner, &Index::Each(at));
            kernel.line(format!("{result} = {value};"));
        });
        // If nothing else reads it, the compiler would call it unused.
        self.line(format!("(void){result};"));
        result
    }

    /// An integer element of `id`, brought into `0..=most`.
    pub fn clamped(&mut self, id: ValueId, index: &Index, most: usize) -> Affine {
        let element = self.program[id].ty.element;
        let value = self.element(id, index);
        self.define_index(&format!("mk_clamp_{element}({value}, 0, {most})"), most + 1)
    }

    /// The index into `whole` for `at` in a window at `starts`, which is moved so that it fits.
    pub fn window_at(
        &mut self,
        whole: ValueId,
        window: &[usize],
        starts: &[ValueId],
        at: &[Affine],
    ) -> Index {
        let shape = &self.program[whole].ty.shape;
        let along =
            |d: usize| self.clamped(starts[d], &Index::ONLY, shape[d] - window[d]).plus(&at[d], 1);
        Index::Each((0..shape.len()).map(along).collect())
    }

    fn gathered(&mut self, id: ValueId, indexing: &Indexing, index: &Index) -> String {
        let program = self.program;
        let operands = &self.program[id].operands;
        let at = self.per_dimension(index, &program[id].ty.shape);
        let mut from = Vec::new();
        for (indexed, extent) in indexing.dimensions.iter().zip(&program[operands[0]].ty.shape) {
            let start = indexed.start.map(|component| {
                self.clamped(
                    operands[1],
                    &indexing.component(&at, component),
                    extent - indexed.size,
                )
            });
            let offset = indexed.offset.map(|along| at[along].clone());
            from.push(start.unwrap_or_default().plus(&offset.unwrap_or_default(), 1));
        }
        self.element(operands[0], &Index::Each(from))
    }

    /// The results of a scalar block. Each block is written once in a function.
    pub fn evaluate(&mut self, block: &Block, arguments: Vec<String>) -> Vec<String> {
        let scope = self.known.last_mut().expect("a function has a scope");
        scope.extend(block.arguments.iter().map(|&id| (id, Index::ONLY)).zip(arguments));
        block.results.iter().map(|&id| self.element(id, &Index::ONLY)).collect()
    }
}

impl Indexing {
    /// Where one component of the index vector for `at` lies among the indices.
    pub(super) fn component(&self, at: &[Affine], component: usize) -> Index {
        let batch = self.batch.iter().map(|&along| at[along].clone());
        Index::Each(batch.chain([Affine::constant(component as i64)]).collect())
    }
}

/// The tests that `index` lies in `0..extent`, without those that always hold.
pub fn within(index: &Affine, extent: usize) -> impl Iterator<Item = String> {
    let (low, high) = index.range();
    let above = (low < 0).then(|| format!("{index} >= 0"));
    above.into_iter().chain((high >= extent as i64).then(|| format!("{index} < {extent}")))
}

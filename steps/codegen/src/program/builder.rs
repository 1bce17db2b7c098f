//! Adding values to a program, simplified as they come. Callers have verified the shapes.

use mlkiln_stablehlo::{Element, Number, Tensor, Type, Walk, strides};

use super::derived::Derived;
use super::fold;
use super::value::{Block, Op, Program, Scalar, Value, ValueId};
use super::view::{Axis, View};

/// The most elements that folding may add to a constant.
const FOLDED_GROWTH: usize = 1 << 22;

/// A program under construction.
#[derive(Default)]
pub struct Builder {
    pub program: Program,
    /// Whether operations on constants are done now.
    pub folds: bool,
    /// Whether products of floats use tiled kernels. Those of bytes always do.
    pub tiles: bool,
    /// Whether to keep tensors in the order that tiled kernels leave them in.
    pub keeps_order: bool,
    /// The operation that is being lowered.
    pub origin: &'static str,
    /// The number of the block that values are added to.
    block: usize,
    /// Whether the current block computes single elements.
    scalar: bool,
    /// How many blocks have been opened.
    blocks: usize,
    derived: Derived,
}

/// What to go back to when a block ends.
pub struct OuterBlock(usize, bool);

impl Builder {
    /// An empty program.
    pub fn new(folds: bool, tiles: bool) -> Self {
        Self { folds, tiles, keeps_order: tiles, ..Self::default() }
    }

    pub fn ty(&self, id: ValueId) -> &Type {
        &self.program[id].ty
    }

    pub fn shape(&self, id: ValueId) -> Vec<usize> {
        self.ty(id).shape.clone()
    }

    pub fn element(&self, id: ValueId) -> Element {
        self.ty(id).element
    }

    /// The tensor of `id`, if it is a constant.
    pub fn as_constant(&self, id: ValueId) -> Option<&Tensor> {
        match &self.program[id].op {
            Op::Constant(tensor) => Some(tensor),
            _ => None,
        }
    }

    /// Adds a value as it is.
    pub fn push(&mut self, ty: Type, op: Op, operands: &[ValueId]) -> ValueId {
        let block = self.block;
        let scalar = self.scalar;
        let origin = self.origin;
        let operands = operands.into();
        let results = Vec::new();
        self.program.values.push(Value { ty, op, operands, results, block, scalar, origin });
        ValueId(self.program.values.len() - 1)
    }

    /// Adds a value, unless it has no elements to compute.
    pub fn add(&mut self, ty: Type, op: Op, operands: &[ValueId]) -> ValueId {
        if ty.count() == 0 {
            return self.constant(Tensor::from_fn(ty, &mut |_| Number::Integer(0)));
        }
        self.push(ty, op, operands)
    }

    /// Adds an operation with any number of results.
    pub fn add_many(&mut self, types: Vec<Type>, op: Op, operands: &[ValueId]) -> Vec<ValueId> {
        let whole = self.push(Type::new(Element::Bool, []), op, operands);
        let results: Vec<_> =
            types.into_iter().map(|ty| self.push(ty, Op::Result(whole), &[])).collect();
        self.program.values[whole.0].results.clone_from(&results);
        results
    }

    /// Starts a block with these arguments.
    pub fn open(&mut self, arguments: &[Type], scalar: bool) -> (Block, OuterBlock) {
        let outer = OuterBlock(self.block, self.scalar);
        self.blocks += 1;
        (self.block, self.scalar) = (self.blocks, scalar || self.scalar);
        let arguments =
            arguments.iter().map(|ty| self.push(ty.clone(), Op::Argument, &[])).collect();
        (Block { number: self.block, arguments, results: Vec::new() }, outer)
    }

    /// Ends the block that [`open`](Self::open) started.
    pub fn close(&mut self, outer: OuterBlock) {
        OuterBlock(self.block, self.scalar) = outer;
    }

    /// Adds an [`Op::Copy`] of `id`.
    pub fn copy(&mut self, id: ValueId, may_take_over: bool) -> ValueId {
        self.push(self.ty(id).clone(), Op::Copy(may_take_over), &[id])
    }

    pub fn constant(&mut self, tensor: Tensor) -> ValueId {
        self.push(tensor.ty().clone(), Op::Constant(tensor), &[])
    }

    /// A tensor of `ty` whose elements are all `value`.
    pub fn filled(&mut self, ty: &Type, value: Number) -> ValueId {
        let scalar = self.constant(Tensor::scalar(ty.element, value));
        self.broadcast(scalar, &ty.shape, &[])
    }

    /// A tensor of the type of `id` whose elements are all `value`.
    pub fn filled_like(&mut self, id: ValueId, value: f64) -> ValueId {
        self.filled(&self.ty(id).clone(), Number::Float(value))
    }

    /// The tensor of `shape` whose elements `view` picks from `id`. Views of views are merged.
    pub fn view(&mut self, mut id: ValueId, shape: &[usize], view: View) -> ValueId {
        let ty = Type::new(self.element(id), shape);
        if ty.count() == 0 {
            return self.add(ty, Op::Reshape, &[]);
        }
        let mut view = view.without_idle_steps(shape);
        if let Op::View(inner) = &self.program[id].op {
            (view, id) = (view.through(inner), self.program[id].operands[0]);
        }
        let walk = view.walk(shape.len(), &self.ty(id).shape);
        let count = self.ty(id).count();
        let in_order =
            |((step, stride), extent): ((&i64, i64), &usize)| *extent == 1 || *step == stride;
        if ty.count() == count && walk.steps.iter().zip(strides(shape)).zip(shape).all(in_order) {
            return self.reshape_row_major(id, shape);
        }
        match self.as_constant(id).cloned() {
            Some(tensor) if self.folds && ty.count() <= count => {
                let recipe = format!("take {shape:?} {walk:?}");
                let taken = self.derived.get(&[&tensor], recipe, || tensor.take(shape, &walk));
                self.constant(taken)
            }
            _ => self.add(ty, Op::View(view), &[id]),
        }
    }

    /// Like [`reshape`](Self::reshape), whatever order `id` lies in.
    pub fn reshape_row_major(&mut self, mut id: ValueId, shape: &[usize]) -> ValueId {
        if let Op::Reshape = self.program[id].op {
            id = self.program[id].operands[0];
        }
        let ty = Type::new(self.element(id), shape);
        match self.as_constant(id) {
            _ if *self.ty(id) == ty => id,
            Some(tensor) => self.constant(tensor.reshape(shape)),
            None => match self.splat(id) {
                Some(scalar) => {
                    let scalar = self.constant(scalar.reshape(&[]));
                    self.broadcast(scalar, shape, &[])
                }
                None => self.add(ty, Op::Reshape, &[id]),
            },
        }
    }

    /// Dimension `d` of the result is `order[d]` of the operand.
    pub fn transpose(&mut self, id: ValueId, order: &[usize]) -> ValueId {
        let shape: Vec<_> = order.iter().map(|&from| self.ty(id).shape[from]).collect();
        self.view(id, &shape, View(inverse(order).into_iter().map(Axis::along).collect()))
    }

    /// Undoes [`transpose`](Self::transpose).
    pub fn untranspose(&mut self, id: ValueId, order: &[usize]) -> ValueId {
        self.transpose(id, &inverse(order))
    }

    /// Dimension `d` of the operand becomes `dimensions[d]`, and is repeated if its extent is 1.
    pub fn broadcast(&mut self, id: ValueId, shape: &[usize], dimensions: &[usize]) -> ValueId {
        let axis = |(&extent, &to)| if extent == 1 { Axis::default() } else { Axis::along(to) };
        self.view(id, shape, View(self.ty(id).shape.iter().zip(dimensions).map(axis).collect()))
    }

    /// The part of `shape` with a start and a step in each dimension.
    pub fn slice(
        &mut self,
        id: ValueId,
        shape: &[usize],
        ranges: impl Fn(usize) -> (i64, i64),
    ) -> ValueId {
        let axis = |along| Axis { start: ranges(along).0, steps: vec![(along, ranges(along).1)] };
        self.view(id, shape, View((0..shape.len()).map(axis).collect()))
    }

    /// Sets `id` into a tensor of `shape` that is otherwise the scalar `fill`.
    pub fn pad(
        &mut self,
        id: ValueId,
        fill: ValueId,
        shape: &[usize],
        places: Vec<(usize, usize)>,
    ) -> ValueId {
        let ty = Type::new(self.element(id), shape);
        if *self.ty(id) == ty {
            return id;
        } else if self.ty(id).count() == 0 {
            return self.broadcast(fill, shape, &[]);
        }
        if let Some((inner, fill)) =
            self.as_constant(id).cloned().zip(self.as_constant(fill).cloned())
            && self.folds
            && ty.count() <= inner.ty().count() + FOLDED_GROWTH
        {
            let mut walk = Walk::row_major(shape);
            for (stride, &(start, step)) in walk.steps.iter_mut().zip(&places) {
                walk.start += *stride * start as i64;
                *stride *= step as i64;
            }
            let padded =
                self.derived.get(&[&inner, &fill], format!("pad {shape:?} {walk:?}"), || {
                    let mut padded =
                        fill.take(shape, &Walk { start: 0, steps: vec![0; shape.len()] });
                    padded.put(&walk, &inner);
                    padded
                });
            return self.constant(padded);
        }
        self.add(ty, Op::Pad(places), &[id, fill])
    }

    /// Like [`concatenate`](Self::concatenate), whatever order the parts lie in.
    pub fn concatenate_row_major(
        &mut self,
        parts: &[ValueId],
        dimension: usize,
        ty: Type,
    ) -> ValueId {
        let known: Option<Vec<_>> = parts.iter().map(|&part| self.as_constant(part)).collect();
        match known {
            _ if parts.len() == 1 => parts[0],
            Some(known) if self.folds && ty.count() <= FOLDED_GROWTH => {
                let mut walk = Walk::row_major(&ty.shape);
                let mut whole = Tensor::from_fn(ty, &mut |_| Number::Integer(0));
                for part in known {
                    whole.put(&walk, part);
                    walk.start += walk.steps[dimension] * part.ty().shape[dimension] as i64;
                }
                self.constant(whole)
            }
            _ => self.add(ty, Op::Concatenate(dimension), parts),
        }
    }

    /// A function of the runtime whose result has the type of its operands.
    pub fn call(&mut self, name: &'static str, operands: &[ValueId]) -> ValueId {
        self.map(Scalar::Call(name), self.element(operands[0]), operands)
    }

    /// A function of the runtime whose result is a boolean.
    pub fn predicate(&mut self, name: &'static str, operands: &[ValueId]) -> ValueId {
        self.map(Scalar::Call(name), Element::Bool, operands)
    }

    pub fn select(&mut self, condition: ValueId, yes: ValueId, no: ValueId) -> ValueId {
        self.map(Scalar::Select, self.element(yes), &[condition, yes, no])
    }

    pub fn convert(&mut self, id: ValueId, element: Element) -> ValueId {
        if self.element(id) == element { id } else { self.map(Scalar::Convert, element, &[id]) }
    }

    pub fn bitcast(&mut self, id: ValueId, element: Element) -> ValueId {
        if self.element(id) == element { id } else { self.map(Scalar::Bitcast, element, &[id]) }
    }

    fn map(&mut self, scalar: Scalar, element: Element, operands: &[ValueId]) -> ValueId {
        let ty = Type::new(element, self.shape(operands[0]));
        if let Some(folded) = self.fold(scalar, &ty, operands) {
            return folded;
        }
        // It works in the order that the operands lie in, for the reason that layout.rs gives.
        let movable = |&id: &ValueId| matches!(self.program[id].op, Op::View(_) | Op::Constant(_));
        let order = operands.iter().find_map(|&id| self.stored_order(id));
        let Some(order) = order.filter(|_| operands.iter().all(movable)) else {
            return self.add_map(ty, scalar, operands);
        };
        let operands: Vec<_> = operands.iter().map(|&id| self.transpose(id, &order)).collect();
        let mapped = self.add_map(Type::new(element, self.shape(operands[0])), scalar, &operands);
        self.untranspose(mapped, &order)
    }

    /// The one element of a constant whose elements are all the same.
    pub(super) fn splat(&self, id: ValueId) -> Option<&Tensor> {
        self.behind_view(id).map(|(tensor, _)| tensor).filter(|tensor| tensor.ty().count() == 1)
    }

    /// The constant that `id` is, or is a view of.
    pub(super) fn behind_view(&self, id: ValueId) -> Option<(&Tensor, Option<&View>)> {
        match &self.program[id].op {
            Op::View(view) => Some((self.as_constant(self.program[id].operands[0])?, Some(view))),
            _ => Some((self.as_constant(id)?, None)),
        }
    }

    /// Folds under a broadcast that the operands share, so that no constant grows.
    fn fold(&mut self, scalar: Scalar, ty: &Type, operands: &[ValueId]) -> Option<ValueId> {
        let known = operands.iter().map(|&id| self.behind_view(id).filter(|_| self.folds));
        let known: Vec<_> = known.collect::<Option<_>>()?;
        let mut varied = known.iter().filter(|(tensor, _)| tensor.ty().count() != 1);
        let (first, view) = *varied.next().unwrap_or(&known[0]);
        if varied.any(|(tensor, other)| tensor.ty().shape != first.ty().shape || *other != view) {
            return None;
        }
        let tensors: Vec<_> = known.iter().map(|(tensor, _)| *tensor).collect();
        let folded = fold::map(scalar, &tensors, Type::new(ty.element, &*first.ty().shape))?;
        let view = view.cloned();
        let folded = self.constant(folded);
        Some(view.map_or(folded, |view| self.view(folded, &ty.shape, view)))
    }
}

fn inverse(order: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; order.len()];
    order.iter().enumerate().for_each(|(to, &from)| inverse[from] = to);
    inverse
}

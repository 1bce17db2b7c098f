//! Cheaper forms of what activations and quantisation do: keeping a float within constant bounds.
//! Each gives the same bits as the operations that it replaces.

use mlkiln_stablehlo::{Element, Number, Type};

use super::builder::Builder;
use super::value::{Op, Scalar, ValueId};

/// The largest bound of `whole_within`, far below where its arithmetic would stop being exact.
const LARGEST_BOUND: f64 = 65536.0;
/// How many operations may lie between a rounding and its bounds.
const MAX_STEPS: usize = 5;

impl Builder {
    /// Adds an [`Op::Map`], in a cheaper form if it has one.
    pub(super) fn add_map(&mut self, ty: Type, scalar: Scalar, operands: &[ValueId]) -> ValueId {
        let cheaper = match (scalar, operands) {
            (Scalar::Call(name @ ("max" | "min")), &[a, b]) => self.bounded(name, a, b),
            (Scalar::Convert, &[value]) if ty.element == Element::I32 => self.saturated(value),
            _ => None,
        };
        match cheaper {
            Some((name, operands)) => self.add(ty, Op::Map(Scalar::Call(name)), &operands),
            None => self.add(ty, Op::Map(scalar), operands),
        }
    }

    /// The maximum or minimum of floats, if one of them is a constant.
    fn bounded(&self, name: &str, a: ValueId, b: ValueId) -> Option<(&'static str, Vec<ValueId>)> {
        let (value, bound) = if self.splat(a).is_some() { (b, a) } else { (a, b) };
        let Number::Float(number) = self.splat(bound)?.get(0) else { return None };
        match name {
            _ if number.is_nan() || number.to_bits() == (-0.0f64).to_bits() => None,
            "max" if number == 0.0 => Some(("rectify", vec![value])),
            "max" => Some(("at_least", vec![value, bound])),
            _ => Some(("at_most", vec![value, bound])),
        }
    }

    /// The integer for a whole `f32` that has just been brought within whole bounds.
    fn saturated(&mut self, value: ValueId) -> Option<(&'static str, Vec<ValueId>)> {
        let ("at_most", &[raised, most]) = self.as_call(value)? else { return None };
        let (inner, least) = match self.as_call(raised)? {
            ("at_least", &[inner, least]) => (inner, self.splat(least)?.get(0).to_f64()),
            ("rectify", &[inner]) => (inner, 0.0),
            _ => return None,
        };
        let bounds = [least, self.splat(most)?.get(0).to_f64()];
        let are_plain =
            bounds.iter().all(|bound| bound.fract() == 0.0 && bound.abs() <= LARGEST_BOUND);
        let applies = self.element(value) == Element::F32 && self.is_whole(inner, MAX_STEPS);
        (applies && are_plain)
            .then(|| ("whole_within", vec![inner, self.filled_like(inner, least), most]))
    }

    fn as_call(&self, id: ValueId) -> Option<(&'static str, &[ValueId])> {
        let Op::Map(Scalar::Call(name)) = self.program[id].op else { return None };
        Some((name, &self.program[id].operands))
    }

    /// Whether no element of `id` can have a fraction.
    fn is_whole(&self, id: ValueId, steps: usize) -> bool {
        let value = &self.program[id];
        match &value.op {
            _ if !value.ty.element.is_float() => true,
            Op::Map(Scalar::Call("rint")) => true,
            Op::Constant(tensor) => {
                (0..value.ty.count()).all(|at| tensor.get(at).to_f64().fract() == 0.0)
            }
            Op::View(_) | Op::Reshape | Op::Map(Scalar::Convert | Scalar::Call("add")) => {
                steps > 0 && value.operands.iter().all(|&operand| self.is_whole(operand, steps - 1))
            }
            _ => false,
        }
    }
}

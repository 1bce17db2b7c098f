//! Cheaper forms of what activations and quantisation do: keeping a float within constant bounds.
//! Each gives the same bits as the operations that it replaces.

use mlkiln_stablehlo::{Element, Number, Type};

use super::builder::Builder;
use super::value::{Op, Scalar, ValueId};

/// The largest bound of `whole_within`, far below where its arithmetic would stop being exact.
const LARGEST_BOUND: f64 = 65536.0;
/// How many operations back a value's origin is looked for.
const MAX_STEPS: usize = 8;

fn is_small_and_whole(number: f64) -> bool {
    number.fract() == 0.0 && number.abs() <= LARGEST_BOUND
}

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
        let applies = self.element(value) == Element::F32 && self.is_whole(inner, MAX_STEPS);
        if !applies || !bounds.into_iter().all(is_small_and_whole) {
            return None;
        }
        let least = self.filled_like(inner, least);
        let Some((real, zero)) = self.as_rounding(inner) else {
            return Some(("whole_within", vec![inner, least, most]));
        };
        let name = if self.is_never_nan(real, MAX_STEPS) { "quantise_number" } else { "quantise" };
        Some((name, vec![real, self.filled_like(inner, zero), least, most]))
    }

    /// What `id` is the rounding of, and the zero point that has been added to that.
    fn as_rounding(&self, id: ValueId) -> Option<(ValueId, f64)> {
        let (rounded, zero) = match self.as_call(id)? {
            ("add", &[rounded, zero]) => (rounded, self.splat(zero)?.get(0).to_f64()),
            _ => (id, 0.0),
        };
        let ("rint", &[real]) = self.as_call(rounded)? else { return None };
        is_small_and_whole(zero).then_some((real, zero))
    }

    /// Whether `id` is an integer that has only been scaled, shifted and bounded by constants.
    fn is_never_nan(&self, id: ValueId, steps: usize) -> bool {
        let value = &self.program[id];
        let constant_is = |test: fn(f64) -> bool| {
            self.behind_view(value.operands[1]).is_some_and(|(tensor, _)| {
                (0..tensor.ty().count()).all(|at| test(tensor.get(at).to_f64()))
            })
        };
        let makes_none = match value.op {
            _ if !value.ty.element.is_float() => return true,
            Op::View(_) | Op::Reshape | Op::Map(Scalar::Convert) => true,
            Op::Map(Scalar::Call("rectify" | "at_least" | "at_most")) => true,
            Op::Map(Scalar::Call("add" | "sub")) => constant_is(f64::is_finite),
            Op::Map(Scalar::Call("mul" | "div")) => constant_is(f64::is_normal),
            _ => false,
        };
        makes_none && steps > 0 && self.is_never_nan(value.operands[0], steps - 1)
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

//! Arithmetic on constants. It gives the bits that the generated C would, or declines.

use mlkiln_stablehlo::{Element, Number, Tensor, Type};

use super::value::Scalar;

/// Applies `scalar` to tensors that have `ty`'s shape or a single element.
pub fn map(scalar: Scalar, operands: &[&Tensor], ty: Type) -> Option<Tensor> {
    let at = |operand: usize, index: usize| {
        operands[operand].get(if operands[operand].ty().count() == 1 { 0 } else { index })
    };
    let last = operands.len() - 1;
    let mut value: Box<dyn FnMut(usize) -> Number> = match scalar {
        Scalar::Bitcast => return Tensor::new(ty, operands[0].bytes().to_vec()),
        Scalar::Convert => return Some(operands[0].convert(ty.element)),
        Scalar::Select => {
            Box::new(|index| at(if at(0, index).to_f64() == 0.0 { 2 } else { 1 }, index))
        }
        // An f64 has more than twice the digits of the narrower types, so rounding twice is exact.
        Scalar::Call(name) if ty.element.is_float() => {
            let apply = on_floats(name)?;
            Box::new(move |index| {
                Number::Float(apply(at(0, index).to_f64(), at(last, index).to_f64()))
            })
        }
        Scalar::Call(name) if ty.element != Element::Bool => {
            let apply = on_integers(name)?;
            Box::new(move |index| match (at(0, index), at(last, index)) {
                (Number::Integer(a), Number::Integer(b)) => Number::Integer(apply(a, b)),
                _ => unreachable!("the operands have the type of the result"),
            })
        }
        Scalar::Call(_) => return None,
    };
    Some(Tensor::from_fn(ty, &mut value))
}

fn on_floats(name: &str) -> Option<fn(f64, f64) -> f64> {
    Some(match name {
        "add" => |a, b| a + b,
        "sub" => |a, b| a - b,
        "mul" => |a, b| a * b,
        "div" => |a, b| a / b,
        "neg" => |a, _| -a,
        "abs" => |a, _| a.abs(),
        "sqrt" => |a, _| a.sqrt(),
        "floor" => |a, _| a.floor(),
        "ceil" => |a, _| a.ceil(),
        _ => return None,
    })
}

fn on_integers(name: &str) -> Option<fn(i128, i128) -> i128> {
    Some(match name {
        "add" => |a, b| a + b,
        "sub" => |a, b| a - b,
        "mul" => i128::wrapping_mul,
        "div" => |a, b| a.checked_div(b).unwrap_or(-1),
        "rem" => |a, b| a.checked_rem(b).unwrap_or(a),
        "neg" => |a, _| -a,
        "max" => i128::max,
        "min" => i128::min,
        _ => return None,
    })
}

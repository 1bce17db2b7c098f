//! Recognising the operands of a product that are 8-bit integers, in whatever type they are held.
//!
//! A quantised model widens its bytes to `i32` or a float, takes a zero point off, and multiplies.
//! The same product of narrow integers is exact, and its weights take a quarter of the room.

use mlkiln_stablehlo::{Element, Number, Tensor, Type};

use crate::program::{Builder, Op, Scalar, ValueId};

/// How many operations may lie between the bytes and the product.
const MAX_STEPS: usize = 10;

/// The least and the greatest value of a tensor of integers.
type Bounds = (i64, i64);

/// The operands of a product as narrow integers.
pub struct ByteOperands {
    /// The left operand, as `i16`.
    pub left: ValueId,
    /// The right operand, as `i16`.
    pub right: ValueId,
    /// Whether all of the right operand fits `i8`. If not, it is constant.
    pub right_fits_a_byte: bool,
}

/// The operands as integers, if they are made of bytes and sums of `terms` products fit `i32`.
pub fn byte_operands(
    build: &mut Builder,
    [left, right]: [ValueId; 2],
    terms: usize,
) -> Option<ByteOperands> {
    let magnitude = |(least, most): Bounds| least.abs().max(most.abs());
    let of_left = bounds(build, left, MAX_STEPS).filter(|_| build.as_constant(left).is_none())?;
    let of_right = bounds(build, right, MAX_STEPS)?;
    let right_fits_a_byte = of_right.0 >= -128 && of_right.1 <= 127;
    let fits_bytes = right_fits_a_byte || build.as_constant(right).is_some();
    // A column's zero point and the rest of its weights are multiplied apart.
    let largest = magnitude(of_left) * (magnitude(of_right) + 128);
    let fits = fits_bytes && largest.checked_mul(terms as i64)? <= i32::MAX.into();
    fits.then(|| {
        let [left, right] = [left, right].map(|id| narrowed(build, id));
        ByteOperands { left, right, right_fits_a_byte }
    })
}

/// The bounds of `id`, if it is made of bytes and small whole constants, and each step fits `i16`.
fn bounds(build: &Builder, id: ValueId, steps: usize) -> Option<Bounds> {
    use Element::{F32, F64, I8, I16, I32, I64, U8};
    let value = &build.program[id];
    let operand = |place: usize| bounds(build, value.operands[place], steps.checked_sub(1)?);
    let found = match (&value.op, value.ty.element) {
        (Op::Constant(tensor), _) => bounds_of_constant(tensor)?,
        (_, I8) => (-128, 127),
        (_, U8) => (0, 255),
        (_, element) if ![I16, I32, I64, F32, F64].contains(&element) => return None,
        (Op::View(_) | Op::Reshape | Op::Map(Scalar::Convert), _) => operand(0)?,
        (Op::Pad(_), _) => operand(0).zip(operand(1)).map(|(a, b)| (a.0.min(b.0), a.1.max(b.1)))?,
        (Op::Map(Scalar::Call("sub")), _) => {
            operand(0).zip(operand(1)).map(|(a, b)| (a.0 - b.1, a.1 - b.0))?
        }
        _ => return None,
    };
    (found.0 >= -511 && found.1 <= 511).then_some(found)
}

fn bounds_of_constant(tensor: &Tensor) -> Option<Bounds> {
    (0..tensor.ty().count()).try_fold((0, 0), |(least, most): Bounds, index| {
        let value = tensor.get(index).to_f64();
        let whole = value as i64;
        (whole as f64 == value).then(|| (least.min(whole), most.max(whole)))
    })
}

/// The steps that [`bounds`] has followed, done in `i16`.
fn narrowed(build: &mut Builder, id: ValueId) -> ValueId {
    let value = &build.program[id];
    let shape = value.ty.shape.clone();
    let operands = value.operands.clone();
    match &value.op {
        Op::Constant(tensor) => build.constant(tensor.convert(Element::I16)),
        _ if value.ty.element.bytes() == 1 => build.convert(id, Element::I16),
        Op::View(view) => {
            let view = view.clone();
            let inner = narrowed(build, operands[0]);
            build.view(inner, &shape, view)
        }
        Op::Reshape => {
            let inner = narrowed(build, operands[0]);
            build.reshape_row_major(inner, &shape)
        }
        Op::Pad(places) => {
            let places = places.clone();
            let [inner, fill] = [0, 1].map(|place| narrowed(build, operands[place]));
            build.pad(inner, fill, &shape, places)
        }
        Op::Map(Scalar::Convert) => narrowed(build, operands[0]),
        _ => {
            let both = [0, 1].map(|place| narrowed(build, operands[place]));
            build.call("sub", &both)
        }
    }
}

/// The `i32`s that the `f64`s of `id` hold, if they were converted from those. ONNX's integer
/// convolutions come by that detour, since torch-mlir has only those of floats.
pub fn before_widening(build: &mut Builder, id: ValueId) -> Option<ValueId> {
    let mut steps = vec![id];
    while matches!(build.program[*steps.last()?].op, Op::View(_) | Op::Reshape) {
        steps.push(build.program[*steps.last()?].operands[0]);
        (steps.len() <= MAX_STEPS).then_some(())?;
    }
    let widened = &build.program[steps.pop()?];
    let is_widened = matches!(widened.op, Op::Map(Scalar::Convert))
        && (build.element(widened.operands[0]), widened.ty.element) == (Element::I32, Element::F64);
    let integers = *widened.operands.first().filter(|_| is_widened)?;
    Some(steps.iter().rfold(integers, |inner, &step| {
        let shape = build.shape(step);
        match &build.program[step].op {
            Op::View(view) => build.view(inner, &shape, view.clone()),
            _ => build.reshape_row_major(inner, &shape),
        }
    }))
}

/// Splits constant weights `[.., columns]` into an `i8` part and one `i32` for each column, whose
/// sum they are. It fails if a column spans more than a byte can.
pub fn split_zero_points(weights: &Tensor) -> Option<(Tensor, Tensor)> {
    let ty = weights.ty();
    let columns = *ty.shape.last()?;
    let at = |index| weights.get(index).to_f64() as i128;
    let mut spans = vec![(i128::MAX, i128::MIN); columns];
    for index in 0..ty.count() {
        let span = &mut spans[index % columns];
        *span = (span.0.min(at(index)), span.1.max(at(index)));
    }
    if spans.iter().any(|(least, most)| most - least > 255) {
        return None;
    }
    let offset = |column: usize| 0.clamp(spans[column].1 - 127, spans[column].0 + 128);
    let bytes = Tensor::from_fn(Type::new(Element::I8, &*ty.shape), &mut |index| {
        Number::Integer(at(index) - offset(index % columns))
    });
    let offsets = Type::new(Element::I32, [columns]);
    Some((bytes, Tensor::from_fn(offsets, &mut |column| Number::Integer(offset(column)))))
}

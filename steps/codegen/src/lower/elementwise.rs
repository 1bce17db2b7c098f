//! Operations on single elements.

use anyhow::{Context, Result, bail, ensure};
use mlkiln_stablehlo::{Attribute, Element, Number, Type};

use super::arguments::{Arguments, listed};
use super::bytes::before_widening;
use super::lowering::Lowering;
use super::reduction;
use crate::program::{Builder, Op, ValueId};

/// The element types that an operation takes.
#[derive(Clone, Copy)]
pub enum Accepts {
    Any,
    Numbers,
    Signed,
    Floats,
    Integers,
    Bits,
}

/// Checks that there are `count` operands of one accepted type.
pub fn check_operands(op: &Arguments, count: usize, accepts: Accepts) -> Result<()> {
    ensure!(op.ids.len() == count, "it takes {count} operands, not {}", op.ids.len());
    let same = op.types.iter().all(|ty| *ty == op.types[0]);
    ensure!(same, "the operands {} must have one type", listed(&op.types));
    let element = op.types[0].element;
    let accepted = match accepts {
        Accepts::Any => true,
        Accepts::Numbers => element != Element::Bool,
        Accepts::Signed => element.is_signed() || element.is_float(),
        Accepts::Floats => element.is_float(),
        Accepts::Integers => element.is_integer(),
        Accepts::Bits => !element.is_float(),
    };
    ensure!(accepted, "it is not defined for `{element}`");
    Ok(())
}

pub fn map(
    lowering: &mut Lowering,
    op: &Arguments,
    name: &'static str,
    count: usize,
    accepts: Accepts,
) -> Result<ValueId> {
    check_operands(op, count, accepts)?;
    Ok(lowering.build.call(name, &op.ids))
}

pub fn is_finite(lowering: &mut Lowering, op: &Arguments) -> Result<ValueId> {
    check_operands(op, 1, Accepts::Floats)?;
    Ok(lowering.build.predicate("finite", &op.ids))
}

fn integer(bytes: usize, signed: bool) -> Element {
    let fits = |e: &Element| e.is_integer() && e.bytes() == bytes && e.is_signed() == signed;
    Element::ALL.into_iter().find(fits).expect("each width has integers")
}

/// The bits of floats, as signed integers.
pub fn bits(build: &mut Builder, id: ValueId) -> ValueId {
    build.bitcast(id, integer(build.element(id).bytes(), true))
}

/// Values that compare as `id`'s do in the total order, where NaNs and zeros have places too.
pub fn total_order(build: &mut Builder, id: ValueId) -> ValueId {
    if !build.element(id).is_float() {
        return id;
    }
    let bits = bits(build, id);
    build.call("order", &[bits])
}

pub fn compare(lowering: &mut Lowering, op: &Arguments) -> Result<ValueId> {
    check_operands(op, 2, Accepts::Any)?;
    let attributes = &op.operation.attributes;
    let direction = attributes.word(&["", "comparison_direction"]).unwrap_or_default();
    let name = ["eq", "ne", "lt", "le", "gt", "ge"]
        .into_iter()
        .find(|n| n.eq_ignore_ascii_case(direction));
    let name = name.context("the direction must be EQ, NE, LT, LE, GT or GE")?;
    let says =
        |word: &str| attributes.0.iter().any(|(_, a)| matches!(a, Attribute::Word(w) if w == word));
    let element = op.types[0].element;
    let operands = op.operands::<2>()?.map(|id| match () {
        () if says("TOTALORDER") => total_order(&mut lowering.build, id),
        () if says("UNSIGNED") && element.is_signed() => {
            lowering.build.bitcast(id, integer(element.bytes(), false))
        }
        () => id,
    });
    Ok(lowering.build.predicate(name, &operands))
}

pub fn next_after(lowering: &mut Lowering, op: &Arguments) -> Result<ValueId> {
    check_operands(op, 2, Accepts::Floats)?;
    let build = &mut lowering.build;
    let [from, to] = op.operands()?;
    let both = [from, to].map(|id| bits(build, id));
    let stepped = build.call("step", &both);
    let stepped = build.bitcast(stepped, op.types[0].element);
    let apart = [build.predicate("lt", &[from, to]), build.predicate("gt", &[from, to])];
    let apart = build.call("or", &apart);
    let is_nan = build.predicate("ne", &[from, from]);
    let otherwise = build.select(is_nan, from, to);
    Ok(build.select(apart, stepped, otherwise))
}

/// `id` in the type `ty`, which it has already or is one element of.
fn spread(lowering: &mut Lowering, id: ValueId, ty: &Type) -> Result<ValueId> {
    let found = lowering.build.ty(id);
    let fits = found.element == ty.element && (found.rank() == 0 || found == ty);
    ensure!(fits, "an operand is {found}, where {ty} or one element of it is needed");
    Ok(if found == ty { id } else { lowering.build.broadcast(id, &ty.shape, &[]) })
}

pub fn select(lowering: &mut Lowering, op: &Arguments) -> Result<ValueId> {
    let [condition, yes, no] = op.operands()?;
    lowering.expect("the choices", &[yes, no], &[op.result()?.clone(), op.result()?.clone()])?;
    let condition =
        spread(lowering, condition, &Type::new(Element::Bool, lowering.build.shape(yes)))?;
    Ok(lowering.build.select(condition, yes, no))
}

pub fn clamp(lowering: &mut Lowering, op: &Arguments) -> Result<ValueId> {
    let [least, value, most] = op.operands()?;
    let least = spread(lowering, least, &op.types[1])?;
    let most = spread(lowering, most, &op.types[1])?;
    let raised = lowering.build.call("max", &[value, least]);
    Ok(lowering.build.call("min", &[raised, most]))
}

pub fn convert(lowering: &mut Lowering, op: &Arguments) -> Result<ValueId> {
    let [value] = op.operands()?;
    let element = op.result()?.element;
    let build = &mut lowering.build;
    let sums = (element == Element::I32).then(|| before_widening(build, value)).flatten();
    Ok(sums.unwrap_or_else(|| build.convert(value, element)))
}

/// Between widths, the narrower type has one more dimension, the lowest bits first.
pub fn bitcast(lowering: &mut Lowering, op: &Arguments) -> Result<ValueId> {
    let build = &mut lowering.build;
    let [value] = op.operands()?;
    let from = &op.types[0];
    let to = op.result()?;
    if (from.element == Element::Bool) != (to.element == Element::Bool) {
        bail!("a cast between `i1` and a wider type is not supported");
    } else if from.element.bytes() == to.element.bytes() {
        return Ok(build.bitcast(value, to.element));
    }
    let splits = from.element.bytes() > to.element.bytes();
    let (wide, narrow) = if splits { (from, to) } else { (to, from) };
    let parts = wide.element.bytes() / narrow.element.bytes();
    ensure!(narrow.shape == [&wide.shape[..], &[parts]].concat(), "{from} cannot become {to}");
    let word = Type::new(integer(wide.element.bytes(), false), &*narrow.shape);
    let place = build.add(word.clone(), Op::Iota(wide.rank()), &[]);
    let width = build.filled_like(place, 8.0 * narrow.element.bytes() as f64);
    let shift = build.call("mul", &[place, width]);
    let value = build.bitcast(value, integer(from.element.bytes(), false));
    let value = if splits {
        let repeated = build.broadcast(value, &word.shape, &Vec::from_iter(0..wide.rank()));
        let shifted = build.call("shr", &[repeated, shift]);
        build.convert(shifted, integer(to.element.bytes(), false))
    } else {
        let widened = build.convert(value, word.element);
        let shifted = build.call("shl", &[widened, shift]);
        reduction::combine(build, "or", 0, shifted, wide.rank())
    };
    Ok(build.bitcast(value, to.element))
}

pub fn reduce_precision(lowering: &mut Lowering, op: &Arguments) -> Result<ValueId> {
    check_operands(op, 1, Accepts::Floats)?;
    let parse = |format: &str| {
        let (exponent, mantissa) = format.strip_prefix('e')?.split_once('m')?;
        exponent.parse().ok().zip(mantissa.parse().ok())
    };
    let size = |name| op.attributes().size(&[name], None);
    let (exponent, mantissa): (usize, usize) = match op.operation.attributes.word(&["format"]) {
        Some(format) => parse(format).context("`format` must be like e5m10")?,
        None => (size("exponent_bits")?, size("mantissa_bits")?),
    };
    ensure!(exponent > 0, "it needs at least one exponent bit");
    // An f16 is computed as an f32, where a limit of its own five bits would flush its subnormals.
    let exponent = if op.types[0].element == Element::F16 && exponent >= 5 { 8 } else { exponent };
    let ty = Type::new(Element::I32, &*op.types[0].shape);
    let [exponent, mantissa] = [exponent, mantissa]
        .map(|bits| lowering.build.filled(&ty, Number::Integer(bits.min(64) as i128)));
    Ok(lowering.build.call("precision", &[op.ids[0], exponent, mantissa]))
}

/// `stablehlo.map` is a reduction over no dimensions whose body ignores the running value.
pub fn apply<'a>(lowering: &mut Lowering<'a>, op: &Arguments<'a>) -> Result<ValueId> {
    let [region] = op.regions()?;
    let result = op.result()?;
    op.first()?;
    ensure!(op.types.iter().all(|ty| ty.shape == result.shape), "the shapes must be the same");
    let scalars: Vec<_> = op.types.iter().map(|ty| Type::new(ty.element, [])).collect();
    let scalar = Type::new(result.element, []);
    let unused = lowering.build.push(scalar.clone(), Op::Argument, &[]);
    let mut body = lowering.scalar_block(region, &scalars, std::slice::from_ref(&scalar))?;
    body.arguments.insert(0, unused);
    let operands = [&op.ids[..], &[lowering.build.filled(&scalar, Number::Integer(0))]].concat();
    Ok(lowering.build.add_many(vec![result.clone()], Op::Reduce(body), &operands)[0])
}

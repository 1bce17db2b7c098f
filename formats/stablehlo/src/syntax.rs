//! The parts of an operation that hold no other operation: names, ranges and resources.

use crate::attribute::Attribute;
use crate::cursor::{Cursor, Parsed};
use crate::module::{Module, Operation, Region, Use};
use crate::tensor::Number;
use crate::types::Type;

pub(crate) fn operand(cursor: &mut Cursor<'_>) -> Parsed<Use> {
    let name = cursor.name("%")?.to_owned();
    let index = if cursor.next_is(b'#') && cursor.eat("#") { small_number(cursor)? } else { 0 };
    Ok(Use { name, index })
}

pub(crate) fn result_name(cursor: &mut Cursor<'_>) -> Parsed<(String, usize)> {
    let name = cursor.name("%")?.to_owned();
    Ok((name, if cursor.eat(":") { small_number(cursor)? } else { 1 }))
}

fn small_number(cursor: &mut Cursor<'_>) -> Parsed<usize> {
    let digits = cursor.take_while(|byte| byte.is_ascii_digit());
    digits.parse::<u16>().map(usize::from).map_err(|_| cursor.expected("a number below 65536"))
}

/// Reads `NAME: { ... }` or `NAME: "0x..."` in the block at the end of a file.
pub(crate) fn resources(cursor: &mut Cursor<'_>, module: &mut Module) -> Parsed<()> {
    /// A blob starts with its alignment.
    const HEADER: usize = 4;
    let name = cursor.name("")?;
    cursor.expect(":")?;
    if cursor.eat("{") {
        cursor.enter()?;
        cursor.list("}", |cursor| resources(cursor, module))?;
        cursor.leave();
    } else if cursor.sees("\"0x") {
        let mut bytes = cursor.hex()?;
        bytes.drain(..HEADER.min(bytes.len()));
        module.resources.insert(name.into(), bytes);
    } else {
        cursor.attribute()?;
    }
    Ok(())
}

/// The region that `applies NAME` stands for. Its names cannot be written, so they hide none.
pub(crate) fn applying(name: &str, ty: Type, outer: &Operation) -> Region {
    let named = |name: &str| Use { name: name.into(), index: 0 };
    let apply = Operation {
        name: name.into(),
        names: vec![("\"result".into(), 1)],
        operands: vec![named("\"left"), named("\"right")],
        results: vec![ty.clone()],
        position: outer.position,
        ..Operation::default()
    };
    let finish = Operation {
        name: "stablehlo.return".into(),
        operands: vec![named("\"result")],
        position: outer.position,
        ..Operation::default()
    };
    let arguments = vec![("\"left".into(), ty.clone()), ("\"right".into(), ty)];
    Region { arguments, operations: vec![apply, finish] }
}

/// Reads `[START:LIMIT:STRIDE, ...]`.
pub(crate) fn ranges(cursor: &mut Cursor<'_>, operation: &mut Operation) -> Parsed<()> {
    cursor.expect("[")?;
    let ranges = cursor.list("]", |cursor| {
        let start = cursor.plain_number()?;
        cursor.expect(":")?;
        let limit = cursor.plain_number()?;
        let stride = cursor.eat(":").then(|| cursor.plain_number()).transpose()?;
        Ok([start, limit, stride.unwrap_or(Attribute::Number(Number::Integer(1)))])
    })?;
    for (part, name) in ["start_indices", "limit_indices", "strides"].into_iter().enumerate() {
        let values = ranges.iter().map(|range| range[part].clone()).collect();
        operation.attributes.set(name, Attribute::List(values));
    }
    Ok(())
}

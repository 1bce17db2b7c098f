//! The pretty forms of operations, read into what the generic form would give.

use crate::cursor::{Cursor, Parsed};
use crate::parser::{Parser, operand};
use crate::{Attribute, Number, Operation, Region, Type, Use};

impl Parser<'_> {
    pub(crate) fn pretty(&mut self, operation: &mut Operation) -> Parsed<()> {
        match operation.name.as_str() {
            "stablehlo.reduce" => self.reduce(operation),
            "stablehlo.while" => self.while_loop(operation),
            "func.return" | "stablehlo.return" if !self.cursor.sees("%") => Ok(()),
            _ => self.usual(operation),
        }
    }

    /// Most forms are operands, `name = value` pairs and bare values in some order, then the types.
    pub(crate) fn usual(&mut self, operation: &mut Operation) -> Parsed<()> {
        loop {
            let cursor = &mut self.cursor;
            match cursor.peek() {
                Some(b':') => return self.signature(operation),
                Some(b',' | b'(' | b')') => cursor.offset += 1,
                Some(b'%') => operation.operands.push(operand(cursor)?),
                Some(b'{') => self.more_attributes(operation)?,
                Some(b'[') if operation.name == "stablehlo.slice" => ranges(cursor, operation)?,
                None | Some(b'}' | b'=') => return Err(cursor.expected("`:` and a type")),
                _ => {
                    let start = cursor.offset;
                    let name = cursor.word().filter(|_| cursor.eat("="));
                    if name.is_none() {
                        cursor.offset = start;
                    }
                    let literal = name.is_none() && cursor.sees("dense");
                    let value = cursor.attribute()?;
                    if literal {
                        return self.ends_with_literal(operation, value);
                    }
                    operation.attributes.set(name.unwrap_or_default(), value);
                }
            }
        }
    }

    /// A literal's type is also the operation's.
    fn ends_with_literal(&mut self, operation: &mut Operation, value: Attribute) -> Parsed<()> {
        if let Attribute::Dense(ty, _) | Attribute::Resource(ty, _) = &value
            && !operation.names.is_empty()
        {
            operation.results.push(ty.clone());
        }
        operation.attributes.set("value", value);
        self.cursor.eat(",");
        if self.cursor.eat_word("tolerance") {
            self.cursor.expect("=")?;
            operation.attributes.set("tolerance", self.cursor.attribute()?);
        }
        self.more_attributes(operation)
    }

    fn reduce(&mut self, operation: &mut Operation) -> Parsed<()> {
        let (cursor, mut initial) = (&mut self.cursor, Vec::new());
        while cursor.eat("(") {
            operation.operands.push(operand(cursor)?);
            cursor.expect("init")?;
            cursor.expect(":")?;
            initial.push(operand(cursor)?);
            cursor.expect(")")?;
            cursor.eat(",");
        }
        operation.operands.extend(initial);
        let applied = if cursor.eat_word("applies") { cursor.word() } else { None };
        cursor.expect("across")?;
        self.usual(operation)?;
        let body = match applied.zip(operation.results.first()) {
            Some((name, result)) => applying(name, Type::new(result.element, []), operation),
            None => {
                self.cursor.expect("reducer")?;
                let (mut left, mut right) = (Vec::new(), Vec::new());
                while self.cursor.sees("(") {
                    let mut pair = self.arguments()?.into_iter();
                    left.extend(pair.next());
                    right.extend(pair);
                }
                self.region([left, right].concat())?
            }
        };
        operation.regions.push(body);
        Ok(())
    }

    fn while_loop(&mut self, operation: &mut Operation) -> Parsed<()> {
        self.cursor.expect("(")?;
        let pairs = self.cursor.list(")", |cursor| {
            let name = cursor.name("%")?.to_owned();
            cursor.expect("=")?;
            Ok((name, operand(cursor)?))
        })?;
        let names: Vec<_>;
        (names, operation.operands) = pairs.into_iter().unzip();
        if !names.is_empty() {
            self.signature(operation)?;
        }
        if self.cursor.eat_word("attributes") {
            self.more_attributes(operation)?;
        }
        let arguments: Vec<_> = names.into_iter().zip(operation.results.clone()).collect();
        for keyword in ["cond", "do"] {
            self.cursor.expect(keyword)?;
            operation.regions.push(self.region(arguments.clone())?);
        }
        Ok(())
    }
}

/// The region that `applies NAME` stands for. Its names cannot be written, so they hide none.
fn applying(name: &str, ty: Type, outer: &Operation) -> Region {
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
fn ranges(cursor: &mut Cursor<'_>, operation: &mut Operation) -> Parsed<()> {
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

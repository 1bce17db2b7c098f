//! A small builder of modules in the compiler's `top` dialect.
//!
//! Attributes that are left out take the dialect's defaults. Names are written as they are, so they
//! must come from this crate's tables and never from a user's files.

use std::fmt::{self, Display, Write};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Element {
    F32,
    I32,
    U8,
}

/// A value of a module, with its type.
#[derive(Clone, Debug, PartialEq)]
pub struct Value {
    id: usize,
    element: Element,
    /// Empty for the value that stands for an absent operand.
    pub shape: Vec<u64>,
}

/// An absent operand.
pub const NONE: &Value = &Value { id: 0, element: Element::F32, shape: Vec::new() };

struct Type<'a>(&'a [u64], Element);

impl Display for Type<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.0.is_empty() {
            return f.write_str("none");
        }
        f.write_str("tensor<")?;
        self.0.iter().try_for_each(|size| write!(f, "{size}x"))?;
        f.write_str(match self.1 {
            Element::F32 => "f32>",
            Element::I32 => "si32>",
            Element::U8 => "ui8>",
        })
    }
}

impl Value {
    fn type_of(&self) -> Type<'_> {
        Type(&self.shape, self.element)
    }

    /// The size of the last axis.
    pub fn width(&self) -> u64 {
        self.shape.last().copied().unwrap_or(0)
    }

    /// The shape, with another size for the last axis.
    pub fn with_width(&self, width: u64) -> Vec<u64> {
        let mut shape = self.shape.clone();
        shape.pop();
        shape.push(width);
        shape
    }
}

/// Writes each item with `write`, and commas between them.
fn list<'a, T>(
    items: &'a [T],
    write: impl Fn(&mut fmt::Formatter, &T) -> fmt::Result + 'a,
) -> impl Display + 'a {
    fmt::from_fn(move |f| {
        items.iter().enumerate().try_for_each(|(i, item)| {
            f.write_str(if i == 0 { "" } else { ", " })?;
            write(f, item)
        })
    })
}

/// A float attribute that reads back as exactly `value`.
pub fn float(value: f64) -> String {
    format!("{value:.17e} : f64")
}

/// A module under construction.
#[derive(Default)]
pub struct Module {
    arguments: Vec<String>,
    body: String,
    values: usize,
}

impl Module {
    /// Adds an input of the net.
    pub fn input(
        &mut self,
        name: &str,
        shape: &[u64],
        element: Element,
        attributes: &str,
    ) -> Value {
        let (index, outer) = (self.arguments.len(), Type(shape, element));
        self.arguments.push(format!("%arg{index}: {outer} loc(unknown)"));
        let value = self.value(shape, Element::F32);
        let (id, inner, attributes) = (value.id, value.type_of(), braced(attributes));
        self.line(format_args!(
            "%{id} = \"top.Input\"(%arg{index}){attributes} : ({outer}) -> {inner} loc(\"{name}\")"
        ));
        value
    }

    /// Adds a weight, which the compiler looks up by name in the weight file.
    pub fn weight(
        &mut self,
        name: &str,
        shape: &[u64],
        element: Element,
        attributes: &str,
    ) -> Value {
        let value = self.value(shape, element);
        self.write("Weight", &[], attributes, &[&value], format_args!("\"{name}\""));
        value
    }

    /// Adds an operation with one result.
    pub fn op(
        &mut self,
        op: &str,
        name: &str,
        operands: &[&Value],
        attributes: &str,
        shape: &[u64],
    ) -> Value {
        let value = self.value(shape, Element::F32);
        self.write(op, operands, attributes, &[&value], format_args!("\"{name}\""));
        value
    }

    /// Adds an operation whose result has the shape of its first operand.
    pub fn map(&mut self, op: &str, name: &str, operands: &[&Value], attributes: &str) -> Value {
        self.op(op, name, operands, attributes, &operands[0].shape)
    }

    /// The part of `x` from the place `from` up to the place `to`.
    pub fn slice(&mut self, name: &str, x: &Value, from: [u64; 4], to: [u64; 4]) -> Value {
        let attributes = format!("ends = {to:?}, offset = {from:?}, steps = [1, 1, 1, 1]");
        let shape = [0, 1, 2, 3].map(|axis| to[axis] - from[axis]);
        self.op("Slice", name, &[x, NONE, NONE, NONE], &attributes, &shape)
    }

    /// `parts`, which have four axes, one after another along the last.
    pub fn join(&mut self, name: &str, parts: &[&Value]) -> Value {
        let shape = parts[0].with_width(parts.iter().map(|part| part.width()).sum());
        self.op("Concat", name, parts, "axis = 3 : si32", &shape)
    }

    /// `x`, which has four axes, twice along the last.
    pub fn twice(&mut self, name: &str, x: &Value) -> Value {
        self.op("Tile", name, &[x], "tile = [1, 1, 1, 2]", &x.with_width(2 * x.width()))
    }

    /// `x`, which has four axes, with the second and the last exchanged.
    pub fn swap_second_and_last(&mut self, name: &str, x: &Value) -> Value {
        let order = [0, 3, 2, 1];
        self.op(
            "Permute",
            name,
            &[x],
            &format!("order = {order:?}"),
            &order.map(|axis| x.shape[axis]),
        )
    }

    /// The rows of `table` that `numbers` names.
    pub fn gather(&mut self, name: &str, table: &Value, numbers: &Value) -> Value {
        let shape = [&numbers.shape[..], &table.shape[1..]].concat();
        self.op("Gather", name, &[table, numbers], "axis = 0 : si32", &shape)
    }

    /// The `count` largest values of a row, and their places.
    pub fn top_k(
        &mut self,
        [values, places]: [&str; 2],
        operands: &[&Value],
        count: u64,
    ) -> [Value; 2] {
        let results = [(); 2].map(|()| self.value(&[1, count], Element::F32));
        let attributes = format!("K = {count} : i64, axis = 1 : i64");
        let location = format_args!("fused[\"{values}\", \"{places}\"]");
        self.write("TopK", operands, &attributes, &results.each_ref(), location);
        results
    }

    /// The module's text. `attributes` are the module's own, in alphabetical order.
    pub fn finish(self, name: &str, attributes: &str, results: &[&Value]) -> String {
        let Self { arguments, body, .. } = self;
        let arguments = arguments.join(", ");
        let ids = list(results, |f, value| write!(f, "%{}", value.id));
        let types = list(results, |f, value| value.type_of().fmt(f));
        format!(
            "module @{name} attributes {{{attributes}}} {{\n  \
               func.func @main({arguments}) -> ({types}) {{\n    \
                 %0 = \"top.None\"() : () -> none loc(unknown)\n\
                 {body}    \
                 return {ids} : {types} loc(unknown)\n  \
               }} loc(unknown)\n\
             }} loc(unknown)\n"
        )
    }

    fn value(&mut self, shape: &[u64], element: Element) -> Value {
        self.values += 1;
        Value { id: self.values, element, shape: shape.to_vec() }
    }

    fn write(
        &mut self,
        op: &str,
        operands: &[&Value],
        attributes: &str,
        results: &[&Value],
        at: impl Display,
    ) {
        let ids = |values| list(values, |f, value: &&Value| write!(f, "%{}", value.id));
        let types = |values| list(values, |f, value: &&Value| value.type_of().fmt(f));
        let (open, close) = if results.len() == 1 { ("", "") } else { ("(", ")") };
        self.line(format_args!(
            "{} = \"top.{op}\"({}){} : ({}) -> {open}{}{close} loc({at})",
            ids(results),
            ids(operands),
            braced(attributes),
            types(operands),
            types(results),
        ));
    }

    fn line(&mut self, text: fmt::Arguments) {
        writeln!(self.body, "    {text}").expect("writing to a string");
    }
}

fn braced(attributes: &str) -> impl Display {
    fmt::from_fn(
        move |f| if attributes.is_empty() { Ok(()) } else { write!(f, " {{{attributes}}}") },
    )
}

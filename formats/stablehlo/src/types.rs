//! Tensor types with static shapes.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::cursor::{Cursor, Parsed};
use crate::limits::{MAX_ELEMENTS, MAX_RANK};

/// The type of a tensor's elements. Signless integers are signed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Element {
    Bool,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    F16,
    BF16,
    F32,
    F64,
}

impl Element {
    /// Every element type.
    #[rustfmt::skip]
    pub const ALL: [Self; 13] = [
        Self::Bool, Self::I8, Self::I16, Self::I32, Self::I64, Self::U8, Self::U16, Self::U32,
        Self::U64, Self::F16, Self::BF16, Self::F32, Self::F64,
    ];

    /// The element type's name in MLIR.
    pub fn name(self) -> &'static str {
        [
            "i1", "i8", "i16", "i32", "i64", "ui8", "ui16", "ui32", "ui64", "f16", "bf16", "f32",
            "f64",
        ][self as usize]
    }

    /// The type with this name in MLIR.
    pub fn named(name: &str) -> Option<Self> {
        let name = if name.starts_with("si") { &name[1..] } else { name };
        Self::ALL.into_iter().find(|element| element.name() == name)
    }

    /// The bytes of one element; a boolean takes one.
    pub fn bytes(self) -> usize {
        [1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8][self as usize]
    }

    /// Whether it is a floating-point type.
    pub fn is_float(self) -> bool {
        self >= Self::F16
    }

    /// Whether it is a 16-bit floating-point type.
    pub fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }

    /// Whether it is a signed integer type.
    pub fn is_signed(self) -> bool {
        (Self::I8..=Self::I64).contains(&self)
    }

    /// Whether it is an integer type other than boolean.
    pub fn is_integer(self) -> bool {
        (Self::I8..=Self::U64).contains(&self)
    }

    /// The least and the greatest value of a boolean or integer type.
    pub fn range(self) -> (i128, i128) {
        let bits = if self == Self::Bool { 1 } else { 8 * self.bytes() };
        if self.is_signed() {
            (-(1 << (bits - 1)), (1 << (bits - 1)) - 1)
        } else {
            (0, (1 << bits) - 1)
        }
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A tensor's type.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Type {
    /// The type of its elements.
    pub element: Element,
    /// The type's dimensions, the outermost first.
    pub shape: Vec<usize>,
}

impl Type {
    /// The type with these parts.
    pub fn new(element: Element, shape: impl Into<Vec<usize>>) -> Self {
        Self { element, shape: shape.into() }
    }

    /// How many dimensions it has.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// How many elements it has.
    pub fn count(&self) -> usize {
        self.shape.iter().fold(1, |count, &extent| count.saturating_mul(extent))
    }

    /// How many bytes its elements take.
    pub fn bytes(&self) -> usize {
        self.count().saturating_mul(self.element.bytes())
    }

    /// Whether it is within [`MAX_ELEMENTS`], even if its empty dimensions were not empty.
    pub fn is_within_limit(&self) -> bool {
        self.shape.iter().fold(1usize, |count, &n| count.saturating_mul(n.max(1))) <= MAX_ELEMENTS
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("tensor<")?;
        self.shape.iter().try_for_each(|extent| write!(f, "{extent}x"))?;
        write!(f, "{}>", self.element)
    }
}

/// The distance between neighbours along each dimension, in row-major order.
pub fn strides(shape: &[usize]) -> Vec<i64> {
    let mut strides = vec![1i64; shape.len()];
    for dimension in (1..shape.len()).rev() {
        strides[dimension - 1] = strides[dimension].saturating_mul(shape[dimension] as i64);
    }
    strides
}

impl Cursor<'_> {
    /// Reads a type. An unsupported one is noted and gives `None`, so that reading can go on.
    pub(crate) fn supported_type(&mut self) -> Parsed<Option<Type>> {
        let start = self.here();
        self.eat("!");
        let name = self.word().ok_or_else(|| self.expected("a type"))?;
        let inside = if self.next_is(b'<') { self.balanced()? } else { "" };
        let read = match name {
            "tensor" if !inside.is_empty() => tensor_type(&inside[1..inside.len() - 1]),
            _ => Err(format!("unsupported type `{}`", self.excerpt(start))),
        };
        Ok(read.map_err(|message| self.note(start, message)).ok())
    }

    /// Reads a type, with a stand-in for one that has been noted as unsupported.
    pub(crate) fn tensor_type(&mut self) -> Parsed<Type> {
        Ok(self.supported_type()?.unwrap_or(Type::new(Element::F32, [])))
    }

    /// Reads one type, or several in parentheses, each of which may have attributes.
    pub(crate) fn types(&mut self) -> Parsed<Vec<Type>> {
        if !self.eat("(") {
            return Ok(vec![self.tensor_type()?]);
        }
        self.list(")", |cursor| {
            let ty = cursor.tensor_type()?;
            cursor.skip_annotations()?;
            Ok(ty)
        })
    }
}

fn tensor_type(inside: &str) -> Result<Type, String> {
    let shown = || format!("tensor<{}>", crate::cursor::shorten(inside));
    let mut rest = inside.trim();
    let mut shape = Vec::new();
    while let Some((extent, after)) = rest.split_once('x') {
        match extent.trim() {
            "?" | "*" => return Err(format!("dynamic shape `{}`: fix its dimensions", shown())),
            digits if !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit()) => {
                shape.push(digits.parse().unwrap_or(usize::MAX));
            }
            _ => break,
        }
        if shape.len() > MAX_RANK {
            return Err(format!("`{}` has more than {MAX_RANK} dimensions", shown()));
        }
        rest = after.trim();
    }
    let unsupported = || format!("unsupported element type `{}`", crate::cursor::shorten(rest));
    let ty = Type::new(Element::named(rest).ok_or_else(unsupported)?, shape);
    match ty.is_within_limit() {
        true => Ok(ty),
        false => Err(format!("`{}` has more than {MAX_ELEMENTS} elements", shown())),
    }
}

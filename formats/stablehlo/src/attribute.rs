//! The constant arguments of operations.

use crate::tensor::{Number, Tensor};
use crate::types::Type;

/// The value of an attribute.
#[derive(Clone, Debug)]
pub enum Attribute {
    /// A number; `true` and `false` are 1 and 0.
    Number(Number),
    /// A string, a symbol, or the case of an enumeration.
    Word(String),
    /// `[...]` or `array<...>`.
    List(Vec<Attribute>),
    /// `{...}` or `#dialect.name<key = value, ...>`.
    Table(Attributes),
    /// `dense<...>`. The tensor has no dimensions if all elements are the same.
    Dense(Type, Tensor),
    /// `dense_resource<NAME>`.
    Resource(Type, String),
    /// Something that has no bearing on values.
    Opaque,
}

/// Attributes by name. Those that the pretty form writes without one have an empty name.
#[derive(Clone, Debug, Default)]
pub struct Attributes(pub Vec<(String, Attribute)>);

impl Attributes {
    /// The first attribute with one of `names`: the pretty and the generic form often differ.
    pub fn get(&self, names: &[&str]) -> Option<&Attribute> {
        self.0.iter().find(|(name, _)| names.contains(&name.as_str())).map(|(_, value)| value)
    }

    /// The first attribute with one of `names`, if it is a word.
    pub fn word(&self, names: &[&str]) -> Option<&str> {
        match self.get(names)? {
            Attribute::Word(word) => Some(word),
            _ => None,
        }
    }

    pub(crate) fn set(&mut self, name: &str, value: Attribute) {
        self.0.push((name.to_owned(), value));
    }
}

impl Attribute {
    /// All integers in it, in row-major order, if it holds nothing else and not too many.
    pub fn integers(&self) -> Option<Vec<i64>> {
        let whole = |number| match number {
            Number::Integer(value) => i64::try_from(value).ok(),
            Number::Float(_) => None,
        };
        match self {
            Self::Number(number) => Some(vec![whole(*number)?]),
            Self::List(items) => {
                Some(items.iter().map(Self::integers).collect::<Option<Vec<_>>>()?.concat())
            }
            Self::Dense(ty, held) if ty.count() <= 1024 => {
                (0..ty.count()).map(|index| whole(held.get(index % held.ty().count()))).collect()
            }
            _ => None,
        }
    }
}

//! A module as it was written.

use std::collections::BTreeMap;

use crate::attribute::Attributes;
use crate::diagnostic::Position;
use crate::types::Type;

/// Functions, and the blobs that their constants name.
#[derive(Debug, Default)]
pub struct Module {
    /// The functions, in order.
    pub functions: Vec<Function>,
    /// The bytes of each `dense_resource`.
    pub resources: BTreeMap<String, Vec<u8>>,
}

/// A function with a body.
#[derive(Debug)]
pub struct Function {
    /// The function's name, without the `@`.
    pub name: String,
    /// Whether it may be called from outside.
    pub public: bool,
    /// The function's result types, if the pretty form declared them.
    pub results: Option<Vec<Type>>,
    /// The function's arguments and operations.
    pub body: Region,
    /// Where it starts.
    pub position: Position,
}

/// One block of operations, the last of which returns.
#[derive(Debug, Default)]
pub struct Region {
    /// The names and types of its arguments.
    pub arguments: Vec<(String, Type)>,
    /// The region's operations.
    pub operations: Vec<Operation>,
}

/// `%name#index`.
#[derive(Clone, Debug)]
pub struct Use {
    /// The name, without the `%`.
    pub name: String,
    /// Which of the values with that name.
    pub index: usize,
}

/// One operation.
#[derive(Debug, Default)]
pub struct Operation {
    /// The operation's full name. That of a custom call is its target's, as in `@check.expect_eq`.
    pub name: String,
    /// The names of its results, each with how many it stands for.
    pub names: Vec<(String, usize)>,
    /// The values that it reads.
    pub operands: Vec<Use>,
    /// The operation's attributes and properties.
    pub attributes: Attributes,
    /// The operation's regions.
    pub regions: Vec<Region>,
    /// The types of its operands, if they were all written.
    pub operand_types: Option<Vec<Type>>,
    /// The types of its results.
    pub results: Vec<Type>,
    /// Where its name stands.
    pub position: Position,
}

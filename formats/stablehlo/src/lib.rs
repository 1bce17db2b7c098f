//! Reads StableHLO text, in its pretty and its generic form, into a tree of operations.
//!
//! It checks syntax, types and literals, and gives every operation the same shape whichever form it
//! was written in. It does not know what operations mean: their reader checks their constraints.

mod attribute;
mod cursor;
mod diagnostic;
mod literal;
mod module;
mod parser;
mod pretty;
mod tensor;
mod types;

mlkiln_logic::include_digests!();

pub use attribute::{Attribute, Attributes};
pub use diagnostic::{Diagnostic, Diagnostics, Position};
pub use module::{Function, Module, Operation, Region, Use};
pub use parser::parse;
pub use tensor::{Number, Tensor, Walk};
pub use types::{Element, Type, strides};

/// The most bytes of text.
pub const MAX_TEXT: u64 = 4 << 30;
/// The deepest nesting of regions and attributes.
pub const MAX_NESTING: usize = 48;
/// The most dimensions of a tensor.
pub const MAX_RANK: usize = 16;
/// The most elements of a tensor. Indices then fit a 32-bit `int` with room to spare.
pub const MAX_ELEMENTS: usize = 1 << 30;
/// The most operations in a module.
pub const MAX_OPERATIONS: usize = 1_000_000;

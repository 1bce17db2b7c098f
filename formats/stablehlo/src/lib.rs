//! Reads StableHLO text, in its pretty and its generic form, into a tree of operations.
//!
//! It checks syntax, types and literals, and gives every operation the same shape whichever form it
//! was written in. It does not know what operations mean: their reader checks their constraints.

mod attribute;
mod attribute_syntax;
mod cursor;
mod diagnostic;
mod limits;
mod literal;
mod module;
mod parser;
mod syntax;
mod tensor;
mod types;

mlkiln_logic::include_digests!();

pub use attribute::{Attribute, Attributes};
pub use diagnostic::{Diagnostic, Diagnostics, Position};
pub use limits::{MAX_ELEMENTS, MAX_NESTING, MAX_OPERATIONS, MAX_RANK, MAX_TEXT};
pub use module::{Function, Module, Operation, Region, Use};
pub use parser::parse;
pub use tensor::{Number, Tensor, Walk};
pub use types::{Element, Type, strides};

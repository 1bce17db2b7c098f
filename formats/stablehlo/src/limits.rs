//! The sizes beyond which a module is refused.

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

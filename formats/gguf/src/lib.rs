//! The header of a GGUF file: its short metadata, and where each tensor lies.
//!
//! The header's size and its counts are bounded, so a huge file that is no model is refused at once.
//! No tensor's values are read.

mod cursor;
mod header;

mlkiln_logic::include_digests!();

pub use header::{Header, Tensor};

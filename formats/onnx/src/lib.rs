//! Reads what an ONNX file says about itself: its inputs, its outputs and the data files it names.
//!
//! It needs no outside tool, so damage is named before a toolchain is installed. Whether the graph
//! makes sense is left to the tools.

mod summary;
mod wire;

mlkiln_logic::include_digests!();

pub use summary::{Dimension, Summary, Value, check_start};

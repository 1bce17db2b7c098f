//! An ONNX model as the input of a node: the file, and the data files that it names.
//!
//! The file's structure is read without any outside tool, so that damage and missing data are named
//! before a toolchain is installed. Whether its graph makes sense is left to the tools.

mod model;
mod summary;
mod wire;

mlkiln_logic::include_digests!();

pub use model::{MODEL_FILE, OnnxModel};
pub use summary::{Dimension, Summary, Value};

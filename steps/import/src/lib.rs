//! The nodes that read a model in one of the formats that training leaves it in.
//!
//! A [`Model`] is an ONNX file, a `torch.export` program or MLIR. It can be [lowered](lowering) by
//! torch-mlir, and the first two can be [run as they are](reference()) for checks to
//! compare with. Kinds with a converter of their own take just the [`OnnxModel`] and its
//! [`InputShapes`].

mod cut;
mod dialect;
mod ends;
pub mod lowering;
mod model;
mod onnx;
mod reference;
mod scripts;
mod shapes;

mlkiln_logic::include_digests!();

pub use cut::{FIXED_INPUTS, OUTPUT_NAMES, cut};
pub use ends::{FileEnds, checked_input};
pub use model::{Model, TRUST_REMOTE_CODE};
pub use onnx::{OnnxFiles, OnnxModel};
pub use reference::{reference, reference_file};
pub use scripts::REFERENCE_PACKAGE;
pub use shapes::{INPUT_SHAPES, InputShapes, Shape, describe_inputs};

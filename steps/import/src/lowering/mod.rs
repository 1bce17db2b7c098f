//! Lowering a model with torch-mlir, one [`Stage`] a node.
//!
//! Stages hand on bytecode, which keeps each op's origin for messages. Nothing before the
//! conversion depends on the backend, so targets that lower one model share those nodes.

mod backend;
mod census;
mod diagnosis;
mod form;
mod import;
mod opt;
mod stablehlo;
mod stages;

pub use backend::{Backend, Destination, Stage};
pub use import::{OnnxOperators, import};
pub use opt::{TEXT, TorchMlirOpt};
pub use stablehlo::to_stablehlo;
pub use stages::{Lowering, Passes};

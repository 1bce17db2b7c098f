//! The nodes that run a model on samples, beside the user's ONNX file in onnxruntime.

mod check;
mod eval;
mod subject;

pub use check::{Check, CheckedDataset, Verdict};
pub use eval::{OUTPUTS, evaluate, evaluate_in_interpreter, run_once};
pub use subject::{Probe, Reading, Subject};

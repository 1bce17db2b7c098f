//! The `cnn` kind: an ONNX model as a bmodel, by way of tpu_mlir's own scripts.
//!
//! ```text
//! ONNX -> :transform -+---------------+-> :deploy -+-> :combine
//!                     +-> :calibrate -+            +-> :check
//!                                                  +-> :emulate -> :scores -> :eval -> :gate
//! ```
//!
//! Each node is keyed on only what it uses. So one transform serves every chip and number format,
//! and one calibration every chip and batch size, also across targets. With `mixed_precision`, a
//! search between the calibration and the deploy finds the layers to keep out of int8.

mod arguments;
mod calibrate;
mod chip;
mod commands;
mod deploy;
mod idle;
mod keys;
mod layers;
mod measure;
mod misfits;
mod model_file;
mod pipeline;
mod scripts;
mod search;
mod shapes;
mod target;
mod transform;
mod transformed;

mlkiln_logic::include_digests!();

use mlkiln_plan::Kind;

/// `[cnn.NAME]` in Build.toml.
pub const KIND: Kind = Kind {
    name: "cnn",
    about: "An ONNX model, compiled to a bmodel for Sophgo's TPUs.",
    keys: keys::KEYS,
    plan: pipeline::plan,
    commands: commands::COMMANDS,
};

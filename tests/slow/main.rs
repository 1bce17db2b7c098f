//! The longest checks. They need upstream's Python, and are not part of CI.

#![allow(clippy::unwrap_used)]

mod calibration;
mod emulator;
mod eval;
mod gguf;
mod histories;
mod installed;
mod kills;
mod large;
mod large_blob;
mod logic;
mod onnx_node_tests;
mod pp_ocr;
mod published;
mod reproducible;
mod resnet_bmodels;
mod sequences;
mod vision;
mod weightless;

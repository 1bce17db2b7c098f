//! Comparisons with Sophgo's own tools, which need their Python environment.

#![allow(clippy::unwrap_used)]

mod act_order;
mod bridge;
mod cnn;
mod cnn_quality;
mod convert;
mod eval;
mod gguf;
mod llm;
mod meaning;
mod training;
mod verify;
mod vision;

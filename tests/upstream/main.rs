//! Comparisons with Sophgo's own tools, which need their Python environment.

mod act_order;
mod bridge;
mod cnn;
mod convert;
mod llm;
mod verify;

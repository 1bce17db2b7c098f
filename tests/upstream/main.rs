//! Comparisons with Sophgo's own tools, which need their Python environment.

mod act_order;
mod cnn;
mod bridge;
mod convert;
mod llm;
mod verify;

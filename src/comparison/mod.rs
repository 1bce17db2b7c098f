//! The answer of `eval` and `estimate`: the figures of several targets, side by side.

pub mod page;
mod plot;
mod rows;
pub mod text;

pub use rows::Comparison;

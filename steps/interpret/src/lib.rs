//! Runs a piece's MLIR, in the `top` dialect, on the host. It knows operations, and no model family.
//!
//! A [`Program`] is a module as a list of [`Step`]s, and a [`Net`] is a program with its weights.
//! Every value is [`Rows`] of float32, a row for each token. So one net serves any number of tokens,
//! whatever length its module was written for. Positions count from the start of each window, and
//! attention is causal, as the runtime's inputs make them on the device.
//!
//! Work is spread over rayon's pool in tiles of fixed sizes, so no result depends on the number of
//! threads. Another processor may round differently.
//!
//! ```text
//! generator            greedy generation with a chain of nets
//! net                  runs steps, all at once or one by one
//! scores               what a last net's scores say about the next token
//! attention, rowwise   the arithmetic of steps
//! product, weights     products of matrices; a step's weights in the form that it needs
//! lower                from a module's operations to steps
//! arranged             what is looked up for the three axes of a vision model's positions
//! program, syntax      steps; a module's text
//! matrix, rows, simd   weights as they are stored; values; vector instructions
//! ```

mod arranged;
mod attention;
mod generator;
mod lower;
mod matrix;
mod net;
mod product;
mod program;
mod rows;
mod rowwise;
mod scores;
mod simd;
mod syntax;
#[cfg(test)]
mod tests;
mod weights;

mlkiln_logic::include_digests!();

pub use attention::History;
pub use generator::Generator;
pub use lower::{first_unknown_operation, parse};
pub use matrix::{Codes, Element, Matrix};
pub use net::{Frame, Net};
pub use program::{Activation, MatrixWeights, Op, Program, Step, ValueId, WeightRef};
pub use rows::Rows;
pub use scores::{Comparison, Predictions};
pub use weights::Stored;

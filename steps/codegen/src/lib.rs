//! StableHLO in, dependency-free C out. It needs no outside tool.
//!
//! `lower` verifies the parsed module and turns it into a small `program`, `fusion` decides which
//! values are stored, and `emit` writes the C with the parts of `runtime` that it calls. The
//! [`harness`] makes a program of that C, for checks.

mod dialect;
mod emit;
mod fusion;
mod generate;
pub mod harness;
mod interface;
mod lower;
mod options;
mod program;
mod runtime;
#[cfg(test)]
mod tests;

mlkiln_logic::include_digests!();

pub use generate::generate;
pub use interface::{Generated, Interface};
pub use lower::supported_ops;
pub use options::{Options, Profile, TensorNames, Weights};

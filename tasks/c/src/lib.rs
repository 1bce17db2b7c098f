//! `[c.NAME]`: StableHLO in, dependency-free C out.
//!
//! The generator needs no outside tool. `lower` verifies the parsed module and turns it into a
//! small `program`, `fusion` decides which values are stored, and `emit` writes the C with the
//! parts of `runtime` that it calls. `nodes` compile and link that, and `check` runs it.

mod check;
pub mod commands;
mod compiler;
mod coral;
mod emit;
mod fusion;
mod generate;
mod harness;
mod kind;
mod lower;
mod nodes;
pub mod npy;
mod program;
mod runtime;
mod trial;

mlkiln_logic::include_digests!();

pub use generate::{Generated, Interface, Options, Profile, Weights, generate};
pub use harness::compare;
pub use kind::{KIND, program};
pub use lower::supported_ops;
pub use mlkiln_stablehlo::{Diagnostics, Element, Number, Tensor, Type};
pub use trial::{Trial, execute};

//! `[c.NAME]`: a model as dependency-free C.
//!
//! ```text
//! StableHLO -> :source -+-> :object --+-> :library, :shared or :elf
//!                       +-> :weights -+-> :program -> :check, :scores
//! ```
//!
//! `mlkiln-import` gives the StableHLO, and `mlkiln-codegen` writes the C. This crate compiles,
//! links and checks it.

mod check;
pub mod commands;
mod compare;
mod compiler;
mod coral;
mod keys;
mod kind;
pub mod npy;
mod objects;
mod plan;
mod runner;
mod scores;
mod source;
mod symbols;
mod target;
mod trial;

mlkiln_logic::include_digests!();

pub use compare::compare;
pub use kind::KIND;
pub use mlkiln_codegen::{
    Generated, Interface, Options, Profile, Weights, generate, supported_ops,
};
pub use mlkiln_stablehlo::{Element, Number, Tensor, Type};
pub use plan::program;
pub use trial::{Trial, execute};

//! The `llm` kind: a language model's checkpoint as a bmodel and its `config/`.
//!
//! A front end turns the checkpoint into pieces, each a module of MLIR with references to its weights.
//! There are two: `native`, in Rust, and `bridge`, which runs upstream's converters. `assemble` has the
//! pieces compiled or linked, combined and checked. A tensor that no piece reads stops the build.

mod adapter;
mod assemble;
mod bridge;
mod built;
mod checkpoint;
pub mod commands;
mod config_folder;
mod contract;
mod converters;
mod estimate;
mod eval;
mod gguf;
mod gguf_preview;
mod keys;
mod location;
mod native;
mod options;
mod outline;
mod piece_modes;
mod pitfalls;
mod plan;
mod reader;
mod route;
mod runtime;
mod stated;
mod summary;
mod text;
mod unread;

mlkiln_logic::include_digests!();

use mlkiln_plan::Kind;

pub use converters::{CONVERTERS, Converter};

/// `[llm.NAME]` in Build.toml.
pub const KIND: Kind = Kind {
    name: "llm",
    about: "A language model, compiled to a bmodel for Sophgo's TPUs.",
    keys: keys::KEYS,
    plan: plan::plan,
    commands: crate::commands::COMMANDS,
};

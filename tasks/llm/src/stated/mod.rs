//! The settings that a model's own files state. None that changes its arithmetic is passed over.
//!
//! Each source has a table, made from the library that defines it, which says of a key that it is
//! carried out, harmless or refused. The tables hold for both front ends.

pub mod adapter;
pub mod config;
pub mod gguf;
pub mod quantization;
mod table;
pub mod window;

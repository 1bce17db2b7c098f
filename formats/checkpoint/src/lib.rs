//! The files of a model in the Hugging Face layout: config.json, safetensors files and their index.
//!
//! Each reader is given a file's size and a function that reads a range of it. It reads a bounded
//! number of bytes, so a huge file that is no model is refused at once. No tensor's values are read.

pub mod adapter;
pub mod json;
pub mod names;
pub mod pickle;
pub mod quantize_config;
pub mod runtime_files;
pub mod safetensors;
pub mod shards;

mlkiln_logic::include_digests!();

//! GGUF files, read as llama.cpp reads them: the header, the blocks of the tensors, and the model and
//! tokenizer that they describe.
//!
//! The header's size and its counts are bounded, so a huge file that is no model is refused at once.
//! Nothing is allocated for a length before that many bytes have been found in the file.

mod blocks;
mod cursor;
mod header;
pub mod model;
mod pre_tokenizers;
pub mod split;
pub mod tokenizer;

mlkiln_logic::include_digests!();

pub use blocks::Kind;
pub use header::{Header, Metadata, Tensor};

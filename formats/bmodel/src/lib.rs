//! The bmodel file format: a 64-byte header, a flatbuffer of tables, and binary sections.
//!
//! This crate reads, edits and writes the header and the tables. Of the binary sections it knows only
//! a [`DynamicProgram`], so its work does not grow with a model's weights. A [`Table`] refers to the
//! sections by any type that the caller likes; in a file that is a [`Span`].

mod combine;
mod difference;
mod dynamic;
mod edit;
mod file;
mod flatbuffer;
mod net;
mod schema;
mod table;

mlkiln_logic::include_digests!();

pub use combine::combine;
pub use difference::differences;
pub use dynamic::DynamicProgram;
pub use file::{Bmodel, PAGE, padding, write_head};
pub use net::{Net, Port, Stage};
pub use table::{Span, Table};

#[cfg(test)]
mod tests;

//! The nets of a language model, each as a module and a list of where its weights come from.
//!
//! Building a net checks the name, type and shape of every tensor that it uses, and reads none of
//! their bytes. Operations and weights carry upstream's names, because the compiler lays weights out in
//! the order of their names.

mod block;
mod builder;
mod ends;
mod linear;
mod positions;
mod vit;

pub use block::Phase;
pub use builder::{Model, Net};
pub use vit::CORNERS;

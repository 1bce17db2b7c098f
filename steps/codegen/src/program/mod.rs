//! The small language that StableHLO is lowered to, and that C is written from.
//!
//! Calls are inlined and shapes are verified. Transposes, slices, broadcasts, reversals and sliding
//! windows are all one operation, the [`View`]; with it, a convolution, a matrix product and a
//! pooling are each a [`Op::Reduce`] of views.

mod bounds;
mod builder;
mod derived;
mod fold;
mod layout;
mod value;
mod view;

pub use builder::Builder;
pub use value::{
    Block, Indexed, Indexing, Op, PANEL, Product, Program, Scalar, Value, ValueId, Window,
};
pub use view::{Axis, View};

//! From MLIR in the `top` dialect to a bmodel for Sophgo's TPUs.
//!
//! A front end describes each [`Piece`] of a model; [`Compiler::add`] gives the node of its bmodel,
//! and [`combine`] the node of the whole. A piece is either compiled by `tpuc-opt`, or linked: its
//! weights are packed into a template that was compiled once for its shape. Both give the same
//! model, because a template is used only after the packer has reproduced the compiler's weights
//! for it bit for bit. `docs/linking.md` has the reasoning.

pub mod bmodel;
mod chip;
mod compile;
mod compiler;
mod deploy;
mod kernels;
mod link;
mod module;
mod npz;
pub mod pack;
mod tensor;
pub mod verify;
mod weight;

mlkiln_logic::include_digests!();

pub use bmodel::Bmodel;
pub use chip::{AddrMode, Chip, Quantize};
pub use compile::toolchain_job;
pub use compiler::{BMODEL, Compiler, IO_CONFIG, LOWERED, Part, Piece, combine, combine_checked};
pub use deploy::Deploy;
pub use npz::{StoredWeight, import_npz};
pub use weight::{DType, Weight};

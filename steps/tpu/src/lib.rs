//! From MLIR in the `top` dialect to a bmodel for Sophgo's TPUs.
//!
//! A front end describes each [`Piece`] of a model; [`Compiler::add`] gives the node of its bmodel,
//! and [`combine`] the node of the whole. A piece is either compiled by `tpuc-opt`, or linked: its
//! weights are packed into a template that was compiled once for its shape. Both give the same
//! model, because a template is used only after the packer has reproduced the compiler's weights
//! for it bit for bit. `docs/linking.md` has the reasoning.
//!
//! Each line of modules uses only lines below it:
//!
//! ```text
//! verify, runtime           checks of a finished piece; a whole bmodel on the emulator
//! unpack                    reads the weights of a finished piece back, to run it on the host
//! compiler                  adds a piece's node
//! link                      fills a template in
//! template                  compiles a shape with probe weights, and proves the result
//! compile, pack, combine    the real compiler; mlkiln's own packer; all pieces as one bmodel
//! kernels, piece, npz       what a compile is given
//! tensor, device            reads a weight's values; the device memory of a bmodel
//! module, weight, deploy    a piece's MLIR, values and options
//! float                     converts between element types
//! bmodel                    bmodels in the store
//! chip, dtype, paths, section, toolchain
//! ```

pub mod bmodel;
mod chip;
mod combine;
mod compile;
mod compiler;
mod deploy;
pub mod device;
mod dtype;
mod float;
mod kernels;
mod link;
mod module;
mod npz;
pub mod pack;
mod paths;
mod piece;
pub mod runtime;
mod section;
mod template;
mod tensor;
mod toolchain;
pub mod unpack;
pub mod verify;
mod weight;

mlkiln_logic::include_digests!();

pub use bmodel::Bmodel;
pub use chip::{AddrMode, Chip, Quantize};
pub use combine::{CombineInput, combine, combine_checked};
pub use compiler::Compiler;
pub use deploy::Deploy;
pub use dtype::DType;
pub use npz::{StoredWeight, import_npz};
pub use paths::{BMODEL, IO_CONFIG, LOWERED};
pub use piece::Piece;
pub use toolchain::toolchain_job;
pub use weight::Weight;

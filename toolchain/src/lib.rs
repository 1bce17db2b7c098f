//! Installs and identifies the outside tools that mlkiln drives.
//!
//! A tool has its identity before it is installed: the hash of its wheel, or of a Python
//! environment's pinned requirements. So a build that runs nothing neither downloads nor reads a
//! toolchain. When a job does need one, it is installed, or compared with the manifest made at its
//! install; one that differs is made again, and never runs under the old identity.

mod choice;
mod conda;
mod environment;
mod existing;
mod glibc;
pub mod host;
mod installed;
mod installs;
mod lazy;
mod manifest;
mod package;
mod patch;
mod permission;
mod pip;
mod prefix;
mod python;
mod section;
mod unpack;
mod wheel;

mlkiln_logic::include_digests!();

pub use choice::{cmake, python, tpu_mlir, update, wheel};
pub use conda::{Base, PYTHON_3_10};
pub use environment::{ENVIRONMENTS, Environment, ONNX_PYTHON, TORCH_PYTHON, UPSTREAM};
pub use glibc::{COMPILERS_GLIBC, require_glibc};
pub use installed::Installed;
pub use installs::{Installs, Listed};
pub use manifest::Origin;
pub use package::{CMAKE, PACKAGES, Package, Release, TORCH_MLIR, TPU_MLIR, TPU_MLIR_ENV};
pub use patch::Patch;
pub use python::Python;
pub use section::SECTION;

//! Shared caches, remote execution and cache bundles, on servers that teams already run.
//!
//! Every back end stores the same things, those of the Remote Execution API: an `ActionResult` for
//! each record, and chunks of blobs under their SHA-256. Nothing that a server sends is used before
//! it has been checked, and a server's fault costs one warning, not the build.
//!
//! What is not checked is whether a well-formed result is true: whoever can write to a cache
//! decides what its readers get. Async code stays inside the `grpc` module.

mod address;
mod backend;
pub mod bundle;
mod cache;
mod execute;
mod grpc;
mod health;
mod proto;
mod settings;
mod sha;
mod trust;
mod workers;

mlkiln_logic::include_digests!();

pub use cache::SharedFolder;
pub use settings::{Choices, Remotes, SECTION, Traffic};

//! Pinned, lazily fetched files from Hugging Face and ModelScope.
//!
//! Build.lock holds a revision's commit and the hash of each of its files. So a pinned model needs
//! no network until bytes are wanted that the cache of the hub's own client lacks, and no mirror or
//! edited cache can hand a build other bytes than the pinned ones.

mod checksum;
mod client;
mod download;
mod environment;
mod file;
mod hub;
mod listing;
mod modelscope;
mod repository;
mod retry;
mod snapshot;
mod spec;

pub use file::HubFile;
pub use snapshot::{Snapshot, snapshot, update};
pub use spec::Spec;

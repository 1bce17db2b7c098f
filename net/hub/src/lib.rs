//! Pinned, lazily fetched files from the Hugging Face hub.
//!
//! Build.lock holds a revision's commit and the hash of each of its files. So a pinned model needs
//! no network until bytes are wanted that the user's Hugging Face cache lacks, and no mirror or
//! edited cache can hand a build other bytes than the pinned ones.

mod checksum;
mod client;
mod environment;
mod file;
mod listing;
mod repository;
mod retry;
mod snapshot;
mod spec;

pub use file::HubFile;
pub use snapshot::{Snapshot, snapshot, update};
pub use spec::Spec;

//! Jobs through the crate's interface, with real processes.

mod excerpts;
mod job_digest;
mod running;

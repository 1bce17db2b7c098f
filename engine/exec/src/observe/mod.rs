//! Sees which files a command and its children use outside their private folder.
//!
//! A seccomp filter stops each system call that names a file until mlkiln has noted it, so static
//! programs are seen too. It is a record of honest programs, not a security boundary.

mod access;
mod calls;
mod exempt;
mod filter;
mod listener;
mod start;
mod trace;

pub use access::{Access, Observation, Use, list_folder};
pub(crate) use listener::Listener;
pub use start::observing_available;
pub(crate) use start::spawn_observed;
pub(crate) use trace::Trace;

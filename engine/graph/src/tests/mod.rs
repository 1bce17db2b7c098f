//! The scheduler through the crate's interface, on a real store.

mod bench;
mod dry_run;
mod healing;
mod keys;
mod required;
mod scheduling;

//! How mlkiln speaks HTTP, to the hub and to shared caches alike: the system's certificates, the
//! usual proxy variables, a few quick retries, and no wait without end.

mod client;
mod retry;
mod url;

pub use client::{client, trusted_roots};
pub use retry::{Backoff, is_transient};
pub use url::{escape, escape_path, redact, unescape};

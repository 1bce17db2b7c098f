//! How mlkiln speaks HTTP, to the hub and to shared caches alike: the system's certificates, the
//! usual proxy variables, a few quick retries, and no wait without end.

mod client;
mod failure;
mod proxy;
mod retry;
mod url;

pub use self::url::{escape, escape_path, redact, unescape};
pub use client::{Client, trusted_roots};
pub use failure::Failure;
pub use proxy::{InvalidProxy, proxy_for};
pub use retry::{Backoff, is_transient};

//! Part of a cache as one file, for CI systems that keep files between runs but offer no server.
//!
//! A bundle is a tar archive: an empty `mlkiln-bundle-1`, then `blobs/DIGEST`, then `results/KEY`,
//! then tar's end mark. It is trusted no more than a server: every entry is checked, and none is
//! ever used as a path.

mod export;
mod format;
mod import;

pub use export::export;
pub use format::Moved;
pub use import::import;

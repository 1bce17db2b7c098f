//! Blobs, results and file digests. This crate knows nothing of graphs.
//!
//! It guarantees that bytes which it hands out match their digest, whether they come from the
//! store, a remote or a user's file, and that a reader never sees half of a write. It does not
//! guarantee that anything stays: damage and eviction are misses, which the caller heals by making
//! the thing again. That is also why the cache is never synced to disk.

mod area;
mod blobs;
mod collector;
mod content;
mod digest;
mod files;
mod folders;
mod layout;
mod listing;
mod lock;
mod record;
mod relay;
mod scratch;
mod source;
mod space;
mod stamp;
mod store;
mod table;
mod tree_path;
mod upkeep;
mod uses;
mod verified;
mod waiting;
mod writeback;

pub use blobs::{BlobWriter, Lost};
pub use collector::{Collected, Collector, Limits};
pub use content::{Blob, Content, Mode, Tree, tree_digest};
pub use digest::{CacheKey, Digest};
pub use files::{Files, OpenFile};
pub use folders::{private_temp_dir, replace_file, user_dir, write_atomically, write_for_user};
pub use listing::Usage;
pub use lock::KeyLock;
pub use record::{Cost, Miss, Record};
pub use relay::write_behind;
pub use scratch::Scratch;
pub use source::{Changed, Fetch, Source};
pub use space::{Size, ensure_space, free_space};
pub use stamp::Stamp;
pub use store::{Origin, Remote, Store};
pub use table::{load_table, save_table};
pub use tree_path::TreePath;
pub use upkeep::{Inventory, Verified};
pub use waiting::{lock_folder, show_waits_with};
pub use writeback::flush_mapped_writes;

//! What differs for ModelScope: its API, and its client's cache. Both follow modelscope-hub 0.5.

pub(crate) mod cache;
pub(crate) mod listing;

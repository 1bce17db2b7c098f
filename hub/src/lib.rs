//! Pinned, lazily fetched files from the Hugging Face hub.

//! Files that lie in the cache and not in a user's folder: another target's outputs, and files that are
//! made for `config/`.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use mlkiln_cache::{Blob, Content, Fetch, Source, Store};
use parking_lot::Mutex;

use super::directory::PinnedFile;

type Provide = dyn Fn(&Store) -> Result<Blob> + Send + Sync;

/// A blob that is put into the cache, or checked there, when it is first read.
struct Stored {
    store: Store,
    provide: Box<Provide>,
    /// A failure is not kept, since the build may make a lost blob again.
    path: Mutex<Option<PathBuf>>,
}

impl Fetch for Stored {
    fn fetch(&self) -> Result<PathBuf> {
        let mut known = self.path.lock();
        if let Some(path) = &*known {
            return Ok(path.clone());
        }
        Ok(known.insert(self.store.checked_path((self.provide)(&self.store)?)?).clone())
    }
}

fn stored(
    store: &Store,
    provide: impl Fn(&Store) -> Result<Blob> + Send + Sync + 'static,
) -> Arc<dyn Fetch> {
    Arc::new(Stored { store: store.clone(), provide: Box::new(provide), path: Mutex::default() })
}

/// A file among a node's outputs.
pub fn output(store: &Store, content: Content) -> PinnedFile {
    let id = content.digest().to_string();
    let size = content.size();
    let as_one_blob = move |store: &Store| {
        if let [only] = content.sections[..] {
            return Ok(only);
        }
        let mut joined = store.writer()?;
        store.copy_to(&content, &mut joined)?;
        joined.finish()
    };
    PinnedFile { id, size, origin: stored(store, as_one_blob) }
}

/// The file `blob`, whose bytes `make` gives if they are read.
pub fn made(
    store: &Store,
    blob: Blob,
    make: impl Fn() -> Result<Vec<u8>> + Send + Sync + 'static,
) -> Source {
    Source::pinned(stored(store, move |store| store.put(&make()?)), 0, blob)
}

/// A file of indented JSON.
pub fn json(store: &Store, value: &impl serde::Serialize) -> Result<Source> {
    let bytes = (serde_json::to_string_pretty(value)? + "\n").into_bytes();
    Ok(made(store, Blob::of(&bytes), move || Ok(bytes.clone())))
}

//! A checkpoint on the Hugging Face hub.
//!
//! The index of a pinned revision is a cached result. With it, keys are known and a warm cache is
//! used without downloading or reading a single file of the model.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use mlkiln_cache::{Blob, CacheKey, Files, Source, Store, TreePath};
use mlkiln_checkpoint::runtime_files;
use mlkiln_hub::{HubFile, Snapshot};
use mlkiln_plan::NotDownloaded;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Checkpoint, Dtype, Tensor};

#[derive(Serialize, Deserialize)]
struct Index {
    config: Map<String, Value>,
    /// For each shard: name, type, shape, offset and content of its tensors.
    shards: BTreeMap<String, Vec<Stored>>,
    config_files: BTreeMap<TreePath, Blob>,
    missing_for_runtime: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Stored(String, Dtype, Vec<u64>, u64, Blob);

impl Checkpoint {
    /// Opens a pinned revision, calling it `name` in messages.
    pub fn open_hub(snapshot: &Snapshot, name: &str, files: &Files, store: &Store) -> Result<Self> {
        let file = |path: &str| -> Result<Arc<HubFile>> {
            snapshot.file(path).cloned().with_context(|| format!("{name} has no file {path}"))
        };
        let top_level =
            snapshot.files.iter().map(|file| file.name.clone()).filter(|name| !name.contains('/'));
        let file_names = top_level.collect();
        let contents: Vec<_> = snapshot.files.iter().map(|file| (&file.name, file.id())).collect();
        let key = CacheKey::of("checkpoint index", &(crate::logic::CHECKPOINT, contents));
        let index =
            store.memo(key, || {
                let (checkpoint, code) =
                    Self::index(name.to_owned(), Clone::clone(&file_names), files, |path| {
                        file(path)?.fetch()
                    })?;
                let mut index = Index {
                    config: checkpoint.config,
                    shards: BTreeMap::new(),
                    config_files: BTreeMap::new(),
                    missing_for_runtime: checkpoint.missing_for_runtime,
                };
                for (tensor, Tensor { dtype, shape, source, file, .. }) in checkpoint.tensors {
                    let shard = index.shards.entry(file[name.len() + 1..].to_owned()).or_default();
                    shard.push(Stored(tensor, dtype, shape, source.offset(), source.blob()));
                }
                for file in snapshot.files.iter().filter(|file| {
                    runtime_files::is_needed(&file.name) || code.contains(&file.name)
                }) {
                    index
                        .config_files
                        .insert(TreePath::new(&*file.name)?, files.file(&file.fetch()?)?.blob());
                }
                Ok(index)
            });
        let index = index.map_err(|error| match error.is::<NotDownloaded>() {
            true => {
                NotDownloaded { size: snapshot.files.iter().map(|file| file.size).sum() }.into()
            }
            false => error,
        })?;

        let mut tensors = BTreeMap::new();
        let mut config_files = BTreeMap::new();
        for (shard, stored) in index.shards {
            let remote = file(&shard)?;
            let file = Arc::<str>::from(format!("{name}/{shard}"));
            for Stored(name, dtype, shape, offset, blob) in stored {
                let source = Source::pinned(remote.clone(), offset, blob);
                tensors.insert(
                    name.clone(),
                    Tensor { name: name.into(), dtype, shape, source, file: file.clone() },
                );
            }
        }
        for (path, blob) in index.config_files {
            let source = Source::pinned(file(path.as_str())?, 0, blob);
            config_files.insert(path, source);
        }
        Ok(Self {
            name: name.to_owned(),
            config: index.config,
            tensors,
            config_files,
            missing_for_runtime: index.missing_for_runtime,
            file_names,
        })
    }
}

/// A whole file of the hub as a source. It is downloaded only if its digest is not in the cache.
pub fn hub_source(file: &Arc<HubFile>, files: &Files, store: &Store) -> Result<Source> {
    let key = CacheKey::of("hub file", &(crate::logic::CHECKPOINT, file.id()));
    let blob = store.memo(key, || Ok(files.file(&file.fetch()?)?.blob()))?;
    Ok(Source::pinned(file.clone(), 0, blob))
}

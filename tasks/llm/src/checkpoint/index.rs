//! What is read of a folder in the Hugging Face layout, in a form that can be cached.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail};
use mlkiln_cache::{Source, TreePath};
use mlkiln_checkpoint::runtime_files;
use mlkiln_checkpoint::safetensors::{self, Dtype};
use serde::{Deserialize, Serialize};

use super::directory::{Directory, Reading, Slice, Slices};
use super::tensor::Tensor;

/// A tensor's name, type, shape and bytes.
type Listed = (String, Dtype, Vec<u64>, Slice);

/// The tensors of some safetensors files, and the files for the runtime beside them.
#[derive(Serialize, Deserialize)]
pub struct Index {
    /// The tensors of each file.
    shards: BTreeMap<String, Vec<Listed>>,
    config_files: BTreeMap<TreePath, Slice>,
    /// What the runtime needs and the folder lacks, such as "tokenizer".
    pub missing_for_runtime: Vec<String>,
}

impl Index {
    /// Reads the headers of `shards`, and hashes their tensors and the files for the runtime.
    pub fn read(reading: &mut Reading, shards: &BTreeSet<String>) -> Result<Self> {
        let directory = reading.directory;
        // Every header is checked before any tensor is hashed.
        let mut opened = Vec::new();
        for shard in shards {
            let file = reading.open(shard).with_context(|| directory.unusable(shard))?;
            let entries = safetensors::parse(|range| file.read(range), file.size());
            opened.push((shard, entries.with_context(|| directory.unusable(shard))?, file));
        }
        let mut shards = BTreeMap::new();
        for (shard, entries, file) in opened {
            let ranges: Vec<_> =
                entries.iter().map(|entry| entry.offset..entry.offset + entry.size).collect();
            let tensors = entries.into_iter().zip(reading.slices(shard, &file, &ranges)?);
            let tensors =
                tensors.map(|(entry, slice)| (entry.name, entry.dtype, entry.shape, slice));
            shards.insert(shard.clone(), tensors.collect());
        }
        let found =
            runtime_files::survey(&directory.names(), |file, most| reading.start(file, most))
                .with_context(|| format!("cannot use {}", directory.name))?;
        let mut config_files = BTreeMap::new();
        for path in &directory.paths {
            if runtime_files::is_needed(path) || found.code.contains(path) {
                config_files.insert(TreePath::new(path)?, reading.whole(path)?);
            }
        }
        Ok(Self { shards, config_files, missing_for_runtime: found.missing })
    }

    /// Whether the name of some tensor has this `ending`.
    pub fn has_tensor_ending_in(&self, ending: &str) -> bool {
        self.shards.values().flatten().any(|tensor| tensor.0.ends_with(ending))
    }

    /// The tensors by name.
    pub fn tensors(
        &self,
        directory: &Directory,
        slices: &Slices,
    ) -> Result<BTreeMap<String, Tensor>> {
        let mut tensors = BTreeMap::<String, Tensor>::new();
        for (shard, stored) in &self.shards {
            let file: std::sync::Arc<str> = directory.label(shard).into();
            for (name, dtype, shape, slice) in stored {
                let source = slices.get(*slice)?;
                if let Some(other) = tensors.get(name).filter(|t| t.source.blob() != source.blob())
                {
                    bail!(
                        "{} and {file} hold different tensors named {name}; remove the stale file",
                        other.file
                    );
                }
                let tensor = Tensor {
                    name: name.as_str().into(),
                    dtype: *dtype,
                    shape: shape.clone(),
                    source,
                    file: file.clone(),
                    recipe: None,
                };
                tensors.insert(name.clone(), tensor);
            }
        }
        Ok(tensors)
    }

    /// The files for the runtime by path.
    pub fn config_files(&self, slices: &Slices) -> Result<BTreeMap<TreePath, Source>> {
        self.config_files
            .iter()
            .map(|(path, &slice)| Ok((path.clone(), slices.get(slice)?)))
            .collect()
    }
}

//! A model's files as an index: its configuration, its tensors and the files of `config/`.
//!
//! Every tensor is a slice of a file with a digest of its own, so nothing depends on how the checkpoint
//! is sharded, where it lies or when it was written. Opening one reads no tensor whose digest is
//! remembered.

mod folder;
pub mod hub;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use mlkiln_cache::{Files, Source, TreePath};
use mlkiln_checkpoint::json::{self, CONFIG};
use mlkiln_checkpoint::{adapter, quantize_config, runtime_files, safetensors, shards};
use serde_json::{Map, Value};

pub use self::folder::file_names;
pub use mlkiln_checkpoint::safetensors::Dtype;

/// A model in the Hugging Face layout.
#[derive(Clone)]
pub struct Checkpoint {
    /// The folder or `hf:` name, for messages.
    pub name: String,
    /// The contents of config.json, with the settings that a quantiser kept in a file of its own.
    pub config: Map<String, Value>,
    /// The tensors of its safetensors files. None if it has weights in another format only.
    pub tensors: BTreeMap<String, Tensor>,
    /// What the runtime gets in `config/`: tokenizer, chat template and the like.
    pub config_files: BTreeMap<TreePath, Source>,
    /// What the runtime needs and the model lacks, such as "tokenizer".
    pub missing_for_runtime: Vec<String>,
    /// The names of all files at its top level.
    pub file_names: BTreeSet<String>,
}

/// One tensor of a checkpoint.
#[derive(Clone, Debug)]
pub struct Tensor {
    /// The name that the tensor is stored under.
    pub name: Arc<str>,
    /// The type of the tensor's elements.
    pub dtype: Dtype,
    /// The tensor's dimensions.
    pub shape: Vec<u64>,
    /// The tensor's bytes.
    pub source: Source,
    /// The file that holds it, for messages.
    pub file: Arc<str>,
}

impl Checkpoint {
    /// A tensor that must be there.
    pub fn tensor(&self, name: &str) -> Result<&Tensor> {
        self.tensors.get(name).ok_or_else(|| {
            let files: BTreeSet<_> = self.tensors.values().map(|tensor| &*tensor.file).collect();
            let place = match files.first() {
                None => return anyhow!("{} has no .safetensors file with weights", self.name),
                Some(only) if files.len() == 1 => format!("{only} has"),
                Some(_) => format!("the {} .safetensors files of {} have", files.len(), self.name),
            };
            anyhow!(
                "{place} no tensor {name}, which config.json calls for; \
                 check that no shard is missing and that the files belong to one model"
            )
        })
    }

    /// `model_type` of config.json.
    pub fn model_type(&self) -> Option<&str> {
        self.config.get("model_type")?.as_str()
    }

    /// The path of config.json, for messages.
    pub fn config_name(&self) -> String {
        format!("{}/{CONFIG}", self.name)
    }

    /// Reads config.json and the shards' headers. `locate` gives the path of one of `file_names`.
    /// The caller fills `config_files`, and is given the names of the Python files that belong there.
    fn index(
        name: String,
        file_names: BTreeSet<String>,
        files: &Files,
        locate: impl Fn(&str) -> Result<PathBuf>,
    ) -> Result<(Self, BTreeSet<String>)> {
        adapter::refuse_alone(&name, &file_names)?;
        ensure!(
            file_names.contains(CONFIG),
            "{name} has no {CONFIG}, so it is not a Hugging Face model"
        );
        let unusable = |file: &str| format!("cannot use {name}/{file}");
        let read_json = |file: &str| {
            let file = files.open(&locate(file)?)?;
            json::parse(|range| file.read(range), file.size())
        };
        let mut config = read_json(CONFIG).with_context(|| unusable(CONFIG))?;
        let index = file_names.contains(shards::INDEX).then(|| read_json(shards::INDEX));
        let index = index.transpose().with_context(|| unusable(shards::INDEX))?;
        let shards =
            shards::choose(&file_names, index).with_context(|| format!("cannot use {name}"))?;

        // Every header is checked before any tensor is hashed.
        let mut opened = Vec::new();
        for shard in &shards {
            let file = files.open(&locate(shard)?).with_context(|| unusable(shard))?;
            let entries = safetensors::parse(|range| file.read(range), file.size());
            opened.push((shard, entries.with_context(|| unusable(shard))?, file));
        }
        let mut tensors = BTreeMap::<String, Tensor>::new();
        for (shard, entries, file) in opened {
            let ranges: Vec<_> =
                entries.iter().map(|entry| entry.offset..entry.offset + entry.size).collect();
            let shard: Arc<str> = format!("{name}/{shard}").into();
            for (entry, source) in entries.into_iter().zip(file.slices(&ranges)?) {
                if let Some(other) =
                    tensors.get(&entry.name).filter(|other| other.source.blob() != source.blob())
                {
                    bail!(
                        "{} and {shard} hold different tensors named {}; remove the stale file",
                        other.file,
                        other.name
                    );
                }
                let safetensors::Entry { name, dtype, shape, .. } = entry;
                tensors.insert(
                    name.clone(),
                    Tensor { name: name.into(), dtype, shape, source, file: shard.clone() },
                );
            }
        }
        // A model that was unpacked again may still have the quantiser's file.
        let is_packed = tensors.keys().any(|tensor| tensor.ends_with(".qweight"));
        let own_file = quantize_config::FILES.iter().find(|row| file_names.contains(row.0));
        if let Some((file, method)) = own_file.filter(|_| is_packed) {
            read_json(file)
                .and_then(|settings| quantize_config::merge(&mut config, settings, method))
                .with_context(|| unusable(file))?;
        }
        let read_start = |file: &str, most: u64| {
            let file = files.open(&locate(file)?)?;
            file.read(0..file.size().min(most))
        };
        let found = runtime_files::survey(&file_names, read_start)
            .with_context(|| format!("cannot use {name}"))?;
        let checkpoint = Self {
            name,
            config,
            tensors,
            config_files: BTreeMap::new(),
            missing_for_runtime: found.missing,
            file_names,
        };
        Ok((checkpoint, found.code))
    }
}

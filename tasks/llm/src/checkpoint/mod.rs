//! A model's files as an index: its configuration, its tensors and the files of `config/`.
//!
//! Every tensor is a slice of a file with a digest of its own, so nothing depends on how the checkpoint
//! is sharded, where it lies or when it was written. Opening one reads no tensor whose digest is
//! remembered.

pub mod directory;
pub mod index;
pub mod stored;
pub mod tensor;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, anyhow, bail, ensure};
use mlkiln_cache::{Source, TreePath};
use mlkiln_checkpoint::json::CONFIG;
use mlkiln_checkpoint::{adapter, quantize_config, shards};
use mlkiln_plan::Problem;
use serde_json::{Map, Value};

use self::directory::{Directory, Reading};
use self::index::Index;
pub use self::tensor::Tensor;
pub use mlkiln_checkpoint::safetensors::Dtype;

/// A model in the Hugging Face layout, or a GGUF file as if it were one.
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
    /// Whether `name` is a GGUF file, from whose header `config` and `config_files` are made.
    pub is_gguf: bool,
}

impl Checkpoint {
    /// A tensor that must be there.
    pub fn tensor(&self, name: &str) -> Result<&Tensor> {
        self.tensors.get(name).ok_or_else(|| {
            let files: BTreeSet<_> = self.tensors.values().map(|tensor| &*tensor.file).collect();
            let place = match files.first() {
                _ if self.is_gguf => {
                    return anyhow!("{} lacks the tensor that transformers calls {name}; convert the model again with llama.cpp", self.name);
                }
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
        if self.is_gguf { self.name.clone() } else { format!("{}/{CONFIG}", self.name) }
    }

    /// Reads config.json and the shards' headers, and hashes the tensors.
    pub fn open(directory: &Directory) -> Result<Self> {
        let ((config, index), slices) = directory.index("checkpoint", |reading| {
            let mut config = read_config(reading)?;
            let shards = shards::choose(&directory.names(), || reading.json(shards::INDEX));
            let shards = shards.with_context(|| format!("cannot use {}", directory.name))?;
            let index = Index::read(reading, &shards)?;
            // A model that was unpacked again may still have the quantiser's file.
            if index.has_tensor_ending_in(".qweight") {
                add_quantisers_file(reading, &mut config)?;
            }
            Ok((config, index))
        })?;
        Ok(Self {
            tensors: index.tensors(directory, &slices)?,
            config_files: index.config_files(&slices)?,
            missing_for_runtime: index.missing_for_runtime,
            ..Self::without_tensors(directory, config)
        })
    }

    /// Reads only the settings, for a command that fetches no weights.
    pub fn open_settings(directory: &Directory) -> Result<Self> {
        let (config, _) = directory.index("settings", |reading| {
            let mut config = read_config(reading)?;
            add_quantisers_file(reading, &mut config)?;
            Ok(config)
        })?;
        Ok(Self::without_tensors(directory, config))
    }

    fn without_tensors(directory: &Directory, config: Map<String, Value>) -> Self {
        Self {
            name: directory.name.clone(),
            config,
            tensors: BTreeMap::new(),
            config_files: BTreeMap::new(),
            missing_for_runtime: Vec::new(),
            file_names: directory.names(),
            is_gguf: false,
        }
    }
}

fn read_config(reading: &Reading) -> Result<Map<String, Value>> {
    let Directory { name, paths, .. } = reading.directory;
    if adapter::is_alone(paths) {
        let stated = reading.json(adapter::CONFIG).unwrap_or_default();
        let base = stated.get("base_model_name_or_path").and_then(Value::as_str);
        bail!(
            "{name} holds only an adapter, and not the model that it changes; name both:\n\
             model = {:?}\nadapter = {name:?}",
            base.map_or("THE BASE MODEL".to_owned(), as_written)
        );
    }
    let gguf = paths.iter().find(|path| path.ends_with(".gguf") && !path.starts_with("mmproj"));
    let has_weights =
        paths.iter().any(|path| path.ends_with(".safetensors") || path.ends_with(".bin"));
    if let Some(gguf) = gguf.filter(|_| !has_weights) {
        let problem = Problem::new(format_args!("{name} holds its weights only in GGUF files"));
        bail!(problem.help(format_args!("name one, as in {:?}", with_file(name, gguf))));
    }
    ensure!(paths.contains(CONFIG), "{name} has no {CONFIG}, so it is not a Hugging Face model");
    reading.json(CONFIG)
}

/// A model that PEFT knows by a path or by its name on the hub, as Build.toml names it.
fn as_written(base: &str) -> String {
    let on_hub = !base.starts_with(['.', '~', '/']) && base.matches('/').count() == 1;
    if on_hub && !std::path::Path::new(base).exists() {
        format!("hf:{base}")
    } else {
        base.to_owned()
    }
}

/// How Build.toml names a `file` of the `folder`. On the hub, the revision comes last.
fn with_file(folder: &str, file: &str) -> String {
    match folder.split_once('@').filter(|_| mlkiln_plan::is_on_hub(folder)) {
        Some((path, revision)) => format!("{path}/{file}@{revision}"),
        None => format!("{folder}/{file}"),
    }
}

fn add_quantisers_file(reading: &Reading, config: &mut Map<String, Value>) -> Result<()> {
    let directory = reading.directory;
    let own_file = quantize_config::FILES.iter().find(|row| directory.paths.contains(row.0));
    let Some((file, method)) = own_file else { return Ok(()) };
    quantize_config::merge(config, reading.json(file)?, method)
        .with_context(|| directory.unusable(file))
}

//! A model as upstream's converters are shown it: a private folder of links to just the files that
//! are in the keys. They would load any `.safetensors` or `.bin` file that lies beside the real ones.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, bail, ensure};
use fs_err as fs;
use mlkiln_cache::{Digest, Source, Store};
use mlkiln_checkpoint::json::{self, CONFIG};
use mlkiln_checkpoint::{pickle, shards};
use mlkiln_plan::{Planner, Settings};
use serde_json::Value;

use super::server::Folder;
use crate::checkpoint::Checkpoint;
use crate::checkpoint::hub::hub_source;
use crate::gguf::Gguf;
use crate::location::Location;
use crate::options::Options;

const GGUF: &str = "model.gguf";
const MMPROJ: &str = "mmproj.gguf";
const QUANTIZATION: &str = "quantization_config";

/// What a converter can read.
pub struct Model {
    /// What messages call the model.
    pub name: String,
    /// The tensors that are slices of a file. Pickled ones are not.
    pub tensors: BTreeMap<String, Source>,
    /// What every run of the converter is keyed on, by label: config.json or the GGUF headers, and
    /// any pickles and shipped code.
    pub common_inputs: BTreeMap<String, Source>,
    /// The digest of the tensors' names, types and shapes, unless a GGUF header holds them.
    pub shapes: Digest,
    /// `quantization_config`, with the settings that the quantiser kept in a file of its own.
    pub quantization: Option<Value>,
    /// The folder's files, each by any slice of it.
    files: BTreeMap<String, Source>,
    folder: Mutex<Option<Folder>>,
}

impl Model {
    /// A model in the Hugging Face layout.
    pub fn of_checkpoint(
        planner: &Planner,
        location: &Location,
        checkpoint: &Checkpoint,
        trust_remote_code: bool,
    ) -> Result<Self> {
        let pickles = shards::pickles(&checkpoint.file_names);
        let is_pickle = |name: &str| checkpoint.tensors.is_empty() && pickles.contains(&name);
        let mut common_inputs = BTreeMap::new();
        for name in &checkpoint.file_names {
            if let (true, Location::Folder(folder)) = (is_pickle(name), location) {
                let file = planner.files().open(&folder.join(name))?;
                pickle::check_start(|range| file.read(range), file.size())
                    .with_context(|| format!("cannot use {}/{name}", checkpoint.name))?;
            }
            if is_pickle(name) || (trust_remote_code && name.ends_with(".py")) {
                common_inputs.insert(name.clone(), whole_file(planner, location, name)?);
            }
        }
        ensure!(
            !checkpoint.tensors.is_empty() || common_inputs.keys().any(|name| is_pickle(name)),
            "{} has no .safetensors or .bin file with weights",
            checkpoint.name
        );
        let config = checkpoint.config_files.get(CONFIG).context("config.json is not a file")?;
        common_inputs.insert(CONFIG.to_owned(), config.clone());
        let mut files = common_inputs.clone();
        for tensor in checkpoint.tensors.values() {
            let shard = tensor.file.rsplit('/').next().unwrap_or_default();
            files.entry(shard.to_owned()).or_insert_with(|| tensor.source.clone());
        }
        let tensors = || checkpoint.tensors.iter();
        let shapes: Vec<_> = tensors().map(|(name, t)| (name, t.dtype, &t.shape)).collect();
        Ok(Self {
            name: checkpoint.name.clone(),
            tensors: tensors().map(|(name, t)| (name.clone(), t.source.clone())).collect(),
            common_inputs,
            shapes: Digest::of_value("tensor shapes", &shapes),
            quantization: checkpoint.config.get(QUANTIZATION).cloned(),
            files,
            folder: Mutex::default(),
        })
    }

    /// A GGUF file, with its vision half if it has one.
    pub fn of_gguf(
        planner: &Planner,
        settings: &Settings,
        options: &Options,
        path: &Path,
    ) -> Result<Self> {
        let open = |path: &Path| Gguf::open(path, planner.files());
        let mut parts = vec![(GGUF, open(path)?)];
        if parts[0].1.has_vision || options.mmproj.is_some() {
            let mmproj = match &options.mmproj {
                Some(written) => planner.path(settings, "mmproj", written)?,
                None => find_mmproj(settings, path)?,
            };
            parts.push((
                MMPROJ,
                open(&mmproj).map_err(|e| settings.problem("mmproj", format_args!("{e:#}")))?,
            ));
        }
        let files: BTreeMap<_, _> =
            parts.iter().map(|(name, gguf)| ((*name).to_owned(), gguf.header.clone())).collect();
        let header =
            |(name, source): (&String, &Source)| (format!("the header of {name}"), source.clone());
        let tensors = parts.into_iter().flat_map(|(_, gguf)| gguf.tensors);
        Ok(Self {
            name: options.model.clone(),
            tensors: tensors.map(|tensor| (tensor.name, tensor.source)).collect(),
            common_inputs: files.iter().map(header).collect(),
            shapes: Digest::of(""),
            quantization: None,
            files,
            folder: Mutex::default(),
        })
    }

    /// The number of bytes that a converter can read.
    pub fn size(&self) -> u64 {
        self.tensors.values().chain(self.common_inputs.values()).map(Source::size).sum()
    }

    /// The converter's arguments that name the model, after making its folder and downloading its files if need be.
    pub fn arguments(&self, store: &Store) -> Result<Vec<String>> {
        let mut slot = self.folder.lock().expect("no panic holds the lock");
        let folder = match &mut *slot {
            Some(folder) => folder,
            none => none.insert(self.lay_out(store)?),
        };
        let path = |name: &str| folder.0.join(name).to_string_lossy().into_owned();
        let model = if self.files.contains_key(GGUF) { path(GGUF) } else { path("") };
        let mut arguments = vec!["--model_path".to_owned(), model];
        if self.files.contains_key(MMPROJ) {
            arguments.extend(["--mmproj".to_owned(), path(MMPROJ)]);
        }
        Ok(arguments)
    }

    /// The bytes of config.json, which is the only file that a converter takes settings from.
    fn completed_config(&self, stored: Vec<u8>) -> Result<Vec<u8>> {
        let mut config = json::parse(|_| Ok(stored.clone()), stored.len() as u64)?;
        match &self.quantization {
            Some(whole) if config.get(QUANTIZATION) != Some(whole) => {
                config.insert(QUANTIZATION.to_owned(), whole.clone());
                Ok(serde_json::to_vec(&config)?)
            }
            _ => Ok(stored),
        }
    }

    fn lay_out(&self, store: &Store) -> Result<Folder> {
        let folder = Folder::new(store)?;
        for (name, source) in &self.files {
            match name.as_str() {
                CONFIG => fs::write(folder.0.join(name), self.completed_config(source.read()?)?)?,
                _ => fs::os::unix::fs::symlink(
                    std::path::absolute(source.path()?)?,
                    folder.0.join(name),
                )?,
            }
        }
        // One family learns from the index how its tensors are named.
        let names: BTreeMap<_, _> = self.tensors.keys().map(|name| (name, "")).collect();
        let index = serde_json::json!({ "weight_map": names });
        fs::write(folder.0.join("model.safetensors.index.json"), index.to_string())?;
        Ok(folder)
    }
}

fn whole_file(planner: &Planner, location: &Location, name: &str) -> Result<Source> {
    match location {
        Location::Folder(folder) | Location::Gguf(folder) => {
            planner.files().file(&folder.join(name))
        }
        Location::Hub(snapshot) => {
            let file = snapshot.file(name).with_context(|| format!("the hub has no {name}"))?;
            hub_source(file, planner.files(), planner.store())
        }
    }
}

/// The only `mmproj*.gguf` beside `model`.
fn find_mmproj(settings: &Settings, model: &Path) -> Result<PathBuf> {
    let folder = model.parent().unwrap_or(model);
    let mut found = Vec::new();
    for entry in fs::read_dir(folder)? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        let lower = name.to_lowercase();
        found.extend((lower.starts_with("mmproj") && lower.ends_with(".gguf")).then_some(name));
    }
    found.sort();
    let trouble = match &found[..] {
        [only] => return Ok(folder.join(only)),
        [] => "no mmproj*.gguf lies".to_owned(),
        _ => format!("{} all lie", found.join(", ")),
    };
    let problem =
        settings.problem("model", format_args!("it is a vision model, and {trouble} beside it"));
    bail!(problem.help("name the file of its vision half as `mmproj`"))
}

//! A model as upstream's converters are shown it: a private folder of links to just the files that
//! are in the keys. They would load any `.safetensors` or `.bin` file that lies beside the real ones.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use fs_err as fs;
use mlkiln_cache::{Digest, Source, Store};
use mlkiln_checkpoint::json::{self, CONFIG};
use mlkiln_checkpoint::names::unwrapped;
use mlkiln_checkpoint::{pickle, shards};
use mlkiln_plan::{NotDownloaded, Settings};
use mlkiln_tpu::Quantize;
use parking_lot::Mutex;
use serde_json::Value;

use super::server::Folder;
use crate::checkpoint::Checkpoint;
use crate::checkpoint::directory::Directory;
use crate::gguf::Gguf;
use crate::location::{Finder, Location};
use crate::options::Options;
use crate::reader::{Opened, Stored, open_gguf};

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
    /// The dtype that a converter is told where config.json has float32, which it does not know.
    half: &'static str,
    /// The folder's files, each by any slice of it.
    files: BTreeMap<String, Source>,
    folder: Mutex<Option<Folder>>,
}

impl Model {
    /// The model that has been `opened`.
    pub fn new(finder: Finder, options: &Options, opened: &Opened) -> Result<Self> {
        match &opened.stored {
            Stored::Folder(checkpoint) => {
                Self::of_checkpoint(&opened.location.directory, checkpoint, options)
            }
            Stored::Gguf(gguf) => Self::of_gguf(finder, opened, gguf),
        }
    }

    /// A model in the Hugging Face layout.
    fn of_checkpoint(
        directory: &Directory,
        checkpoint: &Checkpoint,
        options: &Options,
    ) -> Result<Self> {
        let pickles = shards::pickles(&checkpoint.file_names);
        let is_pickle = |name: &str| checkpoint.tensors.is_empty() && pickles.contains(&name);
        let mut common_inputs = BTreeMap::new();
        for name in &checkpoint.file_names {
            if is_pickle(name) || (options.trust_remote_code && name.ends_with(".py")) {
                let alone = directory.only(std::slice::from_ref(name));
                let (whole, slices) = alone.index("whole file", |reading| {
                    if is_pickle(name) {
                        let file = reading.open(name)?;
                        pickle::check_start(|range| file.read(range), file.size())
                            .with_context(|| directory.unusable(name))?;
                    }
                    reading.whole(name)
                })?;
                common_inputs.insert(name.clone(), slices.get(whole)?);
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
            half: match options.quantize.and_then(Quantize::half) {
                Some(Quantize::F16) => "float16",
                _ => "bfloat16",
            },
            files,
            folder: Mutex::default(),
        })
    }

    /// A GGUF file, with its vision half if it has one.
    fn of_gguf(finder: Finder, opened: &Opened, gguf: &Gguf) -> Result<Self> {
        let settings = finder.settings;
        ensure!(
            gguf.parts == 1,
            "{} is split, and upstream's converter reads one file; merge the parts with \
             `llama-gguf-split --merge`",
            gguf.name
        );
        let named = finder.find("mmproj")?;
        let vision = match &named {
            Some(location @ Location { gguf: Some(file), .. }) => Some((location, file.clone())),
            Some(_) => bail!(settings.problem("mmproj", "`mmproj` must be a .gguf file")),
            None if gguf.has_vision() => {
                Some((&opened.location, find_mmproj(settings, &opened.location.directory)?))
            }
            None => None,
        };
        let vision = vision.map(|(location, file)| {
            let name = location.directory.label(&file);
            open_gguf(finder.planner, location, &file, &name, opened.downloads)
        });
        let vision = vision.transpose().map_err(|error| match error.is::<NotDownloaded>() {
            true => error,
            false => settings.problem("mmproj", format_args!("{error:#}")).into(),
        })?;
        let parts =
            || [(GGUF, gguf)].into_iter().chain(vision.as_deref().map(|half| (MMPROJ, half)));
        let files: BTreeMap<_, _> =
            parts().map(|(name, gguf)| (name.to_owned(), gguf.header_bytes.clone())).collect();
        let header =
            |(name, source): (&String, &Source)| (format!("the header of {name}"), source.clone());
        let tensors = parts().flat_map(|(_, gguf)| gguf.header.tensors.iter().zip(&gguf.tensors));
        Ok(Self {
            name: gguf.name.clone(),
            tensors: tensors
                .map(|(tensor, bytes)| (tensor.name.clone(), bytes.0.clone()))
                .collect(),
            common_inputs: files.iter().map(header).collect(),
            shapes: Digest::of(""),
            quantization: None,
            half: "float16",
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
        let mut slot = self.folder.lock();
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
        let original = Value::from(json::parse(|_| Ok(stored.clone()), stored.len() as u64)?);
        let mut config = original.clone();
        if let Some(whole) = &self.quantization {
            config[QUANTIZATION] = whole.clone();
        }
        replace_float32(&mut config, self.half);
        Ok(if config == original { stored } else { serde_json::to_vec(&config)? })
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
        // One family learns from the index how its tensors are named. The loader takes from it the
        // stored name for each that a converter asks for.
        let stored = |name: &'_ String| {
            (
                Some(unwrapped(name))
                    .filter(|plain| !self.tensors.contains_key(plain))
                    .unwrap_or(name.clone()),
                name.clone(),
            )
        };
        let names: BTreeMap<_, _> = self.tensors.keys().map(stored).collect();
        let index = serde_json::json!({ "weight_map": names });
        fs::write(folder.0.join("model.safetensors.index.json"), index.to_string())?;
        Ok(folder)
    }
}

/// Gives `config`, and the models within it, the dtype `half` if they have float32.
fn replace_float32(config: &mut Value, half: &str) {
    for (key, value) in config.as_object_mut().into_iter().flatten() {
        match key.as_str() {
            "dtype" | "torch_dtype" if value == "float32" => *value = half.into(),
            _ => replace_float32(value, half),
        }
    }
}

/// The only `mmproj*.gguf` in `directory`.
fn find_mmproj(settings: &Settings, directory: &Directory) -> Result<String> {
    let is_vision = |name: &String| {
        let lower = name.to_lowercase();
        lower.starts_with("mmproj") && lower.ends_with(".gguf")
    };
    let found: Vec<_> = directory.names().into_iter().filter(is_vision).collect();
    let trouble = match &found[..] {
        [only] => return Ok(only.clone()),
        [] => "no mmproj*.gguf lies".to_owned(),
        _ => format!("{} all lie", found.join(", ")),
    };
    let problem =
        settings.problem("model", format_args!("it is a vision model, and {trouble} beside it"));
    bail!(problem.help("name the file of its vision half as `mmproj`"))
}

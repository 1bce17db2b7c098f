//! A GGUF model, in one file or several: each tensor is a slice with a digest of its own.
//!
//! The bridge takes it as it is. For the Rust front end it becomes a [`Checkpoint`] with transformers'
//! names, whose tensors are decoded as they are read.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, bail, ensure};
use mlkiln_cache::{Blob, CacheKey, Source, Store, TreePath};
use mlkiln_checkpoint::json::CONFIG;
use mlkiln_gguf::{Header, Kind, model, split, tokenizer};

use crate::checkpoint::directory::Directory;
use crate::checkpoint::tensor::{BlockPart, Blocks, Recipe};
use crate::checkpoint::{Checkpoint, Dtype, Tensor, stored};

/// The architectures whose vision half is a second file.
const VISION: &[&str] = &["qwen3vl", "qwen2vl", "qwen2_5vl", "mllama", "qwen35", "internvl_chat"];
/// The most rotary frequencies, which is half of the widest head.
const MAX_FREQUENCIES: u64 = 2048;

/// An opened GGUF model.
pub struct Gguf {
    /// What messages call it.
    pub name: String,
    /// The metadata of the first file, and the tensors of all.
    pub header: Header,
    /// The bytes of the first file before its tensors.
    pub header_bytes: Source,
    /// For each of the header's tensors: its bytes, and what messages call its file.
    pub tensors: Vec<(Source, Arc<str>)>,
    /// The number of files.
    pub parts: usize,
    /// The values of [`model::ROPE_DIVISORS`].
    rope_divisors: Option<Vec<f32>>,
    store: Store,
}

/// One file of a model. An `S` stands for some of its bytes.
#[derive(serde::Serialize, serde::Deserialize)]
pub struct Part<S> {
    header: Header,
    /// The bytes before the tensors, and then each tensor's.
    slices: Vec<S>,
    /// The bytes of [`model::ROPE_DIVISORS`], if this file has it.
    rope_divisors: Option<Vec<u8>>,
}

impl Gguf {
    /// Opens the model that `file` holds or is a part of, and hashes its tensors.
    pub fn open(directory: &Directory, file: &str, name: &str) -> Result<Self> {
        let files = split::parts(file);
        if let Some(missing) = files.iter().find(|file| !directory.paths.contains(*file)) {
            bail!(
                "the part {} of {name} is missing; download or copy it",
                directory.label(missing)
            );
        }
        let (parts, slices) = directory.only(&files).index("gguf", |reading| {
            let mut read = |at: usize| {
                let file = reading.open(&files[at])?;
                let hash = |ranges: &[_]| reading.slices(&files[at], &file, ranges);
                Part::read(|range| file.read(range), file.size(), at, files.len(), hash)
            };
            let read = |at| read(at).with_context(|| directory.unusable(&files[at]));
            (0..files.len()).map(read).collect::<Result<Vec<_>>>()
        })?;
        Self::of_parts(directory, &files, name, parts, |slice| slices.get(*slice))
    }

    /// The model whose `files` hold these `parts`. `source` gives the bytes that an `S` stands for.
    pub fn of_parts<S>(
        directory: &Directory,
        files: &[String],
        name: &str,
        parts: Vec<Part<S>>,
        source: impl Fn(&S) -> Result<Source>,
    ) -> Result<Self> {
        let first = parts.first().context("a model has a file")?;
        let mut gguf = Self {
            name: name.to_owned(),
            header: Header { tensors: Vec::new(), ..first.header.clone() },
            header_bytes: source(first.slices.first().context("a file has a header")?)?,
            tensors: Vec::new(),
            parts: parts.len(),
            rope_divisors: None,
            store: directory.store.clone(),
        };
        for (part, file) in parts.into_iter().zip(files) {
            let file = Arc::<str>::from(directory.label(file));
            gguf.header.tensors.extend(part.header.tensors);
            for slice in part.slices.iter().skip(1) {
                gguf.tensors.push((source(slice)?, file.clone()));
            }
            if let Some(bytes) = part.rope_divisors {
                Kind::F32.decode(&bytes, gguf.rope_divisors.insert(Vec::new()));
            }
        }
        let mut names = BTreeSet::new();
        if let Some(twice) = gguf.header.tensors.iter().find(|tensor| !names.insert(&tensor.name)) {
            bail!("cannot use {name}: it holds the tensor {} twice", twice.name);
        }
        Ok(gguf)
    }

    /// Whether the file holds InternVL, which states the architecture of its language model.
    pub fn is_internvl(&self) -> bool {
        let tags = self.header.metadata.get("general.tags");
        tags.is_some_and(|tags| tags.iter().any(|tag| tag == "internvl"))
    }

    /// Whether the file is the language half of a vision model.
    pub fn has_vision(&self) -> bool {
        VISION.contains(&self.header.architecture()) || self.is_internvl()
    }

    /// Whether some matrix of a layer is quantised.
    pub fn is_quantised(&self) -> bool {
        let mut of_layers = self.header.tensors.iter().filter(|t| t.name.starts_with("blk."));
        of_layers.any(|tensor| tensor.dtype.contains('Q'))
    }

    /// Why the Rust front end cannot convert the model.
    pub fn obstacle(&self) -> Option<String> {
        let architecture = self.header.architecture();
        let odd = self.header.tensors.iter().find(|tensor| tensor.kind().is_none());
        match odd {
            _ if self.has_vision() => Some("a vision model in GGUF".to_owned()),
            _ if !model::is_known(architecture) => {
                Some(format!("the GGUF architecture {architecture:?}"))
            }
            Some(tensor) => Some(format!("the GGUF type {} of {}", tensor.dtype, tensor.name)),
            None => None,
        }
    }

    /// The model as the Rust front end reads it. There must be no [`obstacle`](Self::obstacle).
    pub fn checkpoint(&self) -> Result<Checkpoint> {
        let mut config = model::config(&self.header, self.rope_divisors.as_deref())?;
        let head = config["head_dim"].as_u64().filter(|&rows| rows > 0);
        let mut tensors = BTreeMap::new();
        for (described, (source, file)) in self.header.tensors.iter().zip(&self.tensors) {
            let stored = described.name.as_str();
            let kind = described.kind().context("a tensor cannot be decoded")?;
            let interleaved = head.filter(|_| model::is_interleaved(&self.header, stored));
            let width = match described.shape[..] {
                // The rows of a bias are its values.
                [_] if interleaved.is_some() => 1,
                _ => described.shape.last().copied().unwrap_or(1),
            };
            ensure!(width % kind.values_per_block() == 0, "the bias {stored} is quantised");
            let is_computed = interleaved.is_some() || kind.values_per_block() > 1;
            let recipe = Recipe::Blocks(Blocks { kind, width, interleaved }, BlockPart::Values);
            let tensor = Tensor {
                name: stored.into(),
                dtype: match kind {
                    Kind::BF16 => Dtype::BF16,
                    Kind::F16 => Dtype::F16,
                    _ => Dtype::F32,
                },
                shape: described.shape.clone(),
                source: source.clone(),
                file: file.clone(),
                recipe: is_computed.then(|| recipe.into()),
            };
            // A name of transformers' own means nothing to llama.cpp, so no piece may find it.
            let name = model::standard_name(stored).unwrap_or_else(|| match stored {
                _ if stored.contains("model.") || stored.contains("lm_head") => {
                    format!("gguf:{stored}")
                }
                _ => stored.to_owned(),
            });
            tensors.insert(name, tensor);
        }
        tensors.remove(model::ROPE_DIVISORS);

        let (mut config_files, missing_for_runtime) = self.tokenizer_files()?;
        let dtype = match model::commonest_type(&self.header) {
            "BF16" => "bfloat16",
            "F16" => "float16",
            _ => "float32",
        };
        config.insert("torch_dtype".to_owned(), dtype.into());
        config_files.insert(TreePath::new(CONFIG)?, stored::json(&self.store, &config)?);
        // llama.cpp computes in float32 whatever a file stores, so every mode fits.
        config.insert("torch_dtype".to_owned(), "float32".into());
        Ok(Checkpoint {
            name: self.name.clone(),
            config,
            tensors,
            config_files,
            missing_for_runtime,
            file_names: BTreeSet::new(),
            is_gguf: true,
        })
    }

    /// The tokenizer's files, and what of them is missing. Their digests are a cached result, so the
    /// vocabulary is read only for a new header, or if the files themselves are.
    fn tokenizer_files(&self) -> Result<(BTreeMap<TreePath, Source>, Vec<String>)> {
        let made =
            Arc::new(Tokenizer { header: self.header_bytes.clone(), files: OnceLock::new() });
        let key =
            CacheKey::of("gguf tokenizer", &(crate::logic::CHECKPOINT, self.header_bytes.digest()));
        let (blobs, missing): (BTreeMap<String, Blob>, _) = self.store.memo(key, || {
            let files = made.files()?;
            let blobs =
                files.contents.iter().map(|(name, bytes)| ((*name).to_owned(), Blob::of(bytes)));
            Ok((blobs.collect(), files.missing.clone()))
        })?;
        let source = |(name, blob): (String, Blob)| {
            let (path, made) = (TreePath::new(&name)?, made.clone());
            let bytes = move || Ok(made.files()?.contents.get(&*name).cloned().unwrap_or_default());
            Ok((path, stored::made(&self.store, blob, bytes)))
        };
        Ok((blobs.into_iter().map(source).collect::<Result<_>>()?, missing))
    }
}

/// The tokenizer's files of a header, made at most once.
struct Tokenizer {
    header: Source,
    files: OnceLock<tokenizer::Files>,
}

impl Tokenizer {
    fn files(&self) -> Result<&tokenizer::Files> {
        if let Some(files) = self.files.get() {
            return Ok(files);
        }
        let files = tokenizer::files(&self.header.read()?)?;
        Ok(self.files.get_or_init(|| files))
    }
}

impl<S> Part<S> {
    /// Reads the file at this `index` of so many `files`, which has `size` bytes. `read` gives a range
    /// of it, and `slice` an `S` for each of some ranges.
    pub fn read(
        read: impl Fn(Range<u64>) -> Result<Vec<u8>>,
        size: u64,
        index: usize,
        files: usize,
        slice: impl FnOnce(&[Range<u64>]) -> Result<Vec<S>>,
    ) -> Result<Self> {
        let header = Header::parse(&read, size)?;
        let number = header.number("split.no").unwrap_or(0);
        let count = header.number("split.count").unwrap_or(1).max(1);
        ensure!(
            [number, count] == [index as u64, files as u64],
            "it is part {} of {count} of a model, which its name does not say; give the parts the \
             names that llama-gguf-split gave them",
            number.saturating_add(1)
        );
        let mut rope_divisors = None;
        if let Some(tensor) = header.tensors.iter().find(|t| t.name == model::ROPE_DIVISORS) {
            ensure!(
                tensor.kind() == Some(Kind::F32) && tensor.elements <= MAX_FREQUENCIES,
                "tensor {} is not a float32 value for each rotary frequency",
                tensor.name
            );
            rope_divisors = Some(read(tensor.data())?);
        }
        let tensors = header.tensors.iter().map(mlkiln_gguf::Tensor::data);
        let ranges: Vec<_> = std::iter::once(0..header.size).chain(tensors).collect();
        Ok(Self { slices: slice(&ranges)?, header, rope_divisors })
    }
}

//! A GGUF file as an input of nodes: each tensor is a slice with a digest of its own.

use std::path::Path;

use anyhow::{Context, Result};
use mlkiln_cache::{Files, OpenFile, Source};
use mlkiln_gguf::Header;

/// The architectures whose vision half is a second file.
const VISION: &[&str] = &["qwen3vl", "qwen2vl", "qwen2_5vl", "mllama", "qwen35", "internvl_chat"];

/// An opened GGUF file.
pub struct Gguf {
    /// All bytes before the first tensor.
    pub header: Source,
    /// Whether the file is the language half of a vision model.
    pub has_vision: bool,
    /// The tensors, in the order of their bytes.
    pub tensors: Vec<GgufTensor>,
}

/// One tensor of a GGUF file.
pub struct GgufTensor {
    /// The name that the tensor is stored under.
    pub name: String,
    /// The name of the elements' type, such as `Q4_0`.
    pub dtype: String,
    /// The tensor's bytes, with the padding that follows them.
    pub source: Source,
}

impl Gguf {
    /// Reads the header, and hashes the tensors whose digests are not remembered.
    pub fn open(path: &Path, files: &Files) -> Result<Self> {
        let file = files.open(path)?;
        let header = read_header(&file, path)?;
        let tensor_ranges = header.tensors.iter().map(|tensor| tensor.range.clone());
        let ranges: Vec<_> = std::iter::once(0..header.size).chain(tensor_ranges).collect();
        let mut sources = file.slices(&ranges)?.into_iter();
        Ok(Self {
            header: sources.next().context("the file has no header")?,
            has_vision: VISION.contains(&header.architecture()) || is_internvl(&header),
            tensors: (header.tensors.into_iter().zip(sources))
                .map(|(tensor, source)| GgufTensor {
                    name: tensor.name,
                    dtype: tensor.dtype,
                    source,
                })
                .collect(),
        })
    }
}

/// Reads the header of `file`, which is at `path`, and none of its tensors.
pub fn read_header(file: &OpenFile, path: &Path) -> Result<Header> {
    Header::parse(|range| file.read(range), file.size())
        .with_context(|| format!("cannot use {}", path.display()))
}

/// The `model_type` of the family that upstream converts the file at `path` as.
pub fn model_type(files: &Files, path: &Path) -> Result<String> {
    let header = read_header(&files.open(path)?, path)?;
    let family = match header.architecture() {
        _ if is_internvl(&header) => "internvl_chat",
        "llama3" => "llama",
        "qwen2vl" => "qwen2_vl",
        "qwen2_5vl" => "qwen2_5_vl",
        "qwen3vl" => "qwen3_vl",
        "qwen35" => "qwen3_5",
        same => same,
    };
    Ok(family.to_owned())
}

/// Whether a file holds InternVL, which states the architecture of its language model.
pub fn is_internvl(header: &Header) -> bool {
    header.metadata.get("general.tags").is_some_and(|tags| tags.iter().any(|tag| tag == "internvl"))
}

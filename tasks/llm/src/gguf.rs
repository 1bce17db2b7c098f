//! The index of a GGUF file: its short metadata, and each tensor as a slice with a digest of its own.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use mlkiln_cache::{Files, OpenFile, Source};

/// Far above the header of a model with the largest vocabulary.
const MAX_HEADER_BYTES: u64 = 256 << 20;
/// Arrays that are longer, such as the vocabulary, are skipped.
const MAX_KEPT_ITEMS: u64 = 64;
const CHUNK: u64 = 1 << 20;
const STRING: u32 = 8;
const ARRAY: u32 = 9;

/// The architectures whose vision half is a second file.
const VISION: &[&str] = &["qwen3vl", "qwen2vl", "qwen2_5vl", "mllama", "qwen35", "internvl_chat"];

/// The names of the element types, by number.
const TYPES: [&str; 31] = [
    "F32", "F16", "Q4_0", "Q4_1", "", "", "Q5_0", "Q5_1", "Q8_0", "Q8_1", "Q2_K", "Q3_K", "Q4_K",
    "Q5_K", "Q6_K", "Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S",
    "IQ4_XS", "I8", "I16", "I32", "I64", "F64", "IQ1_M", "BF16",
];

/// An opened GGUF file.
pub struct Gguf {
    /// All that comes before the first tensor.
    pub header: Source,
    /// Strings and unsigned numbers as text; a short array has several.
    pub metadata: BTreeMap<String, Vec<String>>,
    /// In the order of their bytes.
    pub tensors: Vec<GgufTensor>,
}

/// One tensor of a GGUF file.
pub struct GgufTensor {
    /// The name that it is stored under.
    pub name: String,
    /// The name of its elements' type, such as `Q4_0`.
    pub dtype: String,
    /// How many elements it has.
    pub elements: u64,
    /// Its bytes, with the padding that follows them.
    pub source: Source,
}

impl Gguf {
    /// Reads the header, and hashes the tensors whose digests are not remembered.
    pub fn open(path: &Path, files: &Files) -> Result<Self> {
        Self::index(&files.open(path)?).with_context(|| format!("cannot use {}", path.display()))
    }

    /// The first value of a key.
    pub fn get(&self, key: &str) -> Option<&str> {
        Some(self.metadata.get(key)?.first()?)
    }

    /// `general.architecture`.
    pub fn architecture(&self) -> &str {
        self.get("general.architecture").unwrap_or_default()
    }

    /// Whether it is the language half of a vision model.
    pub fn has_vision(&self) -> bool {
        VISION.contains(&self.architecture()) || self.is_internvl()
    }

    /// Whether it is InternVL, which has the architecture of its language model.
    pub fn is_internvl(&self) -> bool {
        self.metadata
            .get("general.tags")
            .is_some_and(|tags| tags.iter().any(|tag| tag == "internvl"))
    }

    fn index(file: &OpenFile) -> Result<Self> {
        let mut header = Header { file, bytes: Vec::new(), position: 0 };
        ensure!(header.take(4)? == b"GGUF", "it is not a GGUF file");
        let version = header.number(4)?;
        ensure!(matches!(version, 2 | 3), "it has version {version} of GGUF, not 2 or 3");
        let (tensor_count, key_count) = (header.number(8)?, header.number(8)?);
        let mut metadata = BTreeMap::new();
        for _ in 0..key_count {
            let key = header.text()?;
            metadata.insert(key, header.values()?);
        }
        let mut entries = Vec::new();
        for _ in 0..tensor_count {
            let name = header.text()?;
            let elements = (0..header.number(4)?)
                .try_fold(1_u64, |count, _| anyhow::Ok(count.saturating_mul(header.number(8)?)))?;
            let dtype = header.number(4)?;
            entries.push((header.number(8)?, name, dtype, elements));
        }
        entries.sort();

        let number = |key| metadata.get(key)?.first()?.parse::<u32>().ok();
        ensure!(
            number("split.count") <= Some(1),
            "it is one part of a split model; merge the parts with `llama-gguf-split --merge`"
        );
        let alignment = number("general.alignment").unwrap_or(32).max(1);
        let data = header.position.next_multiple_of(alignment.into());
        let starts = entries.iter().map(|entry| data.saturating_add(entry.0));
        let bounds: Vec<_> = [0].into_iter().chain(starts).chain([file.size()]).collect();
        let ranges: Vec<_> = bounds.windows(2).map(|pair| pair[0]..pair[1]).collect();
        ensure!(
            ranges.iter().all(|range| range.start < range.end),
            "it is cut short, or its tensors overlap; download it again"
        );
        let mut sources = file.slices(&ranges)?.into_iter();
        let header = sources.next().context("it has no header")?;
        let tensor = |((_, name, dtype, elements), source)| {
            let known = TYPES.get(dtype as usize).filter(|name| !name.is_empty());
            let dtype = known.map_or_else(|| format!("type {dtype}"), |name| (*name).to_owned());
            GgufTensor { name, dtype, elements, source }
        };
        Ok(Self {
            header,
            metadata,
            tensors: entries.into_iter().zip(sources).map(tensor).collect(),
        })
    }
}

/// A cursor that reads the file as far as it has to.
struct Header<'a> {
    file: &'a OpenFile<'a>,
    bytes: Vec<u8>,
    position: u64,
}

impl Header<'_> {
    fn take(&mut self, count: u64) -> Result<&[u8]> {
        let (start, end) = (self.position, self.position.saturating_add(count));
        ensure!(end <= self.file.size(), "it is cut short; download it again");
        ensure!(end <= MAX_HEADER_BYTES, "its header is larger than {} MB", MAX_HEADER_BYTES >> 20);
        if end > self.bytes.len() as u64 {
            let rest = self.bytes.len() as u64..(end + CHUNK).min(self.file.size());
            self.bytes.extend(self.file.read(rest)?);
        }
        self.position = end;
        Ok(&self.bytes[start as usize..end as usize])
    }

    fn number(&mut self, width: u64) -> Result<u64> {
        Ok(self.take(width)?.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte)))
    }

    fn text(&mut self) -> Result<String> {
        let length = self.number(8)?;
        Ok(String::from_utf8_lossy(self.take(length)?).into())
    }

    fn values(&mut self) -> Result<Vec<String>> {
        let (kind, count) = match self.number(4)? as u32 {
            ARRAY => (self.number(4)? as u32, self.number(8)?),
            kind => (kind, 1),
        };
        let mut values = Vec::new();
        for _ in 0..count {
            let width = match kind {
                0 | 1 | 7 => 1,
                2 | 3 => 2,
                4..=6 => 4,
                10..=12 => 8,
                STRING => self.number(8)?,
                _ => bail!("its metadata has a value of the unknown type {kind}"),
            };
            match kind {
                _ if count > MAX_KEPT_ITEMS => _ = self.take(width)?,
                STRING => values.push(String::from_utf8_lossy(self.take(width)?).into()),
                0 | 2 | 4 | 10 => values.push(self.number(width)?.to_string()),
                _ => _ = self.take(width)?,
            }
        }
        Ok(values)
    }
}

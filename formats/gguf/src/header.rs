//! What a GGUF file says of itself before its first tensor.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::blocks::Kind;
use crate::cursor::Cursor;

/// The most keys, and the most tensors. The largest models have a few thousand tensors.
const MAX_ENTRIES: u64 = 100_000;
/// The most dimensions of a tensor. ggml has four, and some vision files have a fifth.
const MAX_DIMENSIONS: u64 = 8;
/// The bytes of the widest type of element.
const MAX_ELEMENT_BYTES: u64 = 8;
/// Arrays that are longer are skipped, unless the vocabulary is asked for.
const MAX_KEPT_ITEMS: u64 = 64;
/// The most tokens, and the most merges. The largest vocabularies have a quarter of that.
const MAX_VOCABULARY: u64 = 2_000_000;
/// The arrays that make up the vocabulary.
const VOCABULARY: &[&str] = &[
    "tokenizer.ggml.tokens",
    "tokenizer.ggml.token_type",
    "tokenizer.ggml.scores",
    "tokenizer.ggml.merges",
];
/// What tensors are aligned to unless `general.alignment` is set.
const DEFAULT_ALIGNMENT: u32 = 32;

/// The names of the element types, by number. Numbers 4 and 5 are not in use.
const TYPES: [&str; 31] = [
    "F32", "F16", "Q4_0", "Q4_1", "", "", "Q5_0", "Q5_1", "Q8_0", "Q8_1", "Q2_K", "Q3_K", "Q4_K",
    "Q5_K", "Q6_K", "Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S",
    "IQ4_XS", "I8", "I16", "I32", "I64", "F64", "IQ1_M", "BF16",
];

/// The values of each key, as text.
pub type Metadata = BTreeMap<String, Vec<String>>;

/// The header of a GGUF file. It and the tensors' ranges cover the file, with no gap or overlap.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Header {
    /// The number of bytes before the first tensor.
    pub size: u64,
    /// The values as text. A short array has several values, and a long one none.
    pub metadata: Metadata,
    /// The tensors, in the order of their bytes. Only a part of a split model may have none.
    pub tensors: Vec<Tensor>,
}

/// One tensor of a GGUF file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tensor {
    /// The name that the tensor is stored under.
    pub name: String,
    /// The name of the elements' type, such as `Q4_0`.
    pub dtype: String,
    /// The dimensions, with the length of a row last.
    pub shape: Vec<u64>,
    /// The number of elements.
    pub elements: u64,
    /// The tensor's bytes in the file, with the padding that follows them.
    pub range: Range<u64>,
}

impl Tensor {
    /// The type of the elements, if they can be decoded.
    pub fn kind(&self) -> Option<Kind> {
        Kind::named(&self.dtype)
    }

    /// The tensor's bytes in the file. The padding is left out if the type is known.
    pub fn data(&self) -> Range<u64> {
        let end = self.kind().map(|kind| self.range.start.saturating_add(kind.size(self.elements)));
        self.range.start..end.unwrap_or(self.range.end)
    }
}

/// The metadata with the whole vocabulary, from the bytes of a header.
pub(crate) fn whole_metadata(header: &[u8]) -> Result<Metadata> {
    let read = |range: Range<u64>| Ok(header[range.start as usize..range.end as usize].to_vec());
    Ok(read_start(&mut Cursor::new(&read, header.len() as u64), MAX_VOCABULARY)?.1)
}

/// The number of tensors, and the metadata with a vocabulary of at most `most_tokens`. With 0, the
/// vocabulary is skipped.
fn read_start(cursor: &mut Cursor, most_tokens: u64) -> Result<(u64, Metadata)> {
    let magic = cursor.take(4)?;
    ensure!(magic != b"vers", "it is a Git LFS pointer; run `git lfs pull` in its folder");
    ensure!(magic == b"GGUF", "it is not a GGUF file");
    let version = cursor.number(4)?;
    ensure!(matches!(version, 2 | 3), "it has version {version} of GGUF, not 2 or 3");
    let tensor_count = cursor.count(8, MAX_ENTRIES, "tensors")?;
    let mut metadata = Metadata::new();
    for _ in 0..cursor.count(8, MAX_ENTRIES, "keys")? {
        let key = cursor.text()?;
        ensure!(!metadata.contains_key(&key), "its header has `{key}` twice");
        let is_of_vocabulary = VOCABULARY.contains(&key.as_str());
        let values = cursor.values(if is_of_vocabulary { most_tokens } else { MAX_KEPT_ITEMS })?;
        ensure!(
            values.is_some() || !is_of_vocabulary || most_tokens == 0,
            "`{key}` has more than {most_tokens} items"
        );
        metadata.insert(key, values.unwrap_or_default());
    }
    Ok((tensor_count, metadata))
}

impl Header {
    /// Reads the header of a file. `read` gives a range of the file.
    pub fn parse(read: impl Fn(Range<u64>) -> Result<Vec<u8>>, file_size: u64) -> Result<Self> {
        let mut cursor = Cursor::new(&read, file_size);
        let (tensor_count, metadata) = read_start(&mut cursor, 0)?;
        let number = |key| metadata.get(key)?.first()?.parse::<u32>().ok();
        ensure!(tensor_count > 0 || number("split.count") > Some(1), "it holds no tensors");
        let alignment = u64::from(number("general.alignment").unwrap_or(DEFAULT_ALIGNMENT).max(1));

        let mut tensors =
            (0..tensor_count).map(|_| read_tensor(&mut cursor)).collect::<Result<Vec<_>>>()?;
        let size = cursor.position().next_multiple_of(alignment).min(file_size);
        place(&mut tensors, size..file_size, alignment)?;
        for tensor in &tensors {
            let Tensor { name, dtype, shape, range, .. } = tensor;
            let block = tensor.kind().map_or(1, Kind::values_per_block);
            ensure!(
                shape.last().unwrap_or(&1).is_multiple_of(block),
                "it is damaged: the rows of tensor {name} are no whole blocks of {dtype}"
            );
            ensure!(
                tensor.data().end <= range.end,
                "it is cut short in tensor {name}; download it again"
            );
        }
        Ok(Self { size, metadata, tensors })
    }

    /// The first value of a key.
    pub fn get(&self, key: &str) -> Option<&str> {
        Some(self.metadata.get(key)?.first()?)
    }

    /// The whole number that is the first value of a key.
    pub fn number(&self, key: &str) -> Option<u64> {
        self.get(key)?.parse().ok()
    }

    /// The value of `general.architecture`.
    pub fn architecture(&self) -> &str {
        self.get("general.architecture").unwrap_or_default()
    }
}

/// Reads a tensor's description. Its range is empty, and counts from the first tensor's start.
fn read_tensor(cursor: &mut Cursor) -> Result<Tensor> {
    let name = cursor.text()?;
    let rank = cursor.count(4, MAX_DIMENSIONS, "dimensions for a tensor")?;
    let mut shape = (0..rank).map(|_| cursor.number(8)).collect::<Result<Vec<_>>>()?;
    shape.reverse();
    let elements = shape.iter().fold(1_u64, |product, &size| product.saturating_mul(size));
    let dtype = cursor.number(4)?;
    let known = TYPES.get(dtype as usize).filter(|name| !name.is_empty());
    let dtype = known.map_or_else(|| format!("type {dtype}"), |name| (*name).to_owned());
    let offset = cursor.number(8)?;
    Ok(Tensor { name, dtype, shape, elements, range: offset..offset })
}

/// Sorts `tensors`, and gives each the bytes of `data` from its offset up to the next one's.
fn place(tensors: &mut [Tensor], data: Range<u64>, alignment: u64) -> Result<()> {
    tensors.sort_by_key(|tensor| tensor.range.start);
    let mut end = data.end;
    for Tensor { name, elements, range, .. } in tensors.iter_mut().rev() {
        let start = data.start.saturating_add(range.start);
        ensure!(start < end, "it is cut short, or its tensors overlap; download it again");
        ensure!(
            end - start <= elements.saturating_mul(MAX_ELEMENT_BYTES).saturating_add(alignment),
            "it is damaged: tensor {name} is followed by bytes that belong to no tensor"
        );
        *range = start..end;
        end = start;
    }
    ensure!(end == data.start, "it is damaged: its first tensor does not follow its header");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const TERABYTE: u64 = 1 << 40;

    fn text(text: &str) -> Vec<u8> {
        [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
    }

    fn start(tensors: u64, keys: u64) -> Vec<u8> {
        [&b"GGUF\x03\0\0\0"[..], &tensors.to_le_bytes(), &keys.to_le_bytes()].concat()
    }

    /// The description of a vector of eight float32 values.
    fn vector(name: &str, offset: u64) -> Vec<u8> {
        [&text(name)[..], &[1, 0, 0, 0], &8_u64.to_le_bytes(), &[0; 4], &offset.to_le_bytes()]
            .concat()
    }

    fn good() -> Vec<u8> {
        let key = [text("general.architecture"), vec![8, 0, 0, 0], text("llama")].concat();
        let mut bytes = [start(2, 1), key, vector("b", 32), vector("a", 0)].concat();
        bytes.resize(bytes.len().next_multiple_of(32) + 64, 0);
        bytes
    }

    /// Parses a file of `size` bytes that is `bytes` followed by zeros, of which it may read few.
    fn parse(bytes: &[u8], size: u64) -> Result<Header> {
        let read = |range: Range<u64>| {
            assert!(range.end < 2 << 20, "it read up to {}", range.end);
            Ok(range.map(|at| bytes.get(at as usize).copied().unwrap_or(0)).collect())
        };
        Header::parse(read, size)
    }

    #[test]
    fn tensors_come_in_file_order() {
        let size = good().len() as u64;
        let header = parse(&good(), size).unwrap();
        assert_eq!((header.architecture(), header.size), ("llama", size - 64));
        let places: Vec<_> = header.tensors.iter().map(|t| (&*t.name, t.range.clone())).collect();
        assert_eq!(places, [("a", size - 64..size - 32), ("b", size - 32..size)]);
    }

    #[test]
    fn a_terabyte_of_junk_is_refused_after_its_first_bytes() {
        let array = |kind: u8| {
            let kinds = vec![9, 0, 0, 0, kind, 0, 0, 0];
            [start(1, 1), text("k"), kinds, (1_u64 << 35).to_le_bytes().to_vec()].concat()
        };
        for (bytes, expected) in [
            (Vec::new(), "not a GGUF file"),
            (start(0, 0), "no tensors"),
            (start(1 << 30, 0), "claims 1073741824 tensors"),
            (start(1, 1 << 30), "claims 1073741824 keys"),
            (array(0), "header is larger"),
            (array(8), "strings"),
            ([start(1, 0), text("a"), vec![255; 4]].concat(), "dimensions"),
            (good(), "belong to no tensor"),
            ([start(1, 0), vector("a", TERABYTE - 96)].concat(), "does not follow its header"),
        ] {
            let error = parse(&bytes, TERABYTE).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn a_vocabulary_past_the_limit_is_refused_and_not_cut() {
        let count = MAX_VOCABULARY + 1;
        let array =
            [vec![9, 0, 0, 0, 0, 0, 0, 0], count.to_le_bytes().into(), vec![1; count as usize]];
        let bytes = [start(1, 1), text("tokenizer.ggml.token_type"), array.concat()].concat();
        assert!(whole_metadata(&bytes).unwrap_err().to_string().contains("more than 2000000"));
    }

    #[test]
    fn whatever_is_accepted_of_a_mutated_file_covers_it() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut accepted = 0;
        for _ in 0..5000 {
            let mut bytes = good();
            let at = random.usize(..bytes.len());
            bytes[at] = random.u8(..);
            let Ok(header) = parse(&bytes, bytes.len() as u64) else { continue };
            let follow =
                |end, tensor: &Tensor| (tensor.range.start == end).then_some(tensor.range.end);
            assert_eq!(
                header.tensors.iter().try_fold(header.size, follow),
                Some(bytes.len() as u64)
            );
            accepted += 1;
        }
        assert!((100..5000).contains(&accepted), "{accepted}");
    }
}

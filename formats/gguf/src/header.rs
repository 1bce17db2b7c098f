//! What a GGUF file says of itself before its first tensor.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Result, ensure};

use crate::cursor::Cursor;

/// The most keys, and the most tensors. The largest models have a few thousand tensors.
const MAX_ENTRIES: u64 = 100_000;
/// The most dimensions of a tensor. ggml has four, and some vision files have a fifth.
const MAX_DIMENSIONS: u64 = 8;
/// The bytes of the widest type of element.
const MAX_ELEMENT_BYTES: u64 = 8;
/// What tensors are aligned to unless `general.alignment` is set.
const DEFAULT_ALIGNMENT: u32 = 32;

/// The names of the element types, by number. Numbers 4 and 5 are not in use.
const TYPES: [&str; 31] = [
    "F32", "F16", "Q4_0", "Q4_1", "", "", "Q5_0", "Q5_1", "Q8_0", "Q8_1", "Q2_K", "Q3_K", "Q4_K",
    "Q5_K", "Q6_K", "Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S",
    "IQ4_XS", "I8", "I16", "I32", "I64", "F64", "IQ1_M", "BF16",
];

/// The header of a GGUF file. It and the tensors' ranges cover the file, with no gap or overlap.
#[derive(Debug)]
pub struct Header {
    /// The number of bytes before the first tensor.
    pub size: u64,
    /// The values as text. A short array has several values, and a long one none.
    pub metadata: BTreeMap<String, Vec<String>>,
    /// The tensors, in the order of their bytes. There is at least one.
    pub tensors: Vec<Tensor>,
}

/// One tensor of a GGUF file.
#[derive(Debug)]
pub struct Tensor {
    /// The name that the tensor is stored under.
    pub name: String,
    /// The name of the elements' type, such as `Q4_0`.
    pub dtype: String,
    /// The number of elements.
    pub elements: u64,
    /// The tensor's bytes in the file, with the padding that follows them.
    pub range: Range<u64>,
}

impl Header {
    /// Reads the header of a file. `read` gives a range of the file.
    pub fn parse(read: impl Fn(Range<u64>) -> Result<Vec<u8>>, file_size: u64) -> Result<Self> {
        let mut cursor = Cursor::new(&read, file_size);
        ensure!(cursor.take(4)? == b"GGUF", "it is not a GGUF file");
        let version = cursor.number(4)?;
        ensure!(matches!(version, 2 | 3), "it has version {version} of GGUF, not 2 or 3");
        let tensor_count = cursor.count(8, MAX_ENTRIES, "tensors")?;
        let key_count = cursor.count(8, MAX_ENTRIES, "keys")?;
        let mut metadata = BTreeMap::new();
        for _ in 0..key_count {
            let key = cursor.text()?;
            metadata.insert(key, cursor.values()?);
        }
        let number = |key| metadata.get(key)?.first()?.parse::<u32>().ok();
        ensure!(
            number("split.count") <= Some(1),
            "it is one part of a split model; merge the parts with `llama-gguf-split --merge`"
        );
        ensure!(tensor_count > 0, "it holds no tensors");
        let alignment = u64::from(number("general.alignment").unwrap_or(DEFAULT_ALIGNMENT).max(1));

        let mut tensors =
            (0..tensor_count).map(|_| read_tensor(&mut cursor)).collect::<Result<Vec<_>>>()?;
        let size = cursor.position().next_multiple_of(alignment);
        place(&mut tensors, size..file_size, alignment)?;
        Ok(Self { size, metadata, tensors })
    }

    /// The first value of a key.
    pub fn get(&self, key: &str) -> Option<&str> {
        Some(self.metadata.get(key)?.first()?)
    }

    /// The value of `general.architecture`.
    pub fn architecture(&self) -> &str {
        self.get("general.architecture").unwrap_or_default()
    }
}

/// Reads a tensor's description. Its range is empty, and counts from the first tensor's start.
fn read_tensor(cursor: &mut Cursor) -> Result<Tensor> {
    let name = cursor.text()?;
    let mut elements = 1_u64;
    for _ in 0..cursor.count(4, MAX_DIMENSIONS, "dimensions for a tensor")? {
        elements = elements.saturating_mul(cursor.number(8)?);
    }
    let dtype = cursor.number(4)?;
    let known = TYPES.get(dtype as usize).filter(|name| !name.is_empty());
    let dtype = known.map_or_else(|| format!("type {dtype}"), |name| (*name).to_owned());
    let offset = cursor.number(8)?;
    Ok(Tensor { name, dtype, elements, range: offset..offset })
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

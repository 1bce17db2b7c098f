//! Takes the weights that upstream's converters wrote into the store, one blob each.

use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use mlkiln_cache::{Blob, Store};
use npyz::NpyHeader;
use serde::{Deserialize, Serialize};
use zip::{CompressionMethod, ZipArchive};

use super::types::from_numpy;
use crate::dtype::DType;
use crate::float::{narrow, widen};
use crate::tensor::CHUNK;
use crate::weight::{Data, Order, Weight};

/// The most bytes that an array's header may have. `numpy.load` has the same limit.
const MAX_HEADER_SIZE: u64 = 10_000;

/// An array of an `.npz`, in the store.
///
/// A node that gives these in its facts must also list each blob among its outputs, so that it is
/// kept, shared and made again when it is lost.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredWeight {
    /// The weight's name in the `.npz`, which is its location in the MLIR.
    pub name: String,
    /// The type of the blob's elements.
    pub dtype: DType,
    /// The elements, without a header.
    pub blob: Blob,
    order: Order,
}

impl From<&StoredWeight> for Weight {
    fn from(stored: &StoredWeight) -> Self {
        Self {
            order: stored.order,
            ..Self::new(stored.name.clone(), stored.dtype, Data::Stored(stored.blob))
        }
    }
}

/// Stores the arrays of a file that `numpy.savez` wrote. Float32 arrays that came from a 16-bit
/// checkpoint are stored in 16 bits again, and arrays that several files hold are stored once.
pub fn import_npz(store: &Store, path: &Path) -> Result<Vec<StoredWeight>> {
    import_members(store, path)
        .with_context(|| format!("cannot read the weights in {}", path.display()))
}

fn import_members(store: &Store, path: &Path) -> Result<Vec<StoredWeight>> {
    let mut file = BufReader::new(fs_err::File::open(path)?);
    let file_size = file.get_ref().metadata()?.len();
    // The zip crate would search all of any other file for a directory.
    ensure!(file.fill_buf()?.starts_with(b"PK"), "it is not a zip file");
    let mut archive = ZipArchive::new(file)?;
    let mut weights = Vec::new();
    for index in 0..archive.len() {
        let member = archive.by_index(index)?;
        let name = member.name()?.into_owned();
        let name = name.strip_suffix(".npy").unwrap_or(&name);
        let size = member.size();
        ensure!(member.compression() == CompressionMethod::Stored, "it is compressed");
        ensure!(size <= file_size, "it is cut short");
        drop(member);
        // Nearly always, the first chunk shows that a type is too narrow.
        for narrowest in [DType::Bf16, DType::F16, DType::F32] {
            let weight = import_array(store, name, archive.by_index(index)?, size, narrowest);
            if let Some(weight) = weight.with_context(|| format!("array {name}"))? {
                weights.push(weight);
                break;
            }
        }
    }
    Ok(weights)
}

/// Reads the header at the start of `bytes`, and leaves `bytes` after it.
fn read_header(bytes: &mut &[u8]) -> Result<NpyHeader> {
    // npyz multiplies the lengths of the axes unchecked, and so panics or wraps on a huge shape.
    let text = bytes.iter().skip_while(|&&byte| byte != b'\'').take_while(|&&byte| byte != b'\n');
    let text: String = text.copied().map(char::from).collect();
    let mut numbers = text.split(|c: char| !c.is_ascii_digit()).filter(|digits| !digits.is_empty());
    let product = numbers
        .try_fold(1u64, |product, digits| product.checked_mul(digits.parse::<u64>().ok()?.max(1)));
    ensure!(product.is_some(), "its shape is too large");
    NpyHeader::from_reader(bytes).context("it is not a NumPy array")
}

/// Stores an `.npy` of `size` bytes. Its elements are read only if its header agrees with that size.
/// Float32 elements are stored as `float`; the result is `None` if that would lose a bit.
fn import_array(
    store: &Store,
    name: &str,
    mut npy: impl Read,
    size: u64,
    float: DType,
) -> Result<Option<StoredWeight>> {
    let mut bytes = Vec::new();
    npy.by_ref().take(MAX_HEADER_SIZE).read_to_end(&mut bytes)?;
    let mut after_header = &bytes[..];
    let header = read_header(&mut after_header)?;
    let header_size = bytes.len() - after_header.len();
    let dtype = from_numpy(&header.dtype())?;
    let expected = u128::from(header.len()) * dtype.size() as u128 + header_size as u128;
    ensure!(expected == u128::from(size), "its size is not that of its shape {:?}", header.shape());
    let elements_size = size - header_size as u64;
    let mut elements = after_header.chain(npy);

    let mut shape: Vec<_> = header.shape().iter().map(|&length| length as usize).collect();
    shape.retain(|&length| length != 1);
    let mut reordered = Vec::new();
    let (order, elements): (_, &mut dyn Read) = match shape[..] {
        _ if header.order() == npyz::Order::C || elements_size == 0 => (Order::Rows, &mut elements),
        [] | [_] => (Order::Rows, &mut elements),
        [_, columns] => (Order::Columns(Some(columns)), &mut elements),
        _ => {
            elements.read_to_end(&mut reordered)?;
            ensure!(reordered.len() as u64 == elements_size, "it is cut short");
            reordered = reverse_axes(&reordered, dtype.size(), &shape);
            (Order::Rows, &mut &reordered[..])
        }
    };
    let stored = if dtype == DType::F32 { float } else { dtype };
    let Some(blob) = store_exactly(store, elements, dtype, stored)? else { return Ok(None) };
    ensure!(blob.size == header.len() * stored.size() as u64, "it is cut short");
    Ok(Some(StoredWeight { name: name.to_owned(), dtype: stored, blob, order }))
}

/// Streams `elements` of the type `given` into the store as `stored`, unless that loses a bit.
fn store_exactly(
    store: &Store,
    elements: &mut dyn Read,
    given: DType,
    stored: DType,
) -> Result<Option<Blob>> {
    let mut writer = store.writer()?;
    let mut chunk = Vec::new();
    let mut values = Vec::new();
    let mut narrowed = Vec::new();
    let mut again = Vec::new();
    while elements.take((CHUNK * given.size()) as u64).read_to_end(&mut chunk)? > 0 {
        if given == stored {
            writer.write_all(&chunk)?;
        } else {
            widen(given, &chunk, &mut values);
            narrow(&values, stored, &mut narrowed);
            widen(stored, &narrowed, &mut values);
            narrow(&values, given, &mut again);
            if again != chunk {
                return Ok(None);
            }
            writer.write_all(&narrowed)?;
        }
        chunk.clear();
    }
    writer.finish().map(Some)
}

/// Turns an array whose first axis varies fastest into one whose last axis does.
fn reverse_axes(elements: &[u8], size: usize, shape: &[usize]) -> Vec<u8> {
    let element = |mut index: usize| {
        let mut place = 0;
        for length in shape.iter().rev() {
            place = place * length + index % length;
            index /= length;
        }
        &elements[place * size..][..size]
    };
    (0..elements.len() / size).flat_map(element).copied().collect()
}

#[cfg(test)]
mod tests {
    use std::io;

    use super::*;

    #[test]
    fn a_header_that_claims_a_huge_shape_is_refused_before_the_elements_are_read() {
        const SIZE: u64 = 8 << 30;
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).unwrap();
        for (shape, cause) in [
            ("1000000, 1000000", "not that of its shape"),
            ("4294967296, 4294967296, 4294967296", "too large"),
            ("0, 4294967296, 4294967296, 4294967296", "too large"),
            ("99999999999999999999999,", "too large"),
        ] {
            let text =
                format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({shape}), }}\n");
            let length = (text.len() as u16).to_le_bytes();
            let header = [b"\x93NUMPY\x01\x00", &length[..], text.as_bytes()].concat();
            let mut npy = header.chain(io::repeat(0)).take(SIZE);
            let error = import_array(&store, "a", &mut npy, SIZE, DType::F32).unwrap_err();
            assert!(error.to_string().contains(cause), "{shape}: {error}");
            assert_eq!(SIZE - npy.limit(), MAX_HEADER_SIZE);
        }
    }

    #[test]
    fn gigabytes_of_junk_are_not_searched_for_a_zip_directory() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("junk.npz");
        fs_err::File::create(&path).unwrap().set_len(8 << 30).unwrap();
        let error = import_npz(&Store::open(folder.path()).unwrap(), &path).unwrap_err();
        assert!(format!("{error:#}").contains("junk.npz: it is not a zip file"), "{error:#}");
    }

    #[test]
    fn an_array_in_fortran_order_gets_its_axes_back() {
        let fortran: Vec<u8> = (0..12).collect();
        assert_eq!(reverse_axes(&fortran, 1, &[2, 3, 2]), [0, 6, 2, 8, 4, 10, 1, 7, 3, 9, 5, 11]);
    }
}

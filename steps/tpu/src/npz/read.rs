//! Takes the weights that upstream's converters wrote into the store, one blob each.

use std::io::{BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use mlkiln_cache::{Blob, Store};
use serde::{Deserialize, Serialize};

use super::{ARRAY_MAGIC, CENTRAL_HEADER, DESCRIPTIONS, LOCAL_HEADER, ZIP64};
use crate::pack::float::{narrow, widen};
use crate::weight::{DType, Data, Order, Weight};

/// An array of an `.npz`, in the store.
///
/// A node that gives these in its facts must also list each blob among its outputs, so that it is
/// kept, shared and made again when it is lost.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredWeight {
    /// Its name in the `.npz`, which is its location in the MLIR.
    pub name: String,
    /// The type of the blob's elements.
    pub dtype: DType,
    /// Its elements.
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
    let file = fs_err::File::open(path)?;
    let length = file.metadata()?.len();
    let mut file = BufReader::new(file);
    let mut weights = Vec::new();
    let context = || format!("cannot read the weights in {}", path.display());
    while let Some((name, bytes)) = next_member(&mut file, length).with_context(context)? {
        let name = name.strip_suffix(".npy").unwrap_or(&name);
        let weight = import_array(store, name, &bytes).with_context(|| format!("array {name}"));
        weights.push(weight.with_context(context)?);
    }
    Ok(weights)
}

fn next_member(file: &mut impl Read, limit: u64) -> Result<Option<(String, Vec<u8>)>> {
    let mut take = |count: u64| -> Result<Vec<u8>> {
        ensure!(count <= limit, "the file is cut short");
        let mut bytes = vec![0; count as usize];
        file.read_exact(&mut bytes).context("the file is cut short")?;
        Ok(bytes)
    };
    let number = |bytes: &[u8]| bytes.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte));
    match take(4)?[..] {
        ref magic if number(magic) == u64::from(LOCAL_HEADER) => {}
        ref magic if number(magic) == u64::from(CENTRAL_HEADER) => return Ok(None),
        [b'P', b'K', 5 | 6, 6] => return Ok(None),
        _ => bail!("it is not a zip file"),
    }
    let header = take(26)?;
    ensure!(number(&header[4..6]) == 0, "it is compressed");
    let name = String::from_utf8(take(number(&header[22..24]))?)?;
    let extra = take(number(&header[24..26]))?;
    let size = match (number(&header[18..22]), extra.get(..12)) {
        (0xFFFF_FFFF, Some(extra)) if number(&extra[..2]) == u64::from(ZIP64) => {
            number(&extra[4..])
        }
        (size, _) => size,
    };
    let bytes = take(size)?;
    ensure!(u64::from(crc32fast::hash(&bytes)) == number(&header[10..14]), "{name} is damaged");
    Ok(Some((name, bytes)))
}

fn import_array(store: &Store, name: &str, bytes: &[u8]) -> Result<StoredWeight> {
    let (length, rest) = match bytes.strip_prefix(ARRAY_MAGIC) {
        Some([1, _, a, b, rest @ ..]) => (u32::from_le_bytes([*a, *b, 0, 0]), rest),
        Some([2 | 3, _, a, b, c, d, rest @ ..]) => (u32::from_le_bytes([*a, *b, *c, *d]), rest),
        _ => bail!("it is not a NumPy array"),
    };
    let (header, elements) = rest.split_at_checked(length as usize).context("it is cut short")?;
    let header = str::from_utf8(header)?;
    let between = |start: &str, end| Some(header.split_once(start)?.1.split_once(end)?.0);
    let description = between("'descr': '", '\'').context("it has no type")?;
    let dtype = DESCRIPTIONS.iter().find(|(_, known)| *known == description);
    let dtype =
        dtype.with_context(|| format!("the compiler takes no weights of type {description}"))?.0;
    let shape = between("'shape': (", ')').context("it has no shape")?.split(',').map(str::trim);
    let mut shape: Vec<usize> =
        shape.filter(|s| !s.is_empty()).map(str::parse).collect::<Result<_, _>>()?;
    let size = shape.iter().try_fold(dtype.size(), |size, &length| size.checked_mul(length));
    ensure!(size == Some(elements.len()), "its size is not that of its shape");

    shape.retain(|&length| length != 1);
    let reordered;
    let (order, elements) = match shape[..] {
        _ if !header.contains("'fortran_order': True") || elements.is_empty() => {
            (Order::Rows, elements)
        }
        [] | [_] => (Order::Rows, elements),
        [_, columns] => (Order::Columns(Some(columns)), elements),
        _ => {
            reordered = reverse_axes(elements, dtype.size(), &shape);
            (Order::Rows, &reordered[..])
        }
    };
    let halves = [DType::Bf16, DType::F16].into_iter().filter(|_| dtype == DType::F32);
    let (dtype, blob) =
        match halves.filter_map(|half| Some((half, exactly_as(half, elements)?))).next() {
            Some((half, bytes)) => (half, store.put(&bytes)?),
            None => (dtype, store.put(elements)?),
        };
    Ok(StoredWeight { name: name.to_owned(), dtype, blob, order })
}

/// The float32 `elements` in 16 bits, if not one bit is lost.
fn exactly_as(half: DType, elements: &[u8]) -> Option<Vec<u8>> {
    let mut all = Vec::with_capacity(elements.len() / 2);
    let (mut values, mut narrowed, mut again) = (Vec::new(), Vec::new(), Vec::new());
    for chunk in elements.chunks(64 << 10) {
        widen(DType::F32, chunk, &mut values);
        narrow(&values, half, &mut narrowed);
        widen(half, &narrowed, &mut values);
        narrow(&values, DType::F32, &mut again);
        (again == chunk).then(|| all.extend_from_slice(&narrowed))?;
    }
    Some(all)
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
    #[test]
    fn an_array_in_fortran_order_gets_its_axes_back() {
        let fortran: Vec<u8> = (0..12).collect();
        assert_eq!(
            super::reverse_axes(&fortran, 1, &[2, 3, 2]),
            [0, 6, 2, 8, 4, 10, 1, 7, 3, 9, 5, 11]
        );
    }
}

//! Streams a piece's weights into an `.npz`, always with 64-bit sizes as NumPy does.

use std::fs::File;
use std::io::{BufWriter, Seek, Write};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use mlkiln_cache::Store;

use super::{ARRAY_MAGIC, CENTRAL_HEADER, DESCRIPTIONS, LOCAL_HEADER, ZIP64};
use crate::pack::float::{narrow, range, widen};
use crate::tensor::Tensor;
use crate::weight::{DType, Data};

const END_64: u32 = 0x0606_4B50;
const END_64_LOCATOR: u32 = 0x0706_4B50;
const END: u32 = 0x0605_4B50;
/// Zip 4.5, the first version with 64-bit sizes.
const VERSION: u16 = 45;
const NAMES_ARE_UTF8: u16 = 1 << 11;
const JANUARY_1980: u16 = 0x21;
const CHECKSUM_OFFSET: u64 = 14;

/// The little-endian bytes of some numbers, one after the other.
macro_rules! fields {
    ($($number:expr),* $(,)?) => { [$(&$number.to_le_bytes()[..]),*].concat() };
}

/// Writes `tensors` to `file` with the types and shapes that the MLIR declares.
pub(crate) fn write_npz(store: &Store, tensors: &[Tensor], file: &mut File) -> Result<()> {
    let mut file = BufWriter::new(file);
    let mut directory = Vec::new();
    for tensor in tensors {
        let name = format!("{}.npy", tensor.declared.name);
        let name_length = u16::try_from(name.len()).context("a weight's name is too long")?;
        let header = array_header(tensor)?;
        let size = (header.len() + tensor.declared.count() * tensor.declared.dtype.size()) as u64;
        let common = |checksum: u32| {
            fields![
                VERSION,
                NAMES_ARE_UTF8,
                0u16,
                0u16,
                JANUARY_1980,
                checksum,
                u32::MAX,
                u32::MAX,
                name_length
            ]
        };
        let start = file.stream_position()?;
        let sizes = fields![ZIP64, 16u16, size, size];
        file.write_all(
            &[fields![LOCAL_HEADER], common(0), fields![20u16], name.clone().into(), sizes]
                .concat(),
        )?;

        let mut checksum = crc32fast::Hasher::new();
        let mut write = |bytes: &[u8]| {
            checksum.update(bytes);
            Ok(file.write_all(bytes)?)
        };
        write(&header)?;
        write_elements(store, tensor, &mut write)?;
        file.flush()?;
        let checksum = checksum.finalize();
        file.get_ref().write_all_at(&checksum.to_le_bytes(), start + CHECKSUM_OFFSET)?;

        directory.extend([fields![CENTRAL_HEADER, VERSION], common(checksum)].concat());
        directory.extend(fields![28u16, 0u16, 0u16, 0u16, 0u32, u32::MAX]);
        directory.extend([name.into(), fields![ZIP64, 24u16, size, size, start]].concat());
    }
    let (start, size, count) =
        (file.stream_position()?, directory.len() as u64, tensors.len() as u64);
    directory
        .extend(fields![END_64, 44u64, VERSION, VERSION, 0u32, 0u32, count, count, size, start]);
    directory.extend(fields![END_64_LOCATOR, 0u32, start + size, 1u32]);
    let count = u16::try_from(count).unwrap_or(u16::MAX);
    let [size, start] = [size, start].map(|number| u32::try_from(number).unwrap_or(u32::MAX));
    directory.extend(fields![END, 0u16, 0u16, count, count, size, start, 0u16]);
    file.write_all(&directory)?;
    Ok(file.flush()?)
}

fn array_header(tensor: &Tensor) -> Result<Vec<u8>> {
    let description = DESCRIPTIONS.iter().find(|(dtype, _)| *dtype == tensor.declared.dtype);
    let (_, description) = description.context("NumPy has no such type")?;
    let shape: Vec<_> = tensor.declared.shape.iter().map(usize::to_string).collect();
    let shape = shape.join(", ") + if shape.len() == 1 { "," } else { "" };
    let text =
        format!("{{'descr': '{description}', 'fortran_order': False, 'shape': ({shape}), }}");
    let prefix = ARRAY_MAGIC.len() + 4;
    let length = (prefix + text.len() + 1).next_multiple_of(64) - prefix;
    let text = format!("{text:<0$}\n", length - 1);
    Ok([ARRAY_MAGIC, &[1, 0], &u16::try_from(length)?.to_le_bytes(), text.as_bytes()].concat())
}

fn write_elements(
    store: &Store,
    tensor: &Tensor,
    write: &mut dyn FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    // A mask that a converter made may hold infinities on purpose.
    let must_be_finite =
        tensor.declared.is_only_data() || matches!(tensor.weight.data, Data::Source(_));
    let (mut values, mut bytes) = (Vec::new(), Vec::new());
    tensor.read(store, false, 1, &mut |chunk| {
        if tensor.declared.dtype != DType::F32 {
            return write(chunk).map(|()| true);
        }
        widen(tensor.dtype(), chunk, &mut values);
        if must_be_finite {
            tensor.check_finite(range(&values))?;
        }
        narrow(&values, DType::F32, &mut bytes);
        write(&bytes).map(|()| true)
    })
}

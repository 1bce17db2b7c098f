//! Streams a piece's weights into an `.npz`.

use std::fs::File;
use std::io::{BufWriter, Write};

use anyhow::Result;
use mlkiln_cache::Store;
use npyz::{WriteOptions, WriterBuilder};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use super::types::to_numpy;
use crate::dtype::DType;
use crate::float::{narrow, range, widen};
use crate::tensor::Tensor;
use crate::weight::Data;

/// Writes `tensors` to `file` with the types and shapes that the MLIR declares.
pub(crate) fn write_npz(store: &Store, tensors: &[Tensor], file: &mut File) -> Result<()> {
    // As NumPy writes them: not compressed, and always with 64-bit sizes.
    let options =
        SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    let mut zip = ZipWriter::new(BufWriter::new(file));
    for tensor in tensors {
        zip.start_file(format!("{}.npy", tensor.declared.name), options)?;
        let shape: Vec<_> = tensor.declared.shape.iter().map(|&length| length as u64).collect();
        let header = WriteOptions::new_header_only().dtype(to_numpy(tensor.declared.dtype)?);
        header.shape(&shape).writer(&mut zip).write_header_only()?;
        write_elements(store, tensor, &mut |bytes| Ok(zip.write_all(bytes)?))?;
    }
    Ok(zip.finish()?.flush()?)
}

fn write_elements(
    store: &Store,
    tensor: &Tensor,
    write: &mut dyn FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    // A mask that a converter made may hold infinities on purpose.
    let must_be_finite =
        tensor.declared.is_only_data() || matches!(tensor.weight.data, Data::Source(_));
    let mut values = Vec::new();
    let mut bytes = Vec::new();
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

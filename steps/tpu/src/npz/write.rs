//! Streams a piece's weights into an `.npz`.

use std::fs::File;
use std::io::{BufWriter, Seek, Write};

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

/// Writes an `.npz`, one array after another.
pub(crate) struct NpzWriter<W: Write + Seek>(ZipWriter<BufWriter<W>>);

impl<W: Write + Seek> NpzWriter<W> {
    pub fn new(file: W) -> Self {
        Self(ZipWriter::new(BufWriter::new(file)))
    }

    /// Starts an array, and gives the writer of its elements.
    pub(super) fn start(
        &mut self,
        name: &str,
        dtype: npyz::DType,
        shape: &[usize],
    ) -> Result<&mut dyn Write> {
        // As NumPy writes them: not compressed, and always with 64-bit sizes.
        let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
        self.0.start_file(format!("{name}.npy"), options.large_file(true))?;
        let shape: Vec<_> = shape.iter().map(|&length| length as u64).collect();
        let header = WriteOptions::new_header_only().dtype(dtype);
        header.shape(&shape).writer(&mut self.0).write_header_only()?;
        Ok(&mut self.0)
    }

    pub fn finish(self) -> Result<()> {
        Ok(self.0.finish()?.flush()?)
    }
}

/// Writes `tensors` to `file` with the types and shapes that the MLIR declares.
pub(crate) fn write_npz(store: &Store, tensors: &[Tensor], file: &mut File) -> Result<()> {
    let mut npz = NpzWriter::new(file);
    for tensor in tensors {
        let declared = &tensor.declared;
        let elements = npz.start(&declared.name, to_numpy(declared.dtype)?, &declared.shape)?;
        write_elements(store, tensor, &mut |bytes| Ok(elements.write_all(bytes)?))?;
    }
    npz.finish()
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

//! The `.npz` of a lowered module: read as the compiler wrote it, and written again with other arrays.

use std::fs::File;
use std::io::{BufReader, Read, Write};
use std::path::Path;

use anyhow::{Context, Result};
use npyz::NpyHeader;
use zip::read::read_zipfile_from_stream;

use super::write::NpzWriter;
use crate::module::DeclaredWeight;

/// An array of an `.npz`, in memory.
pub(crate) struct Array {
    pub name: String,
    /// The shape that the module declares. The file holds some arrays flat.
    pub shape: Vec<usize>,
    /// The elements, row by row.
    pub bytes: Vec<u8>,
    dtype: npyz::DType,
}

/// Reads these `weights` from a file that the compiler wrote. It goes from member to member,
/// because the compiler ends the zip's directory with a record of the wrong length.
pub(crate) fn read_arrays(path: &Path, weights: &[DeclaredWeight]) -> Result<Vec<Array>> {
    let mut file = BufReader::new(fs_err::File::open(path)?);
    let mut arrays = Vec::new();
    while let Some(mut member) = read_zipfile_from_stream(&mut file)? {
        let name = member.name()?.into_owned();
        let name = name.strip_suffix(".npy").context("the compiler wrote no NumPy array")?;
        let header = NpyHeader::from_reader(&mut member)?;
        let mut bytes = Vec::new();
        member.read_to_end(&mut bytes)?;
        if let Some(declared) = weights.iter().find(|weight| weight.name == name) {
            let shape = declared.shape.clone();
            arrays.push(Array { name: name.to_owned(), shape, bytes, dtype: header.dtype() });
        }
    }
    Ok(arrays)
}

impl Array {
    /// Drops all but the first index of the first axis.
    pub fn keep_first_row(&mut self) {
        self.bytes.truncate(self.bytes.len() / self.shape[0]);
        self.shape[0] = 1;
    }

    /// Starts an array of the same name and type in `npz`, and gives the writer of its elements.
    pub fn start_with_shape<'a>(
        &self,
        npz: &'a mut NpzWriter<&mut File>,
        shape: &[usize],
    ) -> Result<&'a mut dyn Write> {
        npz.start(&self.name, self.dtype.clone(), shape)
    }
}

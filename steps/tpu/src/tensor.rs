//! A weight together with its declaration, read in chunks that stay in the processor's cache.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use mlkiln_cache::Store;

use crate::dtype::DType;
use crate::float::ValueRange;
use crate::module::{DeclaredWeight, Module};
use crate::weight::{Order, Weight};

/// Elements in a chunk: with their float32 copy they fit a second-level cache of 256 KB.
pub(crate) const CHUNK: usize = 32 << 10;
/// The side of the squares in which a matrix is transposed.
const TILE: usize = 32;

/// A weight that a module declares, with its values.
#[derive(Clone, Debug)]
pub(crate) struct Tensor {
    pub declared: DeclaredWeight,
    pub weight: Weight,
}

/// Takes chunks of elements, and says whether it wants more.
pub(crate) type TakeChunk<'a> = &'a mut dyn FnMut(&[u8]) -> Result<bool>;

impl Tensor {
    /// Finds each weight of `module` among `weights`.
    pub fn bind(module: &Module, weights: &[Weight]) -> Result<Vec<Self>> {
        let by_name: HashMap<_, _> = weights.iter().map(|weight| (weight.name(), weight)).collect();
        let bind = |declared: &DeclaredWeight| {
            let name = &declared.name;
            let weight = by_name.get(name.as_str());
            let weight =
                *weight.with_context(|| format!("no values are given for the weight {name}"))?;
            let given = weight.dtype;
            let wanted = declared.dtype;
            let fits =
                if wanted == DType::F32 { given.is_float() } else { given.size() == wanted.size() };
            ensure!(
                fits,
                "tensor {} holds {given:?} elements, where {wanted:?} is needed",
                weight.label
            );
            Ok(Self { declared: declared.clone(), weight: weight.clone() })
        };
        module.weights.iter().map(bind).collect()
    }

    /// The type of the elements that [`read`](Self::read) gives.
    pub fn dtype(&self) -> DType {
        if self.declared.dtype == DType::F32 { self.weight.dtype } else { self.declared.dtype }
    }

    /// Passes the elements to `visit` row by row, or column by column if `transposed`.
    ///
    /// Chunks hold whole `unit`s, which must divide the length of a row or column. Only a change of
    /// order needs the whole tensor in memory. The bytes are verified when the last one is read.
    pub fn read(
        &self,
        store: &Store,
        transposed: bool,
        unit: usize,
        visit: TakeChunk,
    ) -> Result<()> {
        let count = self.declared.count();
        let element = self.dtype().size();
        let (mut reader, size) = self.weight.open(store)?;
        ensure!(
            size == (count * element) as u64,
            "tensor {} has {size} bytes, which is not the shape {:?} in {:?}",
            self.weight.label,
            self.declared.shape,
            self.dtype()
        );
        let wanted = transposed.then(|| self.declared.matrix().1);
        let held = match self.weight.order {
            Order::Rows => None,
            Order::Columns(columns) => Some(columns.unwrap_or(self.declared.matrix().1)),
        };
        if held == wanted || count == 0 {
            let mut buffer = vec![0; CHUNK.next_multiple_of(unit).min(count) * element];
            let mut left = count * element;
            while left > 0 {
                buffer.truncate(left);
                reader.read_exact(&mut buffer)?;
                left -= buffer.len();
                if !visit(&buffer)? {
                    break;
                }
            }
            return Ok(());
        }

        let mut bytes = vec![0; count * element];
        reader.read_exact(&mut bytes)?;
        match (held, wanted) {
            (Some(columns), Some(wanted)) => {
                let mut rows = Vec::with_capacity(bytes.len());
                transpose(&bytes, element, columns, &mut |chunk| {
                    rows.extend_from_slice(chunk);
                    Ok(true)
                })?;
                transpose(&rows, element, count / wanted, visit)
            }
            (Some(columns), None) => transpose(&bytes, element, columns, visit),
            (None, _) => transpose(&bytes, element, self.declared.matrix().0, visit),
        }
    }

    /// Fails unless `range`, which was found among this tensor's values, is finite.
    pub fn check_finite(&self, range: ValueRange) -> Result<()> {
        let what = if range.min().is_nan() || range.max().is_nan() { "NaN" } else { "infinite" };
        ensure!(
            range.is_finite(),
            "tensor {} holds {what} values, so the model would compute garbage; \
             export the checkpoint again, or go back to one from before its training diverged",
            self.weight.label
        );
        Ok(())
    }
}

/// Passes the columns of a matrix with so many `rows` to `visit`.
fn transpose(bytes: &[u8], element: usize, rows: usize, visit: TakeChunk) -> Result<()> {
    match element {
        1 => transpose_as::<1>(bytes, rows, visit),
        2 => transpose_as::<2>(bytes, rows, visit),
        _ => transpose_as::<4>(bytes, rows, visit),
    }
}

fn transpose_as<const N: usize>(bytes: &[u8], rows: usize, visit: TakeChunk) -> Result<()> {
    let elements: &[[u8; N]] = bytes.as_chunks().0;
    ensure!(rows > 0 && elements.len().is_multiple_of(rows), "a transposed weight is no matrix");
    let columns = elements.len() / rows;
    let mut band = vec![[0; N]; TILE.min(columns) * rows];
    let mut tile = [[[0; N]; TILE]; TILE];
    for left in (0..columns).step_by(TILE) {
        let width = TILE.min(columns - left);
        for top in (0..rows).step_by(TILE) {
            let height = TILE.min(rows - top);
            for (row, line) in tile[..height].iter_mut().enumerate() {
                line[..width].copy_from_slice(&elements[(top + row) * columns + left..][..width]);
            }
            for column in 0..width {
                for (place, line) in band[column * rows + top..][..height].iter_mut().zip(&tile) {
                    *place = line[column];
                }
            }
        }
        if !visit(band[..width * rows].as_flattened())? {
            break;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_matrix_of_any_size_is_transposed() {
        for (rows, columns) in [(1, 1), (3, 70), (65, 33), (64, 64)] {
            let bytes: Vec<u8> =
                (0..rows * columns).flat_map(|i| (i as u16).to_le_bytes()).collect();
            let mut found = Vec::new();
            transpose(&bytes, 2, rows, &mut |chunk| {
                found.extend_from_slice(chunk);
                Ok(true)
            })
            .unwrap();
            let expected = (0..rows * columns).map(|i| (i % rows * columns + i / rows) as u16);
            assert_eq!(found, expected.flat_map(u16::to_le_bytes).collect::<Vec<_>>());
        }
    }
}

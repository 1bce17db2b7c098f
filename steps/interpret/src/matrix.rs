//! A matrix of weights in the form in which it is stored. Rows become float32 as they are used.

use anyhow::{Result, bail, ensure};
use half::f16;
use half::slice::HalfFloatSliceExt;
use multiversion::multiversion;

/// The side of the squares in which a matrix is transposed.
const TILE: usize = 32;

/// The type of a matrix's elements, which are little-endian.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Element {
    F32,
    Bf16,
    F16,
    U8,
}

/// The rows of a quantised matrix. A value is its code less its group's zero, times the scale.
#[derive(Clone, Debug)]
pub struct Codes {
    /// The bits of a code: 4 or 8.
    pub bits: usize,
    /// One code a byte, or two with the first in the low half.
    pub codes: Vec<u8>,
    /// The scale of each group. Every row has as many groups, all of one length.
    pub scales: Vec<f32>,
    /// The code that stands for zero in each group.
    pub zeros: Vec<f32>,
}

/// Weights, row by row.
#[derive(Clone, Debug)]
pub struct Matrix {
    rows: usize,
    columns: usize,
    data: Data,
}

#[derive(Clone, Debug)]
enum Data {
    Elements(Element, Vec<u8>),
    Codes(Codes),
    /// The rows of one matrix, and then those of another.
    Stacked(Box<[Matrix; 2]>),
}

impl Element {
    /// The size of one element, in bytes.
    pub fn size(self) -> usize {
        match self {
            Self::U8 => 1,
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }
}

impl Matrix {
    /// The matrix whose elements are `bytes`.
    pub fn new([rows, columns]: [usize; 2], element: Element, bytes: Vec<u8>) -> Result<Self> {
        ensure!(
            !bytes.is_empty() && bytes.len() == rows * columns * element.size(),
            "{} bytes are not {rows} rows of {columns} elements of {element:?}",
            bytes.len()
        );
        Ok(Self { rows, columns, data: Data::Elements(element, bytes) })
    }

    /// The matrix with these `values`.
    pub fn of_floats(size: [usize; 2], values: &[f32]) -> Result<Self> {
        let bytes: Vec<_> = values.iter().map(|value| value.to_le_bytes()).collect();
        Self::new(size, Element::F32, bytes.into_flattened())
    }

    /// The matrix with these `codes`.
    pub fn quantized([rows, columns]: [usize; 2], codes: Codes) -> Result<Self> {
        let count = rows * columns;
        let groups = codes.scales.len();
        ensure!(
            matches!(codes.bits, 4 | 8)
                && count > 0
                && codes.codes.len() * 8 == count * codes.bits
                && codes.zeros.len() == groups
                && groups.is_multiple_of(rows)
                && (count * codes.bits / 8).is_multiple_of(groups),
            "the codes, scales and zeros are not those of {rows} rows of {columns} values"
        );
        Ok(Self { rows, columns, data: Data::Codes(codes) })
    }

    /// The matrix with the rows of this one, and then those of `below`.
    pub fn above(self, below: Self) -> Result<Self> {
        ensure!(self.columns == below.columns, "the rows of two matrices differ in length");
        let (rows, columns) = (self.rows + below.rows, self.columns);
        Ok(Self { rows, columns, data: Data::Stacked(Box::new([self, below])) })
    }

    /// The numbers of rows and of columns.
    pub fn size(&self) -> [usize; 2] {
        [self.rows, self.columns]
    }

    /// All values, row by row.
    pub fn to_floats(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows * self.columns];
        self.read_rows(0, &mut values);
        values
    }

    /// Fills `values` with whole rows, from the row `first` on.
    pub fn read_rows(&self, first: usize, values: &mut [f32]) {
        let start = first * self.columns;
        match &self.data {
            Data::Elements(element, bytes) => {
                widen(*element, &bytes[start * element.size()..], values)
            }
            Data::Codes(codes) => {
                dequantize(codes, self.rows * self.columns / codes.scales.len(), start, values)
            }
            Data::Stacked(parts) => {
                let [upper, lower] = &**parts;
                let in_upper = upper.rows.saturating_sub(first) * self.columns;
                let (first_values, last_values) = values.split_at_mut(in_upper.min(values.len()));
                upper.read_rows(first.min(upper.rows), first_values);
                lower.read_rows(first.saturating_sub(upper.rows), last_values);
            }
        }
    }

    /// The matrix whose rows are this one's columns.
    pub(crate) fn transposed(self) -> Result<Self> {
        let Data::Elements(element, bytes) = self.data else {
            bail!("it is quantised along the wrong axis");
        };
        let bytes = match element.size() {
            1 => transpose::<1>(&bytes, self.rows),
            2 => transpose::<2>(&bytes, self.rows),
            _ => transpose::<4>(&bytes, self.rows),
        };
        Self::new([self.columns, self.rows], element, bytes)
    }

    /// The elements of a matrix of bytes.
    pub(crate) fn into_bytes(self) -> Result<Vec<u8>> {
        match self.data {
            Data::Elements(Element::U8, bytes) => Ok(bytes),
            _ => bail!("its elements are not bytes"),
        }
    }
}

fn transpose<const N: usize>(bytes: &[u8], rows: usize) -> Vec<u8> {
    let elements: &[[u8; N]] = bytes.as_chunks().0;
    let columns = elements.len() / rows;
    let mut turned = vec![[0; N]; elements.len()];
    for (band, lines) in turned.chunks_mut(TILE * rows).enumerate() {
        for top in (0..rows).step_by(TILE) {
            for (line, column) in lines.chunks_mut(rows).zip(band * TILE..) {
                for (place, row) in line[top..rows.min(top + TILE)].iter_mut().zip(top..) {
                    *place = elements[row * columns + column];
                }
            }
        }
    }
    turned.into_flattened()
}

/// Fills `values` with the first elements of `bytes`.
#[multiversion(targets("x86_64+avx2"))]
fn widen(element: Element, bytes: &[u8], values: &mut [f32]) {
    #[inline(always)]
    fn each<const N: usize>(bytes: &[u8], values: &mut [f32], read: impl Fn([u8; N]) -> f32) {
        for (value, element) in values.iter_mut().zip(bytes.as_chunks().0) {
            *value = read(*element);
        }
    }

    match element {
        Element::F32 => each(bytes, values, f32::from_le_bytes),
        Element::Bf16 => {
            each(bytes, values, |b| f32::from_bits(u32::from(u16::from_le_bytes(b)) << 16))
        }
        Element::U8 => each(bytes, values, |[byte]| byte.into()),
        Element::F16 => {
            const BATCH: usize = 256;
            let mut halves = [f16::ZERO; BATCH];
            for (values, bytes) in values.chunks_mut(BATCH).zip(bytes.chunks(2 * BATCH)) {
                for (half, element) in halves.iter_mut().zip(bytes.as_chunks().0) {
                    *half = f16::from_le_bytes(*element);
                }
                halves[..values.len()].convert_to_f32_slice(values);
            }
        }
    }
}

/// Fills `values` with whole groups of `group` values, from the value at `start` on.
#[multiversion(targets("x86_64+avx2"))]
fn dequantize(matrix: &Codes, group: usize, start: usize, values: &mut [f32]) {
    let first = start / group;
    let parameters = matrix.scales[first..].iter().zip(&matrix.zeros[first..]);
    let codes = matrix.codes[start * matrix.bits / 8..].chunks_exact(group * matrix.bits / 8);
    for ((values, codes), (scale, zero)) in
        values.chunks_exact_mut(group).zip(codes).zip(parameters)
    {
        let value_of = |code: u8| (f32::from(code) - zero) * scale;
        if matrix.bits == 8 {
            values.iter_mut().zip(codes).for_each(|(value, code)| *value = value_of(*code));
        } else {
            for (pair, byte) in values.as_chunks_mut().0.iter_mut().zip(codes) {
                *pair = [value_of(byte & 15), value_of(byte >> 4)];
            }
        }
    }
}

//! Probe weights: seeded stand-ins for a checkpoint's values, with which a template is compiled.
//!
//! No two are alike, so each can be recognised in the compiler's output. They also hold every
//! awkward case that the packer accepts, so that proving a template proves those too.

use std::io::{self, Read};
use std::sync::Arc;

use mlkiln_cache::Digest;
use multiversion::multiversion;
use serde::Serialize;

use crate::dtype::DType;
use crate::module::DeclaredWeight;
use crate::pack::LARGEST_PROVEN;
use crate::weight::{Data, Weight};

/// A matrix with at least so many rows has [`AWKWARD_ROWS`] after its first.
const ROWS_FOR_AWKWARD: usize = 32;

/// Values that are hard to round or to quantise. Each pattern is repeated along a row,
/// so that every group of the row sees all of it.
const AWKWARD_ROWS: [[f32; 8]; 20] = [
    [0.0; 8],
    [-0.0; 8],
    [0.25; 8],
    [-0.25; 8],
    // With a scale of one, these fall halfway between two codes: asymmetric at 4 and 8 bits,
    // symmetric at 4 and 8 bits, and signed.
    [-6.5, 8.5, 0.5, -0.5, 1.5, -1.5, 2.5, -2.5],
    [-100.5, 154.5, 0.5, -0.5, 1.5, -1.5, 2.5, -2.5],
    [-7.5, 7.5, 0.5, -0.5, 1.5, -1.5, 2.5, -2.5],
    [-127.5, 127.5, 0.5, -0.5, 1.5, -1.5, 2.5, -2.5],
    [-127.0, 126.5, 0.5, -0.5, 1.5, -1.5, 2.5, -2.5],
    // Of one sign, so that the zero is clamped.
    [1.0, 1.5, 2.0, 1.25, 1.75, 1.125, 1.0, 1.875],
    [-1.0, -1.5, -2.0, -1.25, -1.75, -1.125, -1.0, -1.875],
    // Closer together than the least scale, subnormal in f16, and subnormal in float32.
    [1e-7, -2e-7, 3e-6, 0.0, -1e-6, 5e-9, 1e-12, -1e-30],
    [6e-5, -3e-5, 5.9604645e-8, 2.9802322e-8, 8.940697e-8, -1.4901161e-7, 6.1e-5, -1e-5],
    [1e-38, -1e-38, 9.1835e-41, -5e-39, 1e-40, 1.175e-38, -1.1754942e-38, 0.0],
    // Subnormal values beside a symmetric scale that is just normal, or just not, at 4 and 8 bits.
    [1e-37, -1e-37, 1e-38, -1e-38, 1.1e-38, 3e-38, -5e-38, 0.0],
    [2e-36, -2e-36, 1e-38, -1e-38, 1.1e-38, 3e-38, -5e-37, 0.0],
    [5e-38, -5e-38, 2e-38, -2e-38, 1e-38, 3e-38, -4e-38, 0.0],
    [LARGEST_PROVEN, -LARGEST_PROVEN, 30000.0, -1000.0, 1.0, -0.001, 0.0, 12345.0],
    // Halfway between two bf16 values, and between two f16 values.
    [257.0, 259.0, -257.0, -259.0, 0.5, -0.5, 261.0, -263.0],
    [2049.0, 2051.0, -2049.0, -2051.0, 0.5, -0.5, 2053.0, -2055.0],
];

/// The values of one probe weight, which are made as they are read.
#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Probe {
    seed: u32,
    rows: usize,
    row_length: usize,
    dtype: DType,
}

impl Probe {
    /// The probe for `declared`. The rows of a linear's probe are the rows that are quantised.
    pub fn weight(declared: &DeclaredWeight, seed: u32) -> Weight {
        let (rows, columns) = declared.matrix();
        let (rows, row_length) =
            if declared.is_linear() { (columns, rows) } else { (rows, columns) };
        let probe = Self { seed: mix(seed), rows, row_length, dtype: declared.dtype };
        let data = Data::Streamed {
            recipe: Digest::of_value("probe", &probe),
            size: probe.size(),
            open: Arc::new(move || Ok(Box::new(probe.reader()))),
        };
        let weight = Weight::new(declared.name.clone(), declared.dtype, data);
        if declared.is_linear() { weight.transposed() } else { weight }
    }

    fn size(&self) -> u64 {
        (self.rows * self.row_length * self.dtype.size()) as u64
    }

    fn reader(&self) -> impl Read + use<> {
        Rows { probe: *self, next: 0, row: vec![0; self.row_length * self.dtype.size()], left: 0 }
    }

    fn write_row(&self, index: usize, row: &mut [u8]) {
        let seed = mix(self.seed ^ index as u32);
        if self.dtype != DType::F32 {
            row.iter_mut()
                .zip(0u32..)
                .for_each(|(byte, at)| *byte = mix(seed.wrapping_add(at)) as u8);
            return;
        }
        // Rows differ in centre and width, so that their zeros and scales differ too.
        let centre = if index == 0 { 0.0 } else { unit(seed) };
        fill(row, seed, centre, 1.0 / (1 << (seed % 8)) as f32);
        let elements = row.as_chunks_mut().0;
        if self.rows >= ROWS_FOR_AWKWARD {
            if let Some(pattern) = index.checked_sub(1).and_then(|index| AWKWARD_ROWS.get(index)) {
                let values = pattern.iter().cycle();
                elements
                    .iter_mut()
                    .zip(values)
                    .for_each(|(element, value)| *element = value.to_le_bytes());
            }
        } else if index == 0 {
            // Every other element stays random, so that any part of the vector can be recognised.
            let spare = elements.iter_mut().skip(1).step_by(2);
            let values = AWKWARD_ROWS.iter().rev().flatten();
            spare.zip(values).for_each(|(element, value)| *element = value.to_le_bytes());
        }
    }
}

#[multiversion(targets = "simd")]
fn fill(row: &mut [u8], seed: u32, centre: f32, width: f32) {
    for (at, element) in row.as_chunks_mut().0.iter_mut().enumerate() {
        *element = ((unit(mix(seed.wrapping_add(at as u32))) + centre) * width).to_le_bytes();
    }
}

/// Scrambles a number, with the last step of MurmurHash3.
#[inline(always)]
fn mix(number: u32) -> u32 {
    let number = (number ^ number >> 16).wrapping_mul(0x85EB_CA6B);
    let number = (number ^ number >> 13).wrapping_mul(0xC2B2_AE35);
    number ^ number >> 16
}

/// Maps random bits to a float between -1 and 1.
#[inline(always)]
fn unit(bits: u32) -> f32 {
    bits as i32 as f32 / (1u32 << 31) as f32
}

/// Reads a probe, making one row at a time.
struct Rows {
    probe: Probe,
    next: usize,
    row: Vec<u8>,
    /// How much of `row` has not been read.
    left: usize,
}

impl Read for Rows {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.left == 0 && self.next < self.probe.rows {
            self.probe.write_row(self.next, &mut self.row);
            self.next += 1;
            self.left = self.row.len();
        }
        let count = (&self.row[self.row.len() - self.left..]).read(buffer)?;
        self.left -= count;
        Ok(count)
    }
}

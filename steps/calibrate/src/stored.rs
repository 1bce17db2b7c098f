//! A calibrated matrix as it is kept, and as the compiler is given it.
//!
//! The compiler takes floats and rounds them itself. So it is given *stand-ins*: floats that plain
//! rounding turns into exactly the chosen codes, scales and zeros. Nothing after that knows of the
//! calibration, and the module, the layout and the commands are those of the plain model.
//!
//! The rows are kept one after the other, each as a tag and then one of:
//!
//! | Tag | Row |
//! |---|---|
//! | 0 | The checkpoint's own values, as float32 |
//! | 1 | Each group's scale as float32, each group's zero as a byte, and the codes as the chip packs them |

use std::io::{self, Read};

use mlkiln_tpu::pack::{Quantized, Spread};

use crate::grid::{Format, Grid};

const FLOATS: u8 = 0;
const CODES: u8 = 1;

/// The codes, scales and zeros that the compiler makes of some rows.
pub(crate) struct Codes {
    /// The level of each weight: its code less its group's zero.
    levels: Vec<f32>,
    packed: Quantized,
    format: Format,
}

impl Codes {
    /// Rounds `rows` as the compiler does.
    pub fn of(format: Format, rows: &[f32]) -> Self {
        let mut packed = Quantized::new(format.scheme, rows.len());
        packed.extend(rows);
        Self { levels: levels(format, &packed.codes, &packed.zeros), packed, format }
    }

    /// The codes of a row with these `levels` on `grids`, unless the compiler would find others.
    pub fn chosen(format: Format, levels: &[f32], grids: &[Grid]) -> Option<Self> {
        let scales: Vec<_> = grids.iter().map(|grid| grid.scale).collect();
        let codes = Self::of(format, &stand_ins(format, levels.to_vec(), &scales));
        (codes.levels == levels && codes.packed.scales == scales).then_some(codes)
    }

    /// The weights that the chip computes with.
    pub fn values(&self) -> Vec<f32> {
        let scales = self.packed.scales.iter().map(|&scale| self.format.rounded(scale));
        scaled(self.levels.clone(), scales, self.format)
    }

    /// Appends the codes of one row to `bytes`.
    pub fn write(&self, bytes: &mut Vec<u8>) {
        bytes.push(CODES);
        bytes.extend(self.packed.scales.iter().flat_map(|scale| scale.to_le_bytes()));
        bytes.extend(self.packed.zeros.iter().map(|&zero| zero as u8));
        bytes.extend(&self.packed.codes);
    }
}

/// Appends a row that is left to the compiler to `bytes`.
pub(crate) fn write_floats(row: &[f32], bytes: &mut Vec<u8>) {
    bytes.push(FLOATS);
    bytes.extend(row.iter().flat_map(|value| value.to_le_bytes()));
}

fn levels(format: Format, codes: &[u8], zeros: &[f32]) -> Vec<f32> {
    let mut levels: Vec<f32> = match (format.scheme.bits, format.scheme.spread) {
        (4, _) => codes.iter().flat_map(|pair| [pair & 15, pair >> 4]).map(f32::from).collect(),
        (_, Spread::Signed) => codes.iter().map(|&code| f32::from(code as i8)).collect(),
        _ => codes.iter().copied().map(f32::from).collect(),
    };
    for (group, zero) in levels.chunks_mut(format.scheme.group).zip(zeros) {
        group.iter_mut().for_each(|level| *level -= zero);
    }
    levels
}

fn scaled(mut levels: Vec<f32>, scales: impl Iterator<Item = f32>, format: Format) -> Vec<f32> {
    for (group, scale) in levels.chunks_mut(format.scheme.group).zip(scales) {
        group.iter_mut().for_each(|level| *level *= scale);
    }
    levels
}

/// Floats that round to `levels`. Each product is exact, as a scale has 11 bits at most.
fn stand_ins(format: Format, mut levels: Vec<f32>, scales: &[f32]) -> Vec<f32> {
    if format.scheme.spread == Spread::Symmetric {
        // The scale comes from the largest magnitude, which is taken to lie halfway between the
        // magnitudes of the two ends: 7.5 for the levels -8 and 7.
        let edge = format.steps() / 2.0;
        let ends = levels.iter_mut().filter(|level| (**level + 0.5).abs() == edge);
        ends.for_each(|level| *level += 0.5);
    }
    scaled(levels, scales.iter().copied(), format)
}

/// Reads a kept matrix as its stand-ins: rows of little-endian float32.
pub struct StandIns<R> {
    kept: R,
    format: Format,
    width: usize,
    /// What is left of the row that is being read.
    row: io::Cursor<Vec<u8>>,
}

impl<R: Read> StandIns<R> {
    /// For what [`Calibrator::quantize`](crate::Calibrator::quantize) made of rows of this `width`.
    pub fn new(kept: R, format: Format, width: usize) -> Self {
        Self { kept, format, width, row: io::Cursor::default() }
    }

    /// The next row, which is empty after the last.
    fn next_row(&mut self) -> io::Result<Vec<u8>> {
        let Self { kept, format, width, .. } = self;
        let mut tag = [0];
        if kept.read(&mut tag)? == 0 {
            return Ok(Vec::new());
        }
        let mut take = |count| {
            let mut bytes = vec![0; count];
            kept.read_exact(&mut bytes).map(|()| bytes)
        };
        if tag == [FLOATS] {
            return take(4 * *width);
        }
        let groups = *width / format.scheme.group;
        let scales = take(4 * groups)?;
        let scales: Vec<_> = scales.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
        let zeros: Vec<_> = take(groups)?.into_iter().map(f32::from).collect();
        let codes = take(*width * usize::from(format.scheme.bits) / 8)?;
        let values = stand_ins(*format, levels(*format, &codes, &zeros), &scales);
        Ok(values.into_iter().flat_map(f32::to_le_bytes).collect())
    }
}

impl<R: Read> Read for StandIns<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.row.position() == self.row.get_ref().len() as u64 {
            self.row = io::Cursor::new(self.next_row()?);
        }
        self.row.read(buffer)
    }
}

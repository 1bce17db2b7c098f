//! The inverse of the packer: from the slots of a section to the weights that they hold.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use mlkiln_interpret::{Codes, Element, Matrix, Stored};

use super::section::Section;
use crate::dtype::DType;
use crate::float::widen;
use crate::module::DeclaredWeight;
use crate::pack::layout::{EncodedWeight, Encoding, Fill, Layout};
use crate::pack::{Scheme, Spread};

/// The encodings that a section holds, each whole and row by row.
pub(super) struct Unpacked(Vec<(EncodedWeight, Vec<u8>)>);

/// The cores' shares of one fill that have been read so far, by the number of the core.
type Shares<'a> = (&'a Fill, BTreeMap<usize, Vec<u8>>);

impl Unpacked {
    /// Reads every slot of `layout`, which is for a module with these `weights`.
    pub fn read(mut section: Section, layout: &Layout, weights: &[DeclaredWeight]) -> Result<Self> {
        let mut unpacked = Self(Vec::new());
        let mut divided = Vec::<Shares>::new();
        for slot in &layout.slots {
            let Some(first) = slot.fill.parts().first() else { continue };
            let declared = weights.get(first.weight).context("its template has more weights")?;
            let dimensions = first.encoding.dimensions(declared);
            let bytes = section.read(slot.offset, size(&slot.fill, dimensions))?;
            let Fill::Share { whole, run, core, cores } = &slot.fill else {
                unpacked.add(&slot.fill, bytes, dimensions);
                continue;
            };
            let known = divided.iter().position(|(fill, _)| *fill == &**whole);
            let mut shares = known.map(|at| divided.remove(at).1).unwrap_or_default();
            shares.insert(*core, bytes);
            if shares.len() == *cores {
                unpacked.add(whole, join(&shares, run / cores), dimensions);
            } else {
                divided.push((whole, shares));
            }
        }
        section.finish()?;
        Ok(unpacked)
    }

    /// Adds the encodings in the `bytes` of a fill that is not divided between cores.
    fn add(&mut self, fill: &Fill, bytes: Vec<u8>, [rows, columns, element]: [usize; 3]) {
        let Fill::Dealt { parts, repeat, lanes } = fill else {
            self.0.push((fill.parts()[0], bytes));
            return;
        };
        let stride = parts.len() * repeat * element;
        for (number, part) in parts.iter().enumerate() {
            let mut plain = vec![0; rows * columns * element];
            let dealt_rows = (0..*lanes).flat_map(|lane| (lane..rows).step_by(*lanes));
            for (row, dealt) in dealt_rows.zip(bytes.chunks(columns * stride)) {
                let places = plain[row * columns * element..].chunks_mut(element);
                for (place, group) in places.zip(dealt.chunks(stride)) {
                    place.copy_from_slice(&group[number * element..][..element]);
                }
            }
            self.0.push((*part, plain));
        }
    }

    /// The values of the weight at `index`, if the section holds them.
    pub fn take(&mut self, index: usize, declared: &DeclaredWeight) -> Result<Option<Stored>> {
        let main = self.remove(index, |encoding| {
            matches!(encoding, Encoding::Elements { .. } | Encoding::Codes(_))
        });
        let (rows, columns) = declared.matrix();
        Ok(match main {
            Some((Encoding::Elements { dtype, transposed }, bytes)) => {
                let size = if transposed { [columns, rows] } else { [rows, columns] };
                // The zeros of a pre-quantised matrix may be widened to lie beside its scales.
                let matrix = match dtype {
                    DType::U16 => Matrix::of_floats(size, &floats(dtype, &bytes))?,
                    _ => Matrix::new(size, element(dtype)?, bytes)?,
                };
                Some(Stored { matrix, transposed })
            }
            Some((Encoding::Codes(scheme), codes)) => {
                let codes = self.with_groups(index, scheme, codes)?;
                Some(Stored {
                    matrix: Matrix::quantized([columns, rows], codes)?,
                    transposed: true,
                })
            }
            _ => None,
        })
    }

    /// Gives the `codes` of the weight at `index` their scales and zeros.
    fn with_groups(&mut self, index: usize, scheme: Scheme, mut codes: Vec<u8>) -> Result<Codes> {
        let scales =
            self.remove(index, |part| matches!(part, Encoding::Scales(of, _) if of == scheme));
        let Some((Encoding::Scales(_, dtype), scales)) = scales else {
            bail!("a matrix in the bmodel has no scales");
        };
        let scales = floats(dtype, &scales);
        let zeros =
            self.remove(index, |part| matches!(part, Encoding::Zeros(of, _) if of == scheme));
        let mut zeros = match (zeros, scheme.fixed_zero()) {
            (Some((Encoding::Zeros(_, dtype), zeros)), _) => floats(dtype, &zeros),
            (_, Some(zero)) => vec![zero; scales.len()],
            _ => bail!("a matrix in the bmodel has no zeros"),
        };
        if scheme.spread == Spread::Signed {
            // Turning its top bit over makes a signed code an unsigned one, higher by the middle.
            let (top_bits, middle) = if scheme.bits == 8 { (0x80, 128.0) } else { (0x88, 8.0) };
            codes.iter_mut().for_each(|code| *code ^= top_bits);
            zeros.iter_mut().for_each(|zero| *zero += middle);
        }
        Ok(Codes { bits: scheme.bits.into(), codes, scales, zeros })
    }

    fn remove(
        &mut self,
        weight: usize,
        is_wanted: impl Fn(Encoding) -> bool,
    ) -> Option<(Encoding, Vec<u8>)> {
        let at = self
            .0
            .iter()
            .position(|(part, _)| part.weight == weight && is_wanted(part.encoding))?;
        let (part, bytes) = self.0.remove(at);
        Some((part.encoding, bytes))
    }
}

/// The bytes of a slot, given the `dimensions` of its first encoding.
fn size(fill: &Fill, dimensions: [usize; 3]) -> usize {
    let plain: usize = dimensions.iter().product();
    match fill {
        Fill::Plain(_) => plain,
        Fill::Dealt { parts, repeat, .. } => plain * parts.len() * repeat,
        Fill::Share { whole, cores, .. } => size(whole, dimensions) / cores,
        Fill::Constant(range) => range.len(),
    }
}

/// The first `length` bytes of each share, then the next, and so on.
fn join(shares: &BTreeMap<usize, Vec<u8>>, length: usize) -> Vec<u8> {
    let size = shares.values().map(Vec::len).min().unwrap_or(0);
    let runs = |start| shares.values().map(move |share| &share[start..start + length]);
    (0..size).step_by(length).flat_map(runs).collect::<Vec<_>>().concat()
}

fn floats(dtype: DType, bytes: &[u8]) -> Vec<f32> {
    let mut values = Vec::new();
    widen(dtype, bytes, &mut values);
    values
}

/// The interpreter's name for `dtype`.
pub(super) fn element(dtype: DType) -> Result<Element> {
    Ok(match dtype {
        DType::F32 => Element::F32,
        DType::Bf16 => Element::Bf16,
        DType::F16 => Element::F16,
        DType::U8 => Element::U8,
        _ => bail!("mlkiln's interpreter takes no weights of type {dtype:?}"),
    })
}

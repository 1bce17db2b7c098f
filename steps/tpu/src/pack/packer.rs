//! Encodes the weights of one module as a layout says.
//!
//! It holds one quantised or transposed matrix at a time, and streams everything else. It knows the
//! weights for which the compiler would write other commands, and refuses them with [`NeedsCompiler`].

use std::fmt;
use std::io::{self, Read, Write};

use anyhow::{Context, Result, ensure};
use mlkiln_cache::Store;

use super::layout::{EncodedWeight, Encoding, Fill, Layout};
use super::quantize::{Quantized, Scheme};
use crate::dtype::DType;
use crate::float::{ValueRange, narrow, range, widen};
use crate::tensor::{TakeChunk, Tensor};

/// The largest f16. Probe weights go no further, so beyond it nothing has been proven.
pub(crate) const LARGEST_PROVEN: f32 = 65504.0;

/// Why only the real compiler can say what some weights compile to.
#[derive(Debug)]
pub(crate) struct NeedsCompiler {
    /// The index of the weight.
    pub weight: usize,
    /// What is special about it, as the end of a sentence that starts with its name.
    pub reason: &'static str,
}

impl fmt::Display for NeedsCompiler {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "weight {} {}", self.weight, self.reason)
    }
}

impl std::error::Error for NeedsCompiler {}

/// Encodes the weights of one module.
pub(crate) struct Packer<'a> {
    store: &'a Store,
    tensors: &'a [Tensor],
    /// A compiler might fold a constant tensor away, though the tested one does not.
    refuse_constant_tensors: bool,
    /// The matrix that was quantised last, and its index. Its codes, scales and zeros are asked for
    /// one after another.
    last_quantized: Option<(usize, Quantized)>,
}

impl<'a> Packer<'a> {
    pub fn new(store: &'a Store, tensors: &'a [Tensor], refuse_constant_tensors: bool) -> Self {
        Self { store, tensors, refuse_constant_tensors, last_quantized: None }
    }

    /// Writes a whole section.
    pub fn write(&mut self, layout: &Layout, constants: &[u8], sink: &mut dyn Write) -> Result<()> {
        let mut written = 0;
        let zeros_up_to = |end: u64, written: u64, mut sink: &mut dyn Write| -> Result<u64> {
            let gap = end.checked_sub(written).context("a template's weights overlap")?;
            io::copy(&mut io::repeat(0).take(gap), &mut sink)?;
            Ok(end)
        };
        for slot in &layout.slots {
            written = zeros_up_to(slot.offset, written, sink)?;
            self.fill(&slot.fill, constants, &mut |bytes| {
                written += bytes.len() as u64;
                sink.write_all(bytes)?;
                Ok(true)
            })?;
        }
        zeros_up_to(layout.size, written, sink).map(drop)
    }

    /// Passes the bytes of one slot to `visit`.
    pub fn fill(&mut self, fill: &Fill, constants: &[u8], visit: TakeChunk) -> Result<()> {
        match fill {
            Fill::Plain(part) => self.encode(*part, visit),
            Fill::Dealt { parts, repeat, lanes } => {
                visit(&self.deal(parts, *repeat, *lanes)?).map(drop)
            }
            Fill::Share { whole, run, core, cores } => {
                let length = run / cores;
                let wanted = core * length..(core + 1) * length;
                let mut at = 0;
                let mut share = Vec::new();
                self.fill(whole, constants, &mut |mut chunk| {
                    share.clear();
                    while !chunk.is_empty() {
                        let (head, rest) = chunk.split_at(chunk.len().min(run - at));
                        let within = |place: usize| place.saturating_sub(at).min(head.len());
                        share.extend_from_slice(&head[within(wanted.start)..within(wanted.end)]);
                        at = (at + head.len()) % run;
                        chunk = rest;
                    }
                    if share.is_empty() { Ok(true) } else { visit(&share) }
                })
            }
            Fill::Constant(range) => {
                visit(constants.get(range.clone()).context("a template lacks its constants")?)
                    .map(drop)
            }
        }
    }

    /// The bytes of a [`Fill::Dealt`].
    fn deal(&mut self, parts: &[EncodedWeight], repeat: usize, lanes: usize) -> Result<Vec<u8>> {
        let first = parts.first().context("a template has an empty slot")?;
        let [rows, _, element] = first.encoding.dimensions(&self.tensor(first.weight)?.declared);
        let mut encoded = vec![Vec::new(); parts.len()];
        for (part, bytes) in parts.iter().zip(&mut encoded) {
            self.encode(*part, &mut |chunk| {
                bytes.extend_from_slice(chunk);
                Ok(true)
            })?;
        }
        let size = encoded[0].len();
        ensure!(
            encoded.iter().all(|bytes| bytes.len() == size),
            "a template pairs unequal weights"
        );
        let mut dealt = Vec::with_capacity(size * parts.len() * repeat);
        let row_size = size / rows.max(1);
        for row in (0..lanes).flat_map(|lane| (lane..rows).step_by(lanes)) {
            let row = row * row_size..(row + 1) * row_size;
            if let ([only], 1) = (&encoded[..], repeat) {
                dealt.extend_from_slice(&only[row]);
                continue;
            }
            for at in row.step_by(element).flat_map(|at| std::iter::repeat_n(at, repeat)) {
                encoded.iter().for_each(|bytes| dealt.extend_from_slice(&bytes[at..at + element]));
            }
        }
        Ok(dealt)
    }

    fn encode(
        &mut self,
        EncodedWeight { weight, encoding }: EncodedWeight,
        visit: TakeChunk,
    ) -> Result<()> {
        let mut bytes = Vec::new();
        match encoding {
            Encoding::Elements { dtype, transposed } => {
                return self.elements(weight, dtype, transposed, visit);
            }
            Encoding::Codes(scheme) => {
                return visit(&self.quantized(weight, scheme)?.codes).map(drop);
            }
            Encoding::Scales(scheme, dtype) => {
                narrow(&self.quantized(weight, scheme)?.scales, dtype, &mut bytes)
            }
            Encoding::Zeros(scheme, dtype) => match scheme.fixed_zero() {
                None => narrow(&self.quantized(weight, scheme)?.zeros, dtype, &mut bytes),
                Some(zero) => {
                    let groups = self.tensor(weight)?.declared.count() / scheme.group;
                    narrow(&vec![zero; groups], dtype, &mut bytes);
                }
            },
        }
        visit(&bytes).map(drop)
    }

    fn elements(
        &self,
        weight: usize,
        dtype: DType,
        transposed: bool,
        visit: TakeChunk,
    ) -> Result<()> {
        let tensor = self.tensor(weight)?;
        if dtype == tensor.dtype() && !dtype.is_float() {
            return tensor.read(self.store, transposed, 1, visit);
        }
        let mut values = Vec::new();
        let mut bytes = Vec::new();
        let mut found = ValueRange::EMPTY;
        let mut read_all = true;
        tensor.read(self.store, transposed, 1, &mut |chunk| {
            widen(tensor.dtype(), chunk, &mut values);
            found = found.join(range(&values));
            narrow(&values, dtype, &mut bytes);
            read_all = visit(&bytes)?;
            Ok(read_all)
        })?;
        if read_all { self.check_values(weight, found) } else { Ok(()) }
    }

    fn quantized(&mut self, weight: usize, scheme: Scheme) -> Result<&Quantized> {
        let known = self
            .last_quantized
            .take()
            .filter(|(index, matrix)| (*index, matrix.scheme) == (weight, scheme));
        if let Some(known) = known {
            return Ok(&self.last_quantized.insert(known).1);
        }
        let tensor = self.tensor(weight)?;
        let mut matrix = Quantized::new(scheme, tensor.declared.count());
        let mut values = Vec::new();
        tensor.read(self.store, true, scheme.group, &mut |chunk| {
            widen(tensor.dtype(), chunk, &mut values);
            matrix.extend(&values);
            Ok(true)
        })?;
        self.check_values(weight, matrix.range)?;
        // The compiler then treats the matrix as unsigned, which changes the commands.
        let unsigned = matrix.range.min() > -f32::MIN_POSITIVE && matrix.range.max() > 0.0;
        ensure!(
            !unsigned,
            NeedsCompiler { weight, reason: "has positive values and no negative one" }
        );
        ensure!(
            matrix.defined,
            NeedsCompiler { weight, reason: "has a group that is too large for its spread" }
        );
        Ok(&self.last_quantized.insert((weight, matrix)).1)
    }

    /// Checks the values that were found in a weight. Those that are part of a template's key were
    /// compiled as they are, and may be anything.
    fn check_values(&self, weight: usize, found: ValueRange) -> Result<()> {
        let tensor = self.tensor(weight)?;
        if !tensor.declared.is_probed() {
            return Ok(());
        }
        tensor.check_finite(found)?;
        ensure!(
            found.magnitude() <= LARGEST_PROVEN,
            NeedsCompiler { weight, reason: "has values beyond 65504" }
        );
        let foldable = self.refuse_constant_tensors && found.min() == found.max();
        ensure!(
            !foldable,
            NeedsCompiler { weight, reason: "is constant, which this compiler is not tested with" }
        );
        Ok(())
    }

    fn tensor(&self, weight: usize) -> Result<&'a Tensor> {
        self.tensors.get(weight).context("a template has more weights than its piece")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pack::layout::Slot;

    /// Notes where each byte that is not zero goes.
    #[derive(Default)]
    struct Marks(u64, Vec<u64>);

    impl Write for Marks {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.1.extend((bytes[0] != 0).then_some(self.0));
            self.0 += bytes.len() as u64;
            Ok(bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    #[test]
    fn a_section_may_be_larger_than_4_gib() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).unwrap();
        let mut marks = Marks::default();
        let slots = vec![Slot { offset: (4 << 30) + 4096, fill: Fill::Constant(0..1) }];
        let layout = Layout { size: (4 << 30) + 8192, slots };
        Packer::new(&store, &[], false).write(&layout, &[1], &mut marks).unwrap();
        assert_eq!((marks.0, marks.1), (layout.size, vec![(4 << 30) + 4096]));
    }
}

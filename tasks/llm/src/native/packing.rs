//! Pre-quantised matrices: how GPTQ, AWQ and compressed-tensors store them, and how the compiler
//! wants them.
//!
//! Each format packs small integers into 32-bit words, along one axis or the other. The compiler wants
//! a row of bytes per output, low nibble first. Nothing is quantised again: values only move.

use anyhow::{Result, anyhow, bail, ensure};
use serde::Serialize;

use crate::native::json::Object;

/// The layout of a checkpoint's quantised matrices.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Format {
    /// Words run down the inputs. Before `gptq_v2`, a zero point is stored less one.
    Gptq { zero_offset: u8 },
    /// Words run along the outputs, even ones first.
    Awq,
    /// Rows are already as the compiler wants them. Symmetric matrices store no zero points.
    Compressed { symmetric: bool },
}

/// What `quantization_config` says.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Packing {
    pub format: Format,
    /// The bits of a value: 4 or 8.
    pub bits: u64,
    /// Inputs that share a scale; 0 for a whole row.
    pub group: u64,
}

/// The name and shape of one of the tensors that hold a matrix.
pub type Stored = (&'static str, [u64; 2]);

impl Packing {
    pub fn read(json: Object) -> Result<Self> {
        let method = json.need("quant_method", Object::text)?;
        let (format, sizes, bits_key) = match method {
            "gptq" => {
                let zero_offset = match json.text("checkpoint_format")?.unwrap_or("gptq") {
                    "gptq" => 1,
                    "gptq_v2" => 0,
                    other => bail!(
                        "checkpoint_format {other:?} is not supported, only \"gptq\" and \"gptq_v2\""
                    ),
                };
                (Format::Gptq { zero_offset }, json, "bits")
            }
            "awq" => (Format::Awq, json, "bits"),
            "auto-round" => match json.text("packing_format")?.unwrap_or("auto_round:auto_gptq") {
                "auto_round:auto_gptq" => (Format::Gptq { zero_offset: 1 }, json, "bits"),
                "auto_round:auto_awq" => (Format::Awq, json, "bits"),
                other => bail!(
                    "packing_format {other:?} is not supported, only \"auto_round:auto_gptq\" and \
                     \"auto_round:auto_awq\""
                ),
            },
            "compressed-tensors" => {
                let weights = compressed_weights(json)?;
                let symmetric = weights.flag("symmetric")?.unwrap_or(true);
                (Format::Compressed { symmetric }, weights, "num_bits")
            }
            _ => bail!("quant_method {method:?} is not supported"),
        };
        let bits = sizes.need(bits_key, Object::integer)?;
        ensure!(bits == 4 || bits == 8, "{bits}-bit weights are not supported, only 4 and 8");
        if format == Format::Awq {
            let version = json.text("version")?.unwrap_or("gemm");
            ensure!(
                version.eq_ignore_ascii_case("gemm"),
                "AWQ version {version:?} is not supported, only \"gemm\""
            );
            ensure!(bits == 4, "{bits}-bit AWQ is not supported, only 4");
        }
        let group = sizes.integer("group_size")?.unwrap_or(0).max(0) as u64;
        Ok(Self { format, bits: bits as u64, group })
    }

    /// The number of scales in a row.
    pub fn groups(self, inputs: u64) -> u64 {
        inputs.checked_div(self.group).unwrap_or(1)
    }

    pub fn per_word(self) -> u64 {
        32 / self.bits
    }

    pub fn stored_values(self, outputs: u64, inputs: u64) -> Stored {
        match self.format {
            Format::Gptq { .. } => ("qweight", [inputs / self.per_word(), outputs]),
            Format::Awq => ("qweight", [inputs, outputs / self.per_word()]),
            Format::Compressed { .. } => ("weight_packed", [outputs, inputs / self.per_word()]),
        }
    }

    pub fn stored_scales(self, outputs: u64, inputs: u64) -> Stored {
        match self.format {
            Format::Compressed { .. } => ("weight_scale", [outputs, self.groups(inputs)]),
            _ => ("scales", [self.groups(inputs), outputs]),
        }
    }

    pub fn stored_zeros(self, outputs: u64, inputs: u64) -> Option<Stored> {
        let (words, groups) = (outputs / self.per_word(), self.groups(inputs));
        match self.format {
            Format::Compressed { symmetric: true } => None,
            Format::Compressed { symmetric: false } => Some(("weight_zero_point", [words, groups])),
            _ => Some(("qzeros", [groups, words])),
        }
    }

    /// The tensor that gives each input's group, if the format has one.
    pub fn stored_order(self) -> Option<&'static str> {
        match self.format {
            Format::Gptq { .. } => Some("g_idx"),
            Format::Awq => None,
            Format::Compressed { .. } => Some("weight_g_idx"),
        }
    }

    /// The bytes of the tensor that gives each input's group, when the inputs are not reordered.
    pub fn plain_order(self, inputs: u64) -> Vec<u8> {
        (0..inputs)
            .flat_map(|i| (i.checked_div(self.group).unwrap_or(0) as i32).to_le_bytes())
            .collect()
    }

    /// The stored values as `outputs` rows of bytes.
    pub fn values(self, stored: Vec<u8>, outputs: usize) -> Vec<u8> {
        match self.format {
            Format::Compressed { .. } => stored,
            Format::Gptq { .. } => transpose(stored.as_chunks::<4>().0, outputs).into_flattened(),
            Format::Awq => awq_rows(&stored, outputs),
        }
    }

    /// Rows of values, each with its inputs in this order.
    pub fn reorder(self, rows: &[u8], inputs: &[usize]) -> Vec<u8> {
        let mut sorted = Vec::with_capacity(rows.len());
        for row in rows.chunks_exact(inputs.len() * self.bits as usize / 8) {
            let nibble = |input: usize| row[input / 2] >> (input % 2 * 4) & 15;
            match self.bits {
                4 => sorted.extend(
                    inputs.chunks_exact(2).map(|pair| nibble(pair[0]) | nibble(pair[1]) << 4),
                ),
                _ => sorted.extend(inputs.iter().map(|&input| row[input])),
            }
        }
        sorted
    }

    /// The stored zero points as `outputs` rows of one byte per group.
    pub fn zeros(self, stored: &[u8], outputs: usize) -> Vec<u8> {
        let spread = |words: &[u8]| match self.bits {
            4 => words.iter().flat_map(|byte| [byte & 15, byte >> 4]).collect(),
            _ => words.to_vec(),
        };
        let by_group: Vec<u8> = match self.format {
            Format::Gptq { zero_offset } => {
                spread(stored).iter().map(|z| z.wrapping_add(zero_offset)).collect()
            }
            Format::Awq => spread(stored)
                .chunks_exact(8)
                .flat_map(|word| AWQ_PLACES.map(|at| word[at]))
                .collect(),
            Format::Compressed { .. } => {
                let words = stored.as_chunks::<4>().0;
                let groups = words.len() * self.per_word() as usize / outputs;
                spread(transpose(words, groups).as_flattened())
            }
        };
        transpose(&by_group, outputs)
    }
}

fn compressed_weights(json: Object) -> Result<Object> {
    let format = json.text("format")?.unwrap_or("pack-quantized");
    ensure!(
        format == "pack-quantized",
        "format {format:?} is not supported, only \"pack-quantized\""
    );
    let groups = json.need("config_groups", Object::object)?;
    let (1, Some(name)) = (groups.0.len(), groups.0.keys().next()) else {
        return Err(anyhow!("{} config_groups are not supported, only one", groups.0.len()));
    };
    let weights = groups.need(name, Object::object)?.need("weights", Object::object)?;
    let kind = weights.need("type", Object::text)?;
    ensure!(kind == "int", "weights of type {kind:?} are not supported, only \"int\"");
    Ok(weights)
}

/// The nibble of an AWQ word that holds each of its eight outputs.
const AWQ_PLACES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

/// Eight inputs of eight outputs are a square of nibbles in eight words, which is turned in registers.
fn awq_rows(stored: &[u8], outputs: usize) -> Vec<u8> {
    let columns = transpose(stored.as_chunks::<4>().0, outputs / 8);
    let inputs = columns.len() / (outputs / 8);
    let mut rows = vec![[0; 4]; columns.len()];
    for (column, rows) in columns.chunks_exact(inputs).zip(rows.chunks_exact_mut(inputs)) {
        for (i, square) in column.as_chunks::<8>().0.iter().enumerate() {
            let mut square = square.map(u32::from_le_bytes);
            for (step, mask) in [(4, 0x0000_ffff), (2, 0x00ff_00ff), (1, 0x0f0f_0f0f)] {
                for low in (0..8).filter(|low| low & step == 0) {
                    let swapped = (square[low] >> (4 * step) ^ square[low + step]) & mask;
                    square[low] ^= swapped << (4 * step);
                    square[low + step] ^= swapped;
                }
            }
            for (output, place) in AWQ_PLACES.into_iter().enumerate() {
                rows[output * (inputs / 8) + i] = square[place].to_le_bytes();
            }
        }
    }
    rows.into_flattened()
}

/// Turns rows of `columns` items into `columns` rows, a cache-sized band at a time.
pub fn transpose<T: Copy + Default>(items: &[T], columns: usize) -> Vec<T> {
    const BAND: usize = 16;
    let rows = items.len() / columns;
    let mut turned = vec![T::default(); items.len()];
    for (band, items) in items.chunks(BAND * columns).enumerate() {
        for (column, turned) in turned.chunks_exact_mut(rows).enumerate() {
            for (slot, row) in turned[band * BAND..].iter_mut().zip(items.chunks_exact(columns)) {
                *slot = row[column];
            }
        }
    }
    turned
}

#[cfg(test)]
mod tests {
    use super::*;

    const OUTPUTS: usize = 24;
    const INPUTS: usize = 160;

    fn value(output: usize, input: usize) -> u32 {
        ((output * 7 + input * 3 + output * input / 5) % 16) as u32
    }

    /// A matrix of words, whose nibble `n` at `row` and `column` is given.
    fn words(rows: usize, columns: usize, nibble: impl Fn(usize, usize, usize) -> u32) -> Vec<u8> {
        let word =
            |i: usize| (0..8).map(|n| nibble(i / columns, i % columns, n) << (4 * n)).sum::<u32>();
        (0..rows * columns).flat_map(|i| word(i).to_le_bytes()).collect()
    }

    fn packing(format: Format) -> Packing {
        Packing { format, bits: 4, group: 32 }
    }

    const AWQ_ORDER: [usize; 8] = [0, 2, 4, 6, 1, 3, 5, 7];

    #[test]
    fn every_format_gives_the_same_rows() {
        let rows = words(OUTPUTS, INPUTS / 8, |row, column, n| value(row, column * 8 + n));
        let gptq = words(INPUTS / 8, OUTPUTS, |row, column, n| value(column, row * 8 + n));
        let awq =
            words(INPUTS, OUTPUTS / 8, |row, column, n| value(column * 8 + AWQ_ORDER[n], row));
        assert_eq!(packing(Format::Gptq { zero_offset: 1 }).values(gptq, OUTPUTS), rows);
        assert_eq!(packing(Format::Awq).values(awq, OUTPUTS), rows);
    }

    #[test]
    fn every_format_gives_the_same_zero_points() {
        let zeros: Vec<u8> = (0..OUTPUTS * 5).map(|i| value(i / 5, i % 5) as u8).collect();
        let gptq = words(5, OUTPUTS / 8, |row, column, n| value(column * 8 + n, row));
        let awq = words(5, OUTPUTS / 8, |row, column, n| value(column * 8 + AWQ_ORDER[n], row));
        let compressed = words(OUTPUTS / 8, 5, |row, column, n| value(row * 8 + n, column));
        assert_eq!(packing(Format::Gptq { zero_offset: 0 }).zeros(&gptq, OUTPUTS), zeros);
        assert_eq!(packing(Format::Awq).zeros(&awq, OUTPUTS), zeros);
        assert_eq!(
            packing(Format::Compressed { symmetric: false }).zeros(&compressed, OUTPUTS),
            zeros
        );
        let raised: Vec<u8> = zeros.iter().map(|zero| zero + 1).collect();
        assert_eq!(packing(Format::Gptq { zero_offset: 1 }).zeros(&gptq, OUTPUTS), raised);
    }
}

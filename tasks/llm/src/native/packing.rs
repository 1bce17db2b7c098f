//! Pre-quantised matrices: how GPTQ, AWQ and compressed-tensors store them, and how the compiler
//! wants them.
//!
//! Each format packs small integers into 32-bit words, along one axis or the other. The compiler wants
//! a row of bytes per output, low nibble first. Nothing is quantised again: values only move.

use anyhow::{Result, anyhow, bail, ensure};
use serde::Serialize;
use serde_json::{Map, Value};

use crate::native::json::Object;

/// The layout of a checkpoint's quantised matrices.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Format {
    /// Words run down the inputs.
    Gptq(StoredZeros),
    /// Words run along the outputs, even ones first.
    Awq,
    /// Rows are already as the compiler wants them. Symmetric matrices store no zero points.
    Compressed { symmetric: bool },
}

/// How GPTQ's zero points are stored. The three forms of version 1 differ only for a zero point of 0.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum StoredZeros {
    /// Version 2: as they are.
    Plain,
    /// Ones are subtracted from a whole word, so a 0 borrows from its neighbour.
    Borrowing,
    /// One is subtracted from each alone, so a 0 becomes the largest value.
    Wrapping,
    /// AutoRound's, to each of which one is added with no wrapping.
    LessOne,
}

/// The first version of GPTQModel that writes [`StoredZeros::Wrapping`].
const WRAPPING_SINCE: [u64; 2] = [7, 7];
/// The `group_size` of GPTQ, AWQ and AutoRound, if they state none.
const DEFAULT_GROUP: i64 = 128;

/// What `quantization_config` says.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Packing {
    pub format: Format,
    /// The bits of a value: 4 or 8.
    pub bits: u64,
    /// Inputs that share a scale; 0 for a whole row.
    pub group: u64,
    /// Whether the matrices were quantised around zero.
    pub symmetric: bool,
}

/// The name and shape of one of the tensors that hold a matrix.
pub type Stored = (&'static str, [u64; 2]);

impl Packing {
    /// Reads a `quantization_config`.
    pub fn read(stated: &Map<String, Value>) -> Result<Self> {
        let json = Object(stated);
        let method = json.need("quant_method", Object::text)?;
        let (format, sizes, bits_key) = match method {
            "gptq" => (Format::Gptq(gptq_zeros(json)?), json, "bits"),
            "awq" => (Format::Awq, json, "bits"),
            "auto-round" => match json.text("packing_format")?.unwrap_or("auto_round:auto_gptq") {
                "auto_round:auto_gptq" => (Format::Gptq(StoredZeros::LessOne), json, "bits"),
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
        let bits = match format {
            Format::Awq => sizes.integer(bits_key)?.unwrap_or(4),
            _ => sizes.need(bits_key, Object::integer)?,
        };
        ensure!(bits == 4 || bits == 8, "{bits}-bit weights are not supported, only 4 and 8");
        if format == Format::Awq {
            for key in ["version", "format", "checkpoint_format"] {
                let layout = json.text(key)?.unwrap_or("gemm");
                ensure!(
                    layout.eq_ignore_ascii_case("gemm"),
                    "AWQ {key} {layout:?} is not supported, only \"gemm\""
                );
            }
            ensure!(
                json.text("backend")? != Some("llm-awq"),
                "the backend \"llm-awq\" is not supported"
            );
            ensure!(bits == 4, "{bits}-bit AWQ is not supported, only 4");
        }
        let (default_group, symmetric) = match format {
            Format::Gptq(_) => (DEFAULT_GROUP, json.flag("sym")?.unwrap_or(true)),
            Format::Awq => (DEFAULT_GROUP, json.flag("zero_point")? == Some(false)),
            Format::Compressed { symmetric } => (0, symmetric),
        };
        let group = sizes.integer("group_size")?.unwrap_or(default_group).max(0) as u64;
        Ok(Self { format, bits: bits as u64, group, symmetric })
    }

    /// For symmetric GPTQ, the version that is not stated, and the byte that fills its zero points.
    pub fn zeros_of_other_version(self) -> Option<(u8, &'static str)> {
        let middle = self.ones() << (self.bits - 1);
        match self.format {
            _ if !self.symmetric => None,
            Format::Gptq(StoredZeros::Plain) => Some((middle - self.ones(), "gptq")),
            Format::Gptq(StoredZeros::Borrowing | StoredZeros::Wrapping) => {
                Some((middle, "gptq_v2"))
            }
            _ => None,
        }
    }

    /// A byte in which each value is one.
    fn ones(self) -> u8 {
        if self.bits == 4 { 0x11 } else { 1 }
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
            Format::Gptq(_) => ("qweight", [inputs / self.per_word(), outputs]),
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
            Format::Gptq(_) => Some("g_idx"),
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
            Format::Gptq(_) => transpose(stored.as_chunks::<4>().0, outputs).into_flattened(),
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
            Format::Gptq(StoredZeros::Plain) => spread(stored),
            Format::Gptq(StoredZeros::Borrowing) => {
                let ones = u32::from_le_bytes([self.ones(); 4]);
                let raise =
                    |word: &[u8; 4]| u32::from_le_bytes(*word).wrapping_add(ones).to_le_bytes();
                spread(&stored.as_chunks::<4>().0.iter().flat_map(raise).collect::<Vec<_>>())
            }
            Format::Gptq(StoredZeros::Wrapping) => {
                let largest = u8::MAX >> (8 - self.bits);
                spread(stored).iter().map(|zero| zero.wrapping_add(1) & largest).collect()
            }
            Format::Gptq(StoredZeros::LessOne) => {
                spread(stored).iter().map(|zero| zero.wrapping_add(1)).collect()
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

/// `format` is the newer name of `checkpoint_format`.
fn gptq_zeros(json: Object) -> Result<StoredZeros> {
    let old = json.text("checkpoint_format")?.map(str::to_ascii_lowercase);
    let new = json.text("format")?.map(str::to_ascii_lowercase);
    if let (Some(old), Some(new)) = (&old, &new) {
        ensure!(
            old == new,
            "`checkpoint_format` is {old:?}, but `format` is {new:?}; remove the wrong one"
        );
    }
    match old.or(new).as_deref().unwrap_or("gptq") {
        "gptq" if gptqmodel_version(json) >= Some(WRAPPING_SINCE) => Ok(StoredZeros::Wrapping),
        "gptq" => Ok(StoredZeros::Borrowing),
        "gptq_v2" => Ok(StoredZeros::Plain),
        other => {
            bail!("checkpoint_format {other:?} is not supported, only \"gptq\" and \"gptq_v2\"")
        }
    }
}

/// The major and minor version in an entry `gptqmodel:VERSION` of `meta.quantizer`.
fn gptqmodel_version(json: Object) -> Option<[u64; 2]> {
    let stated = &json.get("meta")?["quantizer"];
    let entries = stated.as_array().map_or(std::slice::from_ref(stated), Vec::as_slice);
    let version = entries.iter().find_map(|entry| entry.as_str()?.strip_prefix("gptqmodel:"))?;
    let mut numbers = version.split('.').map(|number| number.parse().ok());
    Some([numbers.next()??, numbers.next()??])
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
        Packing { format, bits: 4, group: 32, symmetric: false }
    }

    const AWQ_ORDER: [usize; 8] = [0, 2, 4, 6, 1, 3, 5, 7];

    #[test]
    fn every_format_gives_the_same_rows() {
        let rows = words(OUTPUTS, INPUTS / 8, |row, column, n| value(row, column * 8 + n));
        let gptq = words(INPUTS / 8, OUTPUTS, |row, column, n| value(column, row * 8 + n));
        let awq =
            words(INPUTS, OUTPUTS / 8, |row, column, n| value(column * 8 + AWQ_ORDER[n], row));
        assert_eq!(packing(Format::Gptq(StoredZeros::Plain)).values(gptq, OUTPUTS), rows);
        assert_eq!(packing(Format::Awq).values(awq, OUTPUTS), rows);
    }

    #[test]
    fn every_format_gives_the_same_zero_points() {
        let zeros: Vec<u8> = (0..OUTPUTS * 5).map(|i| value(i / 5, i % 5) as u8).collect();
        let gptq = words(5, OUTPUTS / 8, |row, column, n| value(column * 8 + n, row));
        let awq = words(5, OUTPUTS / 8, |row, column, n| value(column * 8 + AWQ_ORDER[n], row));
        let compressed = words(OUTPUTS / 8, 5, |row, column, n| value(row * 8 + n, column));
        assert_eq!(packing(Format::Gptq(StoredZeros::Plain)).zeros(&gptq, OUTPUTS), zeros);
        assert_eq!(packing(Format::Awq).zeros(&awq, OUTPUTS), zeros);
        assert_eq!(
            packing(Format::Compressed { symmetric: false }).zeros(&compressed, OUTPUTS),
            zeros
        );
        let raised: Vec<u8> = zeros.iter().map(|zero| zero + 1).collect();
        assert_eq!(packing(Format::Gptq(StoredZeros::LessOne)).zeros(&gptq, OUTPUTS), raised);
    }
}

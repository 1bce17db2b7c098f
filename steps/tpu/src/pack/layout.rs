//! What a coefficient section consists of: which encoding of which weight lies where.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::quantize::Scheme;
use crate::dtype::DType;
use crate::module::DeclaredWeight;

/// A whole coefficient section. Bytes outside its slots are zero.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Layout {
    pub size: u64,
    /// The tensors in the order of their offsets. None overlaps another.
    pub slots: Vec<Slot>,
}

/// One tensor in the section.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Slot {
    pub offset: u64,
    pub fill: Fill,
}

/// What a slot holds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Fill {
    /// One encoding, as it is.
    Plain(EncodedWeight),
    /// Encodings with as many rows and elements, which alternate element by element. Each such
    /// element is repeated, and then the rows are dealt out to the chip's lanes like cards.
    Dealt { parts: Vec<EncodedWeight>, repeat: usize, lanes: usize },
    /// One core's share: `whole` is cut into runs of `run` bytes, each of those into `cores` equal
    /// parts, and the parts with the number `core` are joined.
    Share { whole: Box<Fill>, run: usize, core: usize, cores: usize },
    /// Bytes of the template's constants, which no weight of the checkpoint changes.
    Constant(Range<usize>),
}

/// One weight in one encoding.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct EncodedWeight {
    /// The index of the weight in the module.
    pub weight: usize,
    pub encoding: Encoding,
}

/// Bytes that are made from one weight. Codes, scales and zeros come from quantising the columns
/// of its matrix.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Encoding {
    Elements { dtype: DType, transposed: bool },
    Codes(Scheme),
    Scales(Scheme, DType),
    Zeros(Scheme, DType),
}

impl Layout {
    /// The slots from the offset `start` to `end`, as a section of their own.
    pub fn between(&self, start: u64, end: u64) -> Self {
        let within = self.slots.iter().filter(|slot| (start..end).contains(&slot.offset));
        let moved =
            within.map(|slot| Slot { offset: slot.offset - start, fill: slot.fill.clone() });
        Self { size: end - start, slots: moved.collect() }
    }
}

impl Fill {
    /// The encodings that it is made from.
    pub fn parts(&self) -> &[EncodedWeight] {
        match self {
            Self::Plain(part) => std::slice::from_ref(part),
            Self::Dealt { parts, .. } => parts,
            Self::Share { whole, .. } => whole.parts(),
            Self::Constant(_) => &[],
        }
    }
}

impl Encoding {
    /// The number of rows, of elements in each, and of bytes in an element.
    pub fn dimensions(self, declared: &DeclaredWeight) -> [usize; 3] {
        let (rows, columns) = declared.matrix();
        match self {
            Self::Elements { dtype, transposed: false } => [rows, columns, dtype.size()],
            Self::Elements { dtype, transposed: true } => [columns, rows, dtype.size()],
            Self::Codes(scheme) => [columns, rows * usize::from(scheme.bits) / 8, 1],
            Self::Scales(scheme, dtype) | Self::Zeros(scheme, dtype) => {
                [columns, rows / scheme.group, dtype.size()]
            }
        }
    }
}

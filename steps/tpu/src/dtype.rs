//! The types of tensors' elements.

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

/// The type of a tensor's elements, which are little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum DType {
    F32,
    Bf16,
    F16,
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
}

impl DType {
    /// The size of one element, in bytes.
    pub fn size(self) -> usize {
        match self {
            Self::U8 | Self::I8 => 1,
            Self::Bf16 | Self::F16 | Self::U16 | Self::I16 => 2,
            Self::F32 | Self::U32 | Self::I32 => 4,
        }
    }

    /// Whether it is one of the three float types.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::Bf16 | Self::F16)
    }

    /// How a weight with this element type in MLIR is held in its `.npz`.
    pub(crate) fn from_mlir(name: &str) -> Result<Self> {
        Ok(match name {
            "f32" => Self::F32,
            "ui8" | "f8E4M3FN" | "f8E5M2" => Self::U8,
            "si8" | "i8" => Self::I8,
            "ui16" | "f16" | "bf16" => Self::U16,
            "si16" | "i16" => Self::I16,
            "ui32" => Self::U32,
            "si32" | "i32" => Self::I32,
            _ => bail!("mlkiln does not know weights of type {name}"),
        })
    }
}

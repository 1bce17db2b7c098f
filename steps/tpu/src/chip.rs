//! The chips and the quantize modes that the compiler knows, under the names that users write.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Defines an enum whose variants each have one lower-case name, in and out.
macro_rules! named {
    ($(#[$doc:meta])* $type:ident, $what:literal, { $($variant:ident = $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub enum $type {
            $(#[doc = concat!("`", $name, "`")] #[serde(rename = $name)] $variant,)*
        }

        impl $type {
            /// Every value.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name that users write.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str(self.name())
            }
        }

        impl FromStr for $type {
            type Err = anyhow::Error;

            fn from_str(text: &str) -> anyhow::Result<Self> {
                let found = Self::ALL.iter().find(|value| value.name().eq_ignore_ascii_case(text));
                found.copied().ok_or_else(|| {
                    anyhow::anyhow!("unknown {} `{text}`; one of: {}", $what, [$($name),*].join(", "))
                })
            }
        }
    };
}

named! {
    /// A Sophgo processor.
    Chip, "chip", {
        Bm1684x = "bm1684x",
        Bm1688 = "bm1688",
        Cv186x = "cv186x",
        Bm1684x2 = "bm1684x2",
        Bm1690 = "bm1690",
        Bm1690e = "bm1690e",
    }
}

named! {
    /// The number formats of a compiled piece: `w4bf16` has 4-bit matrices and bf16 activations.
    Quantize, "quantize mode", {
        F32 = "f32",
        Bf16 = "bf16",
        F16 = "f16",
        W8Bf16 = "w8bf16",
        W8F16 = "w8f16",
        W4Bf16 = "w4bf16",
        W4F16 = "w4f16",
        Int8 = "int8",
        Int8Bf16Dyn = "int8bf16dyn",
        Int8F16Dyn = "int8f16dyn",
        Int4Bf16Dyn = "int4bf16dyn",
        Int4F16Dyn = "int4f16dyn",
        F8e4m3Bf16Dyn = "f8e4m3bf16dyn",
        F8e4m3F16Dyn = "f8e4m3f16dyn",
        F4Bf16Dyn = "f4bf16dyn",
        F4F16Dyn = "f4f16dyn",
        Mxf4Bf16Dyn = "mxf4bf16dyn",
        Mxf4F16Dyn = "mxf4f16dyn",
    }
}

named! {
    /// Where the runtime keeps a net's inputs and outputs.
    AddrMode, "address mode", {
        Auto = "auto",
        Basic = "basic",
        IoAlone = "io_alone",
        IoTag = "io_tag",
        IoTagFuse = "io_tag_fuse",
        IoReloc = "io_reloc",
        InReuse = "in_reuse",
    }
}

impl Quantize {
    /// The mode of the pieces that keep 16-bit weights: `Bf16` or `F16`. None for `F32` and `Int8`.
    pub fn half(self) -> Option<Quantize> {
        let name = self.name();
        name.contains("f16").then_some(if name.contains("bf16") { Self::Bf16 } else { Self::F16 })
    }

    /// How many bits a matrix element has in the `w4` and `w8` modes.
    pub fn weight_bits(self) -> Option<u8> {
        match self {
            Self::W4Bf16 | Self::W4F16 => Some(4),
            Self::W8Bf16 | Self::W8F16 => Some(8),
            _ => None,
        }
    }

    /// Whether the group size and symmetry mean anything in this mode.
    pub fn has_groups(self) -> bool {
        self.weight_bits().is_some() || self.name().ends_with("dyn")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_read_in_any_case_and_unknown_ones_list_the_choices() {
        assert_eq!("W4BF16".parse::<Quantize>().unwrap(), Quantize::W4Bf16);
        let error = "bm1685".parse::<Chip>().unwrap_err().to_string();
        assert!(error.contains("`bm1685`") && error.contains("bm1684x"), "{error}");
    }

    #[test]
    fn a_mode_knows_its_sixteen_bit_format() {
        assert_eq!(Quantize::W4Bf16.half(), Some(Quantize::Bf16));
        assert_eq!(Quantize::W8F16.half(), Some(Quantize::F16));
        assert_eq!(Quantize::F32.half(), None);
    }
}

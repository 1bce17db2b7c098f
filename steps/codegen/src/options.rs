//! What a caller can choose about the generated C.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What kind of C to write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Profile {
    /// Plain C99.
    Portable,
    /// With tiled, vectorised convolutions and matrix products.
    Host,
    /// Freestanding, for the Coral NPU.
    Coral,
}

impl Profile {
    /// The names of the profiles in Build.toml.
    pub const NAMES: &[&str] = &["portable", "host", "coral"];

    /// The system's headers that the generated C includes, in its order.
    pub fn system_headers(self) -> &'static [&'static str] {
        if self == Self::Coral { &[] } else { &["stdint.h", "math.h"] }
    }

    /// The profile with this name.
    pub fn named(name: &str) -> Option<Self> {
        [Self::Portable, Self::Host, Self::Coral]
            .into_iter()
            .find(|profile| profile.to_string() == name)
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::NAMES[*self as usize])
    }
}

/// Where constants go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Weights {
    /// Into the blob if they are large together.
    Auto,
    /// Into the source.
    Inline,
    /// Into the blob.
    Blob,
}

/// What a model's own file calls its inputs and outputs. StableHLO has no names.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TensorNames {
    /// The names of the inputs, in order.
    pub inputs: Vec<String>,
    /// The names of the outputs, in order.
    pub outputs: Vec<String>,
}

/// All that decides the generated files, besides the module.
#[derive(Clone, Debug)]
pub struct Options {
    /// The stem of the files.
    pub name: String,
    /// What starts each symbol, instead of the name with all but letters and digits as `_`.
    pub symbol_prefix: Option<String>,
    /// The names for the header.
    pub names: TensorNames,
    /// What kind of C to write.
    pub profile: Profile,
    /// The function to compile, instead of `@main` or the only public one.
    pub entry: Option<String>,
    /// Where constants go.
    pub weights: Weights,
    /// Whether to fold constants. By default they are, unless the module has checks.
    pub fold: Option<bool>,
    /// The size of the memory for code and constants. Where it is short, the C is smaller and slower.
    pub code_memory: usize,
}

impl Options {
    /// The defaults for a name and a profile.
    pub fn new(name: &str, profile: Profile) -> Self {
        Self {
            name: name.into(),
            symbol_prefix: None,
            names: TensorNames::default(),
            profile,
            entry: None,
            weights: Weights::Auto,
            fold: None,
            code_memory: usize::MAX,
        }
    }

    /// What the C symbols start with.
    pub fn symbol(&self) -> String {
        symbol(self.symbol_prefix.as_ref().unwrap_or(&self.name))
    }

    /// The name of the blob and of its assembly file, without the extension.
    pub fn weights_stem(&self) -> String {
        format!("{}_weights", symbol(&self.name))
    }
}

/// The start of the C symbols of a model called `name`.
fn symbol(name: &str) -> String {
    let symbol = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    // Names that start with `mk_` are the runtime's.
    let plain = symbol.starts_with(|c: char| c.is_ascii_alphabetic())
        && !format!("{symbol}_").starts_with("mk_");
    if plain { symbol } else { format!("model_{symbol}") }
}

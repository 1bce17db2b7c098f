//! The generator as a function: text in, files out.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Result, anyhow, ensure};
use mlkiln_stablehlo::Type;
use serde::{Deserialize, Serialize};

use crate::emit::emit;
use crate::lower::{is_supported, lower};

/// Room for the deepest nesting that the limits allow, whatever thread asks.
const STACK: usize = 256 << 20;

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
    /// Their names in Build.toml.
    pub const NAMES: &[&str] = &["portable", "host", "coral"];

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

/// All that decides the generated files, besides the module.
#[derive(Clone, Debug)]
pub struct Options {
    /// The stem of the files. With all but letters and digits as `_`, it starts each symbol.
    pub name: String,
    /// What kind of C to write.
    pub profile: Profile,
    /// The function to compile, instead of `@main` or the only public one.
    pub entry: Option<String>,
    /// Where constants go.
    pub weights: Weights,
    /// Whether to fold constants. By default they are, unless the module has checks.
    pub fold: Option<bool>,
}

impl Options {
    /// The defaults for a name and a profile.
    pub fn new(name: &str, profile: Profile) -> Self {
        Self { name: name.into(), profile, entry: None, weights: Weights::Auto, fold: None }
    }

    /// What the C symbols start with.
    pub fn symbol(&self) -> String {
        symbol(&self.name)
    }
}

fn symbol(name: &str) -> String {
    let symbol = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    // Names that start with `mk_` are the runtime's.
    let plain = symbol.starts_with(|c: char| c.is_ascii_alphabetic())
        && !format!("{symbol}_").starts_with("mk_");
    if plain { symbol } else { format!("model_{symbol}") }
}

/// What a caller of the generated C needs to know.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Interface {
    /// The stem of the files.
    pub name: String,
    /// What kind of C it is.
    pub profile: Profile,
    /// The types of the arguments.
    pub inputs: Vec<Type>,
    /// The types of the results.
    pub outputs: Vec<Type>,
    /// The module's checks. A run that fails one returns its place here, counted from 1.
    pub checks: Vec<String>,
    /// The size of the working memory.
    pub arena_bytes: usize,
    /// The size of the constants.
    pub constant_bytes: usize,
}

impl Interface {
    /// What the C symbols start with.
    pub fn symbol(&self) -> String {
        symbol(&self.name)
    }

    /// The inputs, then the outputs, with their names in C.
    pub fn tensors(&self) -> impl Iterator<Item = (String, &Type)> {
        let inputs = self.inputs.iter().enumerate().map(|(n, ty)| (format!("input_{n}"), ty));
        inputs.chain(self.outputs.iter().enumerate().map(|(n, ty)| (format!("output_{n}"), ty)))
    }

    /// The bytes that the C holds a tensor of `ty` in.
    pub fn bytes_of(&self, ty: &Type) -> usize {
        ty.count() * self.profile.held_as(ty.element).bytes()
    }
}

/// A model as C.
#[derive(Debug)]
pub struct Generated {
    /// How to call it.
    pub interface: Interface,
    /// `NAME.c` and `NAME.h`, and with a blob `NAME_weights.bin` and `NAME_weights.S`.
    pub files: BTreeMap<String, Vec<u8>>,
}

/// Turns StableHLO text into C. Faults of the module are [`Diagnostics`](mlkiln_stablehlo::Diagnostics).
pub fn generate(text: impl AsRef<[u8]> + Send, options: &Options) -> Result<Generated> {
    let usable = |c: char| !c.is_control() && !"\"'\\/?".contains(c);
    ensure!(options.name.chars().all(usable), "{:?} cannot be the name of a C file", options.name);
    let work = move || {
        let module = mlkiln_stablehlo::parse(text.as_ref(), is_supported)?;
        drop(text);
        let program = lower(&module, options)?;
        drop(module);
        emit(&program, options)
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK).spawn_scoped(scope, work)?;
        thread.join().map_err(|_| anyhow!("the C generator failed; this is a bug in mlkiln"))?
    })
}

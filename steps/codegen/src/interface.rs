//! What the generator gives: the files, and how to call the C in them.

use std::collections::BTreeMap;

use mlkiln_stablehlo::Type;
use serde::{Deserialize, Serialize};

use crate::options::{Profile, TensorNames};

/// What a caller of the generated C needs to know.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Interface {
    /// The stem of the files.
    pub name: String,
    /// What the C symbols start with.
    pub symbol: String,
    /// What kind of C it is.
    pub profile: Profile,
    /// The types of the arguments.
    pub inputs: Vec<Type>,
    /// The types of the results.
    pub outputs: Vec<Type>,
    /// What the model calls the arguments and the results.
    pub names: TensorNames,
    /// The module's checks. A run that fails one returns its place here, counted from 1.
    pub checks: Vec<String>,
    /// The size of the working memory.
    pub arena_bytes: usize,
    /// The size of the constants.
    pub constant_bytes: usize,
}

impl Interface {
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

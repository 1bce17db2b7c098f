//! The stages of a lowering, and the passes that each backend runs in them.
//!
//! A backend's three lists together are torch-mlir's `torch-backend-to-*-backend-pipeline`, cut
//! where `torch_c` ops are to be seen. A test holds them to that.

use std::fmt;

/// A point in a lowering whose IR can be had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// The model as Torch-dialect MLIR.
    Import,
    /// The model brought to the Torch backend contract.
    Torch,
    /// The backend's ops, with `torch_c` ops where types still meet.
    Convert,
    /// The backend's ops, without `torch_c` ops.
    Finalize,
    /// What has passed the backend's contract check.
    Verify,
}

impl Stage {
    /// Every stage, in the order of running.
    pub const ALL: [Self; 5] =
        [Self::Import, Self::Torch, Self::Convert, Self::Finalize, Self::Verify];
    /// The names of the stages in Build.toml, in the order of running.
    pub const NAMES: &[&str] = &["import", "torch", "convert", "finalize", "verify"];

    /// The stage with this name.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|stage| stage.name() == name)
    }

    /// The stage's name in Build.toml.
    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The dialect that a lowering ends in.
#[derive(Clone, Copy)]
pub enum Destination {
    /// The Torch backend contract.
    Torch,
    /// The dialect of a backend.
    Backend(&'static Backend),
}

impl Destination {
    /// The names of the destinations in Build.toml.
    pub const NAMES: &[&str] = &["torch", "linalg", "stablehlo", "tosa"];

    /// The destination with this name.
    pub fn named(name: &str) -> Option<Self> {
        let backend = [&LINALG, &STABLEHLO, &TOSA].into_iter().find(|backend| backend.name == name);
        backend.map(Self::Backend).or((name == "torch").then_some(Self::Torch))
    }

    /// The stage that reaches it.
    pub fn last_stage(self) -> Stage {
        match self {
            Self::Torch => Stage::Torch,
            Self::Backend(_) => Stage::Verify,
        }
    }
}

/// One of torch-mlir's backends.
pub struct Backend {
    pub(super) name: &'static str,
    /// The passes of [`Stage::Convert`].
    pub(super) convert: &'static str,
    /// The passes of [`Stage::Finalize`].
    pub(super) finalize: &'static str,
    /// The passes of [`Stage::Verify`].
    pub(super) verify: &'static str,
    /// Whether its conversion puts one fixed draw in the place of random numbers.
    pub(super) freezes_random: bool,
    /// What to try when ops are left.
    pub(super) advice: &'static str,
}

static LINALG: Backend = Backend {
    name: "linalg",
    convert: "func.func(torch-restructure-non-constant-axes,torch-fuse-quantized-ops,\
        convert-torch-to-tmtensor,canonicalize,convert-torch-to-linalg,canonicalize,\
        convert-torch-to-scf,convert-torch-to-arith,convert-torch-to-tensor),\
        convert-torch-conversion-to-mlprogram,\
        func.func(memref-expand,canonicalize,resolve-shaped-type-result-dims,cse),\
        torch-func-backend-type-conversion",
    finalize: "func.func(canonicalize,torch-finalizing-backend-type-conversion)",
    verify: "torch-verify-linalg-on-tensors-backend-contract",
    freezes_random: false,
    advice: "replace them in the model, or name a pass that converts them in `passes`",
};

pub static STABLEHLO: Backend = Backend {
    name: "stablehlo",
    convert: "func.func(convert-torch-to-stablehlo,convert-torch-to-arith,canonicalize,cse),\
        torch-func-backend-type-conversion-for-stablehlo",
    finalize: "func.func(canonicalize,torch-finalizing-backend-type-conversion-for-stablehlo)",
    // The passes that legalise chlo and refine shapes can be had only as part of the pipeline, whose
    // other passes find nothing left to do.
    verify: "torch-verify-stablehlo-backend-contract,torch-backend-to-stablehlo-backend-pipeline",
    freezes_random: false,
    advice: "replace them in the model, or fix its `input_shapes`; linalg is the backend that \
        takes the most ops",
};

static TOSA: Backend = Backend {
    name: "tosa",
    convert: "func.func(torch-fuse-quantized-ops,\
        convert-torch-to-tosa{require-full-tosa-conversion=false},canonicalize,cse),\
        torch-func-backend-type-conversion",
    finalize: "func.func(canonicalize,torch-finalizing-backend-type-conversion)",
    // The passes that fold constants and transposes can be had only as part of the pipeline.
    verify: "torch-verify-tosa-backend-contract,torch-backend-to-tosa-backend-pipeline",
    freezes_random: true,
    advice: STABLEHLO.advice,
};

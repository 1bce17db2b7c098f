//! The keys of `[c.NAME]`.

use mlkiln_codegen::Profile;
use mlkiln_plan::{Fallback, Setting, Type};

pub const KEYS: &[Setting] = &[
    Setting::new("model", Type::Path, "StableHLO or Torch MLIR, an .onnx file, or a .pt2 file.")
        .required(),
    mlkiln_import::INPUT_SHAPES,
    mlkiln_import::FIXED_INPUTS,
    mlkiln_import::OUTPUT_NAMES,
    mlkiln_import::TRUST_REMOTE_CODE,
    Setting::new(
        "profile",
        Type::Choice(Profile::NAMES),
        "Plain C99, C with fast kernels, or C for the Coral NPU.",
    )
    .or(Fallback::Text("host")),
    Setting::new(
        "entry",
        Type::Text,
        "The function to compile, if not @main or the only public one.",
    ),
    Setting::new(
        "symbol_prefix",
        Type::Text,
        "What starts the names in C, if not the target's name.",
    ),
    Setting::new(
        "weights",
        Type::Choice(&["auto", "inline", "blob"]),
        "Whether constants go into the source or a linked blob; auto is a blob above 16 KiB.",
    )
    .or(Fallback::Text("auto")),
    Setting::new(
        "build",
        Type::Choice(&["source", "object", "library", "shared", "elf"]),
        "What to deliver besides the source: by default nothing, and for Coral the ELF file.",
    ),
    Setting::new(
        "compiler",
        Type::Program,
        "The C compiler, if not cc or, for Coral, riscv64-unknown-elf-gcc.",
    ),
    Setting::new("flags", Type::List(&Type::Text), "More flags for the C compiler."),
    Setting::new(
        "runner",
        Type::List(&Type::Text),
        "A command such as qemu, through which a cross-compiled model is checked and run.",
    ),
    Setting::new(
        "memory",
        Type::Choice(&["default", "large"]),
        "Which variant of the Coral NPU it must fit.",
    ),
    Setting::new(
        "check",
        Type::Either(&[Type::Flag, Type::Table(CHECK_KEYS)]),
        "What the compiled model is held against. ONNX and .pt2 models are checked unless it is false.",
    ),
    mlkiln_samples::EVAL,
];

const CHECK_KEYS: &[Setting] = &[
    Setting::new("inputs", Type::List(&Type::Path), "A .npy file for each input."),
    Setting::new("expected", Type::List(&Type::Path), "A .npy file for each output."),
    Setting::new(
        "seed",
        Type::Integer(0, u32::MAX as u64),
        "Draws the inputs of an ONNX or .pt2 model.",
    ),
    Setting::new(
        "tolerance",
        Type::Float,
        "The most that |got - expected| / (1 + |expected|) may be.",
    )
    .or(Fallback::Float(DEFAULT_TOLERANCE)),
];

/// The tolerance of a check that names none.
pub const DEFAULT_TOLERANCE: f64 = 1e-4;

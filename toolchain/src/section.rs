//! The keys of `[toolchain]` in Build.toml.

use mlkiln_plan::{Section, Setting, Type};

/// The table `[toolchain]`, which names other tools than the defaults.
pub const SECTION: Section = Section {
    name: "toolchain",
    about: "The outside tools to build with, where the defaults will not do.",
    keys: &[
        Setting::new(
            "tpu_mlir",
            Type::Text,
            "A version of tpu_mlir, a wheel of it, or the folder of an install.",
        ),
        Setting::new(
            "cmake",
            Type::Text,
            "A version of CMake, a wheel of it, or the prefix of an install.",
        ),
        Setting::new(
            "python",
            Type::Text,
            "An existing Python environment that has tpu_mlir and its dependencies.",
        ),
        Setting::new(
            "torch_mlir",
            Type::Text,
            "A version of torch-mlir, a wheel of it, or the Python environment that holds it.",
        ),
        Setting::new(
            "onnx_python",
            Type::Text,
            "An existing Python environment that has onnx and onnxruntime.",
        ),
        Setting::new(
            "torch_python",
            Type::Text,
            "An existing Python environment that has torch, to read .pt2 files with.",
        ),
    ],
};

//! The table of Python environments that mlkiln knows how to make.

use crate::conda::{Base, PYTHON_3_11, TORCH};

/// A set of Python packages that some kind of target needs.
#[derive(Debug)]
pub struct Environment {
    /// The key in `[toolchain]` that names an existing environment to use instead. The variable
    /// `MLKILN_` followed by this name in capitals does the same.
    pub name: &'static str,
    /// What the environment is for, as it would follow "Python is needed to".
    pub purpose: &'static str,
    /// Python itself, and the packages that come from conda-forge.
    pub python: &'static Base,
    /// Every further package with its version, as `pip freeze` prints them. No dependency is added.
    pub requirements: &'static str,
    /// About how many bytes are downloaded for it.
    pub download: u64,
    /// About how many bytes the environment takes on disk.
    pub size: u64,
    /// The packages that do the work, with `_` for `-`. The first gives the version. An existing
    /// environment must have them all, and is identified by their files and the others' versions.
    pub packages: &'static [&'static str],
    /// Files below `site-packages` that are deleted after the install.
    pub omit: &'static [&'static str],
}

/// What tpu_mlir's own converters and tools run in.
pub static UPSTREAM: Environment = Environment {
    name: "python",
    purpose: "run tpu_mlir's own converters and tools",
    python: &TORCH,
    requirements: include_str!("pins/upstream.txt"),
    download: 750_000_000,
    size: 2_900_000_000,
    packages: &["tpu_mlir", "transformers"],
    omit: &[
        "tpu_mlir/lib/third_party/libc.so.6",
        "tpu_mlir/lib/third_party/libm.so.6",
        "tpu_mlir/lib/third_party/libpthread.so.0",
    ],
};

/// What ONNX models are imported in, and run in for a reference. Its Python is the one that
/// [`TORCH_MLIR`](crate::TORCH_MLIR) is built for.
pub static ONNX_PYTHON: Environment = Environment {
    name: "onnx_python",
    purpose: "read and run ONNX models",
    python: &PYTHON_3_11,
    requirements: include_str!("pins/onnx.txt"),
    download: 100_000_000,
    size: 450_000_000,
    packages: &["onnx", "onnxruntime"],
    omit: &[],
};

/// The user's own environment with torch. If they [choose](Environment::is_chosen) none,
/// [`UPSTREAM`] serves.
pub static TORCH_PYTHON: Environment = Environment {
    name: "torch_python",
    purpose: "read torch.export programs",
    packages: &["torch"],
    ..UPSTREAM
};

/// Every environment that `[toolchain]` and `mlkiln toolchain install` can name.
pub static ENVIRONMENTS: &[&Environment] = &[&UPSTREAM, &ONNX_PYTHON];

//! The table of wheels that mlkiln knows how to install. A new tool is a row here and a key in
//! [`SECTION`](crate::SECTION).

use crate::glibc::COMPILERS_GLIBC;
use crate::patch::Patch;

/// A tool that comes as a wheel and runs without being installed by pip.
#[derive(Debug)]
pub struct Package {
    /// The name for pip, with `_` for `-` as in a wheel's file name. It is also the package's key
    /// in `[toolchain]`.
    pub name: &'static str,
    /// The kinds of target that may use the package. `mlkiln update` pins it if there is one.
    pub kinds: &'static [&'static str],
    /// The wheels that mlkiln is tested with. The first is the default.
    pub releases: &'static [Release],
    /// The Python version that pip picks a wheel for, whichever Python runs pip.
    pub python: &'static str,
    /// The oldest glibc on which its programs run.
    pub glibc: [u32; 2],
    /// The folder of the wheel that becomes the tool's root.
    pub root: &'static str,
    /// Files below the root that are left out.
    pub omit: &'static [&'static str],
    /// What is replaced in the files. An install that is not mlkiln's own is copied for this.
    pub patch: Option<Patch>,
    /// Files below the root by which a whole install is known.
    pub programs: &'static [&'static str],
    /// What the tool is made of, below the root of an install that is not mlkiln's own.
    pub parts: &'static [&'static str],
}

/// One published wheel, for Linux on x86-64.
#[derive(Debug)]
pub struct Release {
    /// The package's version.
    pub version: &'static str,
    /// The SHA-256 of the file.
    pub sha256: &'static str,
    /// The size of the file.
    pub size: u64,
}

/// Sophgo's compiler. Its root is the `tpu_mlir` folder.
pub static TPU_MLIR: Package = Package {
    name: "tpu_mlir",
    kinds: &["llm", "cnn"],
    releases: &[Release {
        version: "1.30.2",
        sha256: "542807361c9eeb0777a7bd35e501d8c71cce767e4bce021a3cb3a7c25c35f909",
        size: 311_886_106,
    }],
    python: "3.10",
    glibc: COMPILERS_GLIBC,
    root: "tpu_mlir",
    // Ubuntu 22.04's C library, which breaks the programs of every newer system.
    omit: &[
        "lib/third_party/libc.so.6",
        "lib/third_party/libm.so.6",
        "lib/third_party/libpthread.so.0",
    ],
    // The compiler takes options from this file, which any user can write. The new name lies in
    // the folder of the job. It ends alike, because a linker lets strings share their ends.
    patch: Some(Patch::new("/tmp/debug_cmd", ".////debug_cmd")),
    programs: &["bin/tpuc-opt", "bin/model_tool"],
    parts: &[""],
};

/// CMake, with which the compiler builds its attention kernels.
pub static CMAKE: Package = Package {
    name: "cmake",
    kinds: &["llm", "cnn"],
    releases: &[Release {
        version: "4.5.1",
        sha256: "05f9049726eea26e73392069898c454035e0e27b81a0b17bbaab92250e38fe08",
        size: 31_224_463,
    }],
    python: "3.10",
    glibc: [2, 17],
    root: "cmake/data",
    omit: &[],
    patch: None,
    programs: &["bin/cmake"],
    // The root of an installed CMake is `/usr`.
    parts: &["bin/cmake"],
};

/// torch-mlir. Its root is a folder for `PYTHONPATH`; its first program needs no Python.
pub static TORCH_MLIR: Package = Package {
    name: "torch_mlir",
    kinds: &["lower", "c"],
    releases: &[Release {
        version: "20261001",
        sha256: "3fb6cc11d248f1ece7149cf21cc40f528b9c6f45424464678485db2c83c199af",
        size: 80_430_434,
    }],
    python: "3.11",
    glibc: [2, 27],
    root: "",
    omit: &[],
    patch: None,
    programs: &["torch_mlir/_mlir_libs/torch-mlir-opt"],
    parts: &["torch_mlir"],
};

/// Every package that `[toolchain]` and `mlkiln toolchain install` can name.
pub static PACKAGES: &[&Package] = &[&TPU_MLIR, &CMAKE, &TORCH_MLIR];

/// The variables that tpu_mlir's programs need, each a list of paths below its root.
pub const TPU_MLIR_ENV: &[(&str, &[&str])] = &[
    ("TPUC_ROOT", &[""]),
    ("PPL_PROJECT_ROOT", &["cross_toolchains/ppl_compile"]),
    ("PPL_RUNTIME_PATH", &["cross_toolchains/ppl_compile/deps"]),
    ("LD_LIBRARY_PATH", &["lib", "lib/third_party"]),
    ("PATH", &["bin", "cross_toolchains/ppl_compile/bin"]),
];

impl Package {
    /// The package that pip calls `name`.
    pub fn named(name: &str) -> Option<&'static Package> {
        let name = name.to_lowercase().replace('-', "_");
        PACKAGES.iter().copied().find(|package| package.name == name)
    }

    /// The version that is used unless Build.toml or Build.lock gives another.
    pub fn default_version(&self) -> &'static str {
        self.releases[0].version
    }

    pub(crate) fn release(&self, version: &str) -> Option<&'static Release> {
        self.releases.iter().find(|release| release.version == version)
    }
}

/// Whether `text` is a version as pip writes them, and so is safe in a file name.
pub(crate) fn is_version(text: &str) -> bool {
    text.len() <= 64
        && text.starts_with(|first: char| first.is_ascii_digit())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".+!_".contains(&byte))
}

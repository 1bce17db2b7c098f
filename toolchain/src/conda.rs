//! Python itself, and a CPU build of torch, from conda-forge.
//!
//! An ordinary conda client does the work, so that the user's mirrors, proxies and certificates
//! apply. A machine that has only pip gets micromamba for the length of the install.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use fs_err as fs;

use crate::pip;

/// The clients that are used if they are on PATH, the quickest first.
const CLIENTS: [&str; 3] = ["micromamba", "mamba", "conda"];

/// The conda project's own library for Python, which needs no other package.
const RATTLER: &str = "py-rattler==0.28.0";
const MICROMAMBA: &str = "micromamba=2.9.0";
const GET_MICROMAMBA: &str = include_str!("get_micromamba.py");

/// A conda environment with every package pinned.
#[derive(Debug)]
pub struct Base {
    /// The Python version, such as `3.10`.
    pub version: &'static str,
    /// Every package as `NAME=VERSION=BUILD`, a line each.
    pub pins: &'static str,
    /// A line of Python that runs whenever the interpreter starts. It may be empty.
    pub startup: &'static str,
}

/// Python 3.10 and pip.
pub static PYTHON_3_10: Base =
    Base { version: "3.10", pins: include_str!("pins/python3.10.conda.txt"), startup: "" };

/// Python 3.11 and pip.
pub static PYTHON_3_11: Base =
    Base { version: "3.11", pins: include_str!("pins/python3.11.conda.txt"), startup: "" };

/// Python 3.10, pip, and CPU builds of torch and torchvision. PyPI's builds need 3 GB of CUDA.
pub static TORCH: Base = Base {
    version: "3.10",
    pins: include_str!("pins/torch.conda.txt"),
    // The first C++ library that is loaded serves all, and tpu_mlir's is too old for this torch.
    startup: "import ctypes, sys; ctypes.CDLL(sys.base_prefix + '/lib/libstdc++.so.6')\n",
};

impl Base {
    /// Makes the environment in `root`, which must not exist. All else is written to `scratch`.
    pub(crate) fn create(&self, root: &Path, scratch: &Path) -> Result<()> {
        let client = match CLIENTS.into_iter().find_map(mlkiln_exec::find_program) {
            Some(client) => client,
            None => get_micromamba(scratch).context("cannot get micromamba")?,
        };
        let packages = scratch.join("conda-packages");
        let mut create = Command::new(&client);
        create.args(["create", "--yes", "--quiet", "--override-channels", "--channel=conda-forge"]);
        create.arg("--prefix").arg(root).args(self.pins.lines());
        // The install is no environment of the user's, and shares no file with their package cache.
        create.env("CONDA_PKGS_DIRS", &packages).env("CONDA_REGISTER_ENVS", "false");
        create.env("MAMBA_REGISTER_ENVS", "false");
        pip::run(&mut create, &scratch.join("conda.log"), &|| {}).with_context(|| {
            format!("{} cannot get Python {} from conda-forge", client.display(), self.version)
        })?;
        fs::write(root.join(self.site_packages()).join("mlkiln.pth"), self.startup)?;
        Ok(fs::remove_dir_all(packages)?)
    }

    /// The folder of its Python packages, relative to its root.
    pub(crate) fn site_packages(&self) -> String {
        format!("lib/python{}/site-packages", self.version)
    }
}

fn get_micromamba(scratch: &Path) -> Result<PathBuf> {
    let python = mlkiln_exec::find_program("python3")
        .context("python3 is not on PATH; on Debian and Ubuntu, run `apt install python3-pip`")?;
    let rattler = scratch.join("rattler");
    pip::install(&python, RATTLER, Some(&rattler), scratch)?;
    let mut script = Command::new(python);
    script.args(["-c", GET_MICROMAMBA, MICROMAMBA]).env("PYTHONPATH", rattler).current_dir(scratch);
    pip::run(&mut script, &scratch.join("rattler.log"), &|| {})?;
    Ok(scratch.join("micromamba/bin/micromamba"))
}

//! Finds the machine's own Python of a given version, to make an environment from.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use crate::prefix;

/// An interpreter of this version: on PATH, or where pyenv, uv or conda keep theirs. It starts
/// each candidate, so planning must not call it.
pub fn find_python(version: &str) -> Option<PathBuf> {
    let name = format!("python{version}");
    let variable = |name| std::env::var_os(name).map(PathBuf::from);
    let home = std::env::home_dir().unwrap_or_default();
    let managers = [
        variable("PYENV_ROOT").unwrap_or_else(|| home.join(".pyenv")).join("versions"),
        variable("UV_PYTHON_INSTALL_DIR").unwrap_or_else(|| home.join(".local/share/uv/python")),
        home.join(".conda/envs"),
        home.join("miniforge3/envs"),
        home.join("miniconda3/envs"),
    ];
    let on_path: Vec<_> =
        std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect();
    let managed = managers.iter().flat_map(|dir| prefix::entries(dir)).map(|dir| dir.join("bin"));
    // pyenv's launchers exist for every version, and work only for the chosen ones.
    let works = |program: &PathBuf| {
        let output = Command::new(program).arg("-V").stdin(Stdio::null()).output();
        output
            .is_ok_and(|output| output.stdout.starts_with(format!("Python {version}.").as_bytes()))
    };
    on_path
        .into_iter()
        .chain(managed)
        .map(|dir| dir.join(&name))
        .filter(|p| p.is_file())
        .find(works)
}

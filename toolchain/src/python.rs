//! Python environments with every package pinned, made on first need.
//!
//! An environment is identified by its list of requirements, so it has an identity before it exists.
//! Like every install, it is compared with its manifest before a build uses it.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use fs_err as fs;
use mlkiln_cache::{Digest, Files};
use mlkiln_exec::{Text, Tool};
use sha2::{Digest as _, Sha256};

use crate::installs::{Installs, Work};
use crate::lazy::lazy;
use crate::manifest::{Manifest, Origin};
use crate::{existing, pip};

/// A set of Python packages that some kind of target needs.
#[derive(Debug)]
pub struct Environment {
    /// Its key in `[toolchain]`. In capitals and after `MLKILN_`, it is also a variable. Either can
    /// name an existing environment to use instead.
    pub name: &'static str,
    /// Ends the sentence "It is needed to".
    pub purpose: &'static str,
    /// The Python version, such as `3.10`.
    pub python: &'static str,
    /// What `pip freeze` prints. It is installed as it is: no dependency is looked for.
    pub requirements: &'static str,
    /// About how many bytes it takes on disk.
    pub size: u64,
    /// The packages that do the work, with `_` for `-`. The first gives the version. An existing
    /// environment must have them all, and is identified by their files and the others' versions.
    pub packages: &'static [&'static str],
    /// Files below `site-packages` that are deleted.
    pub omit: &'static [&'static str],
}

/// What tpu_mlir's own converters and tools run in.
pub static UPSTREAM: Environment = Environment {
    name: "python",
    purpose: "run tpu_mlir's own converters and tools",
    python: "3.10",
    requirements: include_str!("upstream.txt"),
    size: 6_500_000_000,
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
    python: "3.11",
    requirements: include_str!("onnx.txt"),
    size: 250_000_000,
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

/// An environment for jobs to use. A job must list [`tool`](Self::tool).
#[derive(Clone, Debug)]
pub struct Python {
    /// Its prefix, the folder that holds `bin` and `lib`.
    pub tool: Tool,
    /// The version of the first of [`Environment::packages`].
    pub version: String,
    /// The interpreter, relative to the prefix.
    pub interpreter: String,
    /// The folder of its packages, relative to the prefix.
    pub site_packages: String,
    installs: Installs,
}

impl Environment {
    /// The environment as mlkiln installs it.
    pub fn managed(&'static self, installs: &Installs) -> Python {
        let version = pinned_version(self.requirements, self.packages[0]).unwrap_or("0").to_owned();
        let origin = origin(self.name, &version, &[self.python, self.requirements], self.omit);
        let digest = Digest::of_value("python environment", &origin);
        let site_packages = format!("lib/python{}/site-packages", self.python);
        let (shelf, site) = (installs.clone(), site_packages.clone());
        let root = lazy(move || {
            shelf.ensure_with(&origin, |work| {
                self.install(&origin, &shelf.root(&origin), &site, work)
            })
        });
        Python {
            tool: Tool::new(self.name, digest, root),
            version,
            interpreter: "bin/python".to_owned(),
            site_packages,
            installs: installs.clone(),
        }
    }

    /// The user's own environment, given by its folder or its interpreter.
    pub(crate) fn existing(
        &self,
        path: &Path,
        installs: &Installs,
        files: &Files,
    ) -> Result<Python> {
        let names = ["python".to_owned(), format!("python{}", self.python), "python3".to_owned()];
        let mut programs =
            names.iter().map(|name| path.join("bin").join(name)).chain([path.into()]);
        let program = programs.find(|program| program.is_file()).with_context(|| {
            format!("{} is neither a Python environment nor its interpreter", path.display())
        })?;
        let prefix = program.ancestors().nth(2).context("the interpreter is in no `bin` folder")?;
        let sites = existing::site_packages(prefix);
        let site =
            sites.iter().find(|site| self.packages.iter().all(|name| site.join(name).is_dir()));
        let site = site.with_context(|| {
            format!(
                "the Python environment {} lacks one of {}; install them there, or leave `{}` unset \
                 for mlkiln to make an environment of its own",
                prefix.display(),
                self.packages.join(", "),
                self.name
            )
        })?;
        let distributions: Vec<_> =
            sites.iter().flat_map(|site| existing::distributions(site)).collect();
        let parts: Vec<_> = self.packages.iter().map(|name| site.join(name)).collect();
        let relative =
            |path: &Path| anyhow::Ok(path.strip_prefix(prefix)?.to_string_lossy().into());
        Ok(Python {
            tool: existing::tool(self.name, prefix.to_owned(), &parts, &distributions, files)?,
            version: existing::version_in(&distributions, self.packages[0])
                .unwrap_or("local".into()),
            interpreter: relative(&program)?,
            site_packages: relative(site)?,
            installs: installs.clone(),
        })
    }

    /// An environment cannot be moved, so it is made in place, and its manifest marks it whole.
    fn install(&self, origin: &Origin, root: &Path, site: &str, work: &Work) -> Result<()> {
        let Environment { name, purpose, python, .. } = self;
        let instead =
            format!("name an environment that you have as `{name}` in Build.toml's [toolchain]");
        let base = find_python(python).with_context(|| {
            format!(
                "Python {python} is needed to {purpose}, and was not found\n\
                 put `python{python}` on PATH, for example with `uv python install {python}`, \
                 `pyenv install {python}` or `conda create -n py python={python}`; or {instead}"
            )
        })?;
        mlkiln_exec::status(
            "Installing",
            format_args!(
                "a Python {python} environment to {purpose}: about {:.1} GB in {}, once",
                self.size as f64 / 1e9,
                root.display()
            ),
        );
        // The old install goes first, since there may be no room for both.
        work.discard(root)?;
        fs::remove_dir_all(work.dir.join("old")).ok();
        mlkiln_cache::ensure_space(&work.dir, self.size)?;
        let make = || {
            let log = work.dir.join("venv.log");
            pip::run(Command::new(&base).args(["-I", "-m", "venv"]).arg(root), &log, &|| {})
                .with_context(|| format!("{} cannot make a virtual environment", base.display()))?;
            pip::install(&root.join("bin/python"), self.requirements, None, &work.dir)?;
            for file in self.omit {
                fs::remove_file(root.join(site).join(file))?;
            }
            Manifest::create(root, origin.clone(), &Default::default())
        };
        make()
            .with_context(|| format!("cannot install the environment; try again, or {instead}"))
            .inspect_err(|_| {
                fs::remove_dir_all(root).ok();
            })
    }
}

impl Python {
    /// The interpreter, as the program of a job's command.
    pub fn program(&self) -> Text {
        self.tool.path(&self.interpreter)
    }

    /// The Python version, such as `3.10`.
    pub fn minor(&self) -> &str {
        self.site_packages.split('/').find_map(|part| part.strip_prefix("python")).unwrap_or("3")
    }

    /// Further packages that only some targets need, in a folder of their own to put on
    /// `PYTHONPATH`. `requirements` is as in [`Environment`]; the one called `name` gives the version.
    pub fn extra(&self, name: &'static str, requirements: &'static str) -> Tool {
        let version = pinned_version(requirements, name).unwrap_or("0");
        let origin = origin(name, version, &[self.minor(), requirements], &[]);
        let digest = Digest::of_value("python packages", &origin);
        let python = self.clone();
        let root = lazy(move || {
            python.installs.ensure_with(&origin, |work| {
                let interpreter = python.tool.root()?.join(&python.interpreter);
                mlkiln_exec::status("Installing", format_args!("{name} {version}, once"));
                let (new, root) = (work.dir.join("new"), python.installs.root(&origin));
                pip::install(&interpreter, requirements, Some(&new), &work.dir)?;
                Manifest::create(&new, origin.clone(), &Default::default())?;
                work.discard(&root)?;
                Ok(fs::rename(new, root)?)
            })
        });
        Tool::new(name, digest, root)
    }
}

/// The hash names the folder of an install, so a change in how it is made would leave every
/// existing install unused.
fn origin(name: &str, version: &str, texts: &[&str], omit: &[&str]) -> Origin {
    let sha256 = hex::encode(Sha256::digest([texts, omit].concat().join("\n")));
    Origin { name: name.to_owned(), version: version.to_owned(), sha256 }
}

fn pinned_version<'a>(requirements: &'a str, package: &str) -> Option<&'a str> {
    let mut pins = requirements.lines().filter_map(|line| line.split_once("=="));
    pins.find(|(name, _)| name.to_lowercase().replace('-', "_") == package).map(|pin| pin.1.trim())
}

/// An interpreter of this version: on PATH, or where pyenv, uv or conda keep theirs.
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
    let managed = managers.iter().flat_map(|dir| existing::entries(dir)).map(|dir| dir.join("bin"));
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_environment_is_named_by_the_hash_of_its_lines() {
        let origin = origin("python", "1", &["3.10", "a==1\n"], &["libc.so.6"]);
        assert_eq!(
            origin.sha256,
            "32c2b8bfb9904dde707c21427661770df44df47fe4c9d26d1d10492104b7619d"
        );
    }
}

//! Python environments with every package pinned, made on first need.
//!
//! An environment is identified by its lists of packages, so it has an identity before it exists.
//! Like every install, it is compared with its manifest before a build uses it.

use std::path::Path;

use anyhow::{Context, Result};
use fs_err as fs;
use mlkiln_cache::{Digest, Files, Size};
use mlkiln_exec::{Text, Tool};
use sha2::{Digest as _, Sha256};

use crate::environment::Environment;
use crate::glibc::{COMPILERS_GLIBC, require_glibc};
use crate::installs::{InstallLock, Installs};
use crate::lazy::lazy;
use crate::manifest::{Manifest, Origin};
use crate::{existing, pip, prefix};

/// An environment for jobs to use. A job must list [`tool`](Self::tool).
#[derive(Clone, Debug)]
pub struct Python {
    /// The environment as a tool. Its root is the prefix, the folder that holds `bin` and `lib`.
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
        let texts = [&[self.python.pins, self.python.startup].concat(), self.requirements];
        let origin = origin(self.name, &version, &texts, self.omit);
        let digest = Digest::of_value("python environment", &origin);
        let site_packages = self.python.site_packages();
        let root = lazy({
            let installs = installs.clone();
            let site = site_packages.clone();
            move || {
                installs.ensure_with(&origin, |held| {
                    self.install(&origin, &installs.root(&origin), &site, held)
                })
            }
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
        let names =
            ["python".to_owned(), format!("python{}", self.python.version), "python3".to_owned()];
        let mut programs =
            names.iter().map(|name| path.join("bin").join(name)).chain([path.into()]);
        let program = programs.find(|program| program.is_file()).with_context(|| {
            format!("{} is neither a Python environment nor its interpreter", path.display())
        })?;
        let prefix = program.ancestors().nth(2).context("the interpreter is in no `bin` folder")?;
        let sites = prefix::site_packages(prefix);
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
            sites.iter().flat_map(|site| prefix::distributions(site)).collect();
        let parts: Vec<_> = self.packages.iter().map(|name| site.join(name)).collect();
        let relative =
            |path: &Path| anyhow::Ok(path.strip_prefix(prefix)?.to_string_lossy().into());
        Ok(Python {
            tool: existing::tool(self.name, prefix.to_owned(), &parts, &distributions, files)?,
            version: prefix::version_in(&distributions, self.packages[0]).unwrap_or("local".into()),
            interpreter: relative(&program)?,
            site_packages: relative(site)?,
            installs: installs.clone(),
        })
    }

    /// An environment cannot be moved, so it is made in place, and its manifest marks it whole.
    fn install(&self, origin: &Origin, root: &Path, site: &str, held: &InstallLock) -> Result<()> {
        let Environment { name, purpose, python, .. } = self;
        let instead =
            format!("name an environment that you have as `{name}` in Build.toml's [toolchain]");
        if pinned_version(self.requirements, "tpu_mlir").is_some() {
            require_glibc("tpu_mlir", COMPILERS_GLIBC)?;
        }
        mlkiln_exec::status(
            "Installing",
            format_args!(
                "Python {} and packages to {purpose}, once: about {} from conda-forge and PyPI, \
                 and {} in {}",
                python.version,
                Size(self.download),
                Size(self.size),
                root.display()
            ),
        );
        // The old install goes first, since there may be no room for both.
        held.discard(root)?;
        fs::remove_dir_all(held.scratch.join("old")).ok();
        mlkiln_cache::ensure_space(&held.scratch, self.size + self.download)?;
        let make = || {
            python.create(root, &held.scratch)?;
            pip::install(&root.join("bin/python"), self.requirements, None, &held.scratch)?;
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
            python.installs.ensure_with(&origin, |held| {
                let interpreter = python.tool.root()?.join(&python.interpreter);
                mlkiln_exec::status("Installing", format_args!("{name} {version}, once"));
                let new = held.scratch.join("new");
                let root = python.installs.root(&origin);
                pip::install(&interpreter, requirements, Some(&new), &held.scratch)?;
                Manifest::create(&new, origin.clone(), &Default::default())?;
                held.discard(&root)?;
                Ok(fs::rename(new, root)?)
            })
        });
        Tool::new(name, digest, root)
    }
}

/// The origin of an environment that `texts` describe. Its hash names the install's folder, so a
/// change to this function would leave every existing install unused.
fn origin(name: &str, version: &str, texts: &[&str], omit: &[&str]) -> Origin {
    let sha256 = hex::encode(Sha256::digest([texts, omit].concat().join("\n")));
    Origin { name: name.to_owned(), version: version.to_owned(), sha256 }
}

fn pinned_version<'a>(requirements: &'a str, package: &str) -> Option<&'a str> {
    let mut pins = requirements.lines().filter_map(|line| line.split_once("=="));
    pins.find(|(name, _)| name.to_lowercase().replace('-', "_") == package).map(|pin| pin.1.trim())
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

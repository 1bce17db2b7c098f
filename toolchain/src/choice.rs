//! Which tool a project uses: what `[toolchain]` names, else what Build.lock pins, else the default.

use std::path::PathBuf;

use anyhow::{Result, bail};
use mlkiln_cache::{CacheKey, Digest};
use mlkiln_exec::Tool;
use mlkiln_plan::{Planner, Problem};
use serde::{Deserialize, Serialize};

use crate::environment::Environment;
use crate::existing;
use crate::installed::Installed;
use crate::installs::Installs;
use crate::lazy::lazy;
use crate::manifest::Origin;
use crate::package::{CMAKE, PACKAGES, Package, TPU_MLIR, is_version};
use crate::permission::Forbidden;
use crate::python::Python;
use crate::section::SECTION;
use crate::wheel::{Wheel, name_and_version};

/// A wheel's entry in Build.lock.
#[derive(Serialize, Deserialize)]
struct Pin {
    version: String,
    sha256: String,
}

/// What `[toolchain]` says of one package.
enum Choice {
    Default,
    Version(String),
    Path(PathBuf),
}

/// The project's tpu_mlir. Its root holds `bin/tpuc-opt`.
pub fn tpu_mlir(planner: &Planner) -> Result<Installed> {
    wheel(planner, &TPU_MLIR)
}

/// The project's CMake. Its root holds `bin/cmake`.
pub fn cmake(planner: &Planner) -> Result<Installed> {
    wheel(planner, &CMAKE)
}

/// The project's install of `package`.
pub fn wheel(planner: &Planner, package: &'static Package) -> Result<Installed> {
    let installed = planner.shared(package.name, || {
        let installs = Installs::from_env()?;
        let problem = |error: anyhow::Error| setting_problem(planner, package.name, &error);
        let origin = match choice(planner, package.name)? {
            Choice::Default => pinned(planner, &installs, package, None)?,
            Choice::Version(version) => match pinned(planner, &installs, package, Some(&version)) {
                Err(error) if error.is::<Forbidden>() => return Ok(unidentified(package, version)),
                origin => origin?,
            },
            Choice::Path(path) if path.extension().is_some_and(|end| end == "whl") => {
                name_and_version(&path).map_err(problem)?;
                let content = planner.files().file(&path).map_err(problem)?.digest();
                let key = CacheKey::of("wheel", &(crate::logic::MEMOS, content, path.file_name()));
                let origin = planner
                    .store()
                    .memo(key, || Ok(Wheel::open(package, &path).map_err(problem)?.origin))?;
                return Ok(installs.tool(package, origin, Some(path)));
            }
            Choice::Path(path) => {
                return Ok(existing::package(package, &path, installs, planner.files())
                    .map_err(problem)?);
            }
        };
        Ok(installs.tool(package, origin, None))
    });
    let installed = installed?;
    planner.note(&["tools", package.name], &*installed.version);
    Ok(Installed::clone(&installed))
}

/// Stands for a version whose wheel has not been seen. It cannot run, so no cache holds a result
/// under its identity.
fn unidentified(package: &Package, version: String) -> Installed {
    let name = package.name;
    mlkiln_exec::warn(format_args!(
        "{name} {version} is neither pinned nor installed, so all that uses it counts as not built; \
         `mlkiln update {name}` or the next build downloads and pins it"
    ));
    let digest = Digest::of_value("unidentified wheel", &(name, &version));
    let root = lazy(move || bail!("{name} is not installed; run `mlkiln update {name}`"));
    Installed { tool: Tool::new(name, digest, root), version }
}

/// The project's Python environment for `environment`: the one that its variable or its key names,
/// else one that mlkiln makes.
pub fn python(planner: &Planner, environment: &'static Environment) -> Result<Python> {
    let name = environment.name;
    let python = planner.shared(environment.purpose, || {
        let installs = Installs::from_env()?;
        let variable = environment.variable();
        let existing = |path: PathBuf| environment.existing(&path, &installs, planner.files());
        if let Some(path) = std::env::var_os(&variable).filter(|path| !path.is_empty()) {
            let found = existing(std::path::absolute(path)?);
            return Ok(found.map_err(|error| Problem::new(format_args!("{variable}: {error:#}")))?);
        }
        let settings = planner.section(SECTION.name);
        let Some(written) = settings.text(name) else { return Ok(environment.managed(&installs)) };
        let found = existing(planner.path(settings, name, written)?);
        Ok(found.map_err(|error| setting_problem(planner, name, &error))?)
    });
    let python = python?;
    planner.note(&["tools", environment.packages[0]], &*python.version);
    Ok(Python::clone(&python))
}

impl Environment {
    /// Whether the user names an environment of their own for this one, in `[toolchain]` or in
    /// a variable.
    pub fn is_chosen(&self, planner: &Planner) -> bool {
        std::env::var_os(self.variable()).is_some_and(|path| !path.is_empty())
            || planner.section(SECTION.name).has(self.name)
    }

    fn variable(&self) -> String {
        format!("MLKILN_{}", self.name.to_uppercase())
    }
}

/// Pins anew each package that the project may use and that `chosen` accepts.
pub fn update(planner: &Planner, chosen: impl Fn(&str) -> bool) -> Result<()> {
    let lock = planner.lock();
    let installs = Installs::from_env()?;
    for package in PACKAGES.iter().filter(|package| chosen(package.name)) {
        let name = package.name;
        let used =
            planner.file().targets().iter().any(|target| package.kinds.contains(&target.kind.name));
        let version = match choice(planner, name)? {
            Choice::Default if used => package.default_version().to_owned(),
            Choice::Version(version) if used => version,
            _ => {
                lock.remove(SECTION.name, name)?;
                continue;
            }
        };
        let Origin { version, sha256, .. } = installs.identify(package, &version)?;
        match lock.get::<Pin>(SECTION.name, name).ok().flatten() {
            Some(old) if old.sha256 == sha256 => {}
            Some(old) => {
                mlkiln_exec::status("Updating", format_args!("{name} {} -> {version}", old.version))
            }
            None => mlkiln_exec::status("Locking", format_args!("{name} {version}")),
        }
        lock.set(SECTION.name, name, &Pin { version, sha256 })?;
    }
    Ok(())
}

impl Installs {
    /// Installs `version` of `package` through pip, unless it is there, and gives its root.
    pub fn install(&self, package: &Package, version: &str) -> Result<PathBuf> {
        anyhow::ensure!(is_version(version), "`{version}` is not a version");
        self.ensure(package, &self.identify(package, version)?, None)
    }

    /// The tool that is installed from `origin` when a job first needs it.
    fn tool(self, package: &'static Package, origin: Origin, wheel: Option<PathBuf>) -> Installed {
        let digest =
            Digest::of_value("wheel", &(&origin.sha256, package.root, package.omit, package.patch));
        let version = origin.version.clone();
        let root = lazy(move || self.ensure(package, &origin, wheel.as_deref()));
        Installed { tool: Tool::new(package.name, digest, root).portable(), version }
    }
}

fn choice(planner: &Planner, name: &str) -> Result<Choice> {
    let settings = planner.section(SECTION.name);
    Ok(match settings.text(name) {
        None => Choice::Default,
        Some(version) if is_version(version) => Choice::Version(version.to_owned()),
        Some(path) => Choice::Path(planner.path(settings, name, path)?),
    })
}

/// The pinned wheel, which is pinned now if there is none or `wanted` is another version.
fn pinned(
    planner: &Planner,
    installs: &Installs,
    package: &Package,
    wanted: Option<&str>,
) -> Result<Origin> {
    let lock = planner.lock();
    let name = package.name;
    let pin = lock.get::<Pin>(SECTION.name, name)?;
    if pin.is_some_and(|pin| wanted.is_some_and(|wanted| wanted != pin.version)) {
        lock.remove(SECTION.name, name)?;
    }
    let Pin { version, sha256 } = lock.pin(SECTION.name, name, || {
        let version = wanted.unwrap_or(package.default_version());
        let Origin { version, sha256, .. } = installs.identify(package, version)?;
        Ok(Pin { version, sha256 })
    })?;
    let is_hash = sha256.len() == 64 && sha256.bytes().all(|byte| byte.is_ascii_hexdigit());
    let is_published = package.release(&version).is_none_or(|release| release.sha256 == sha256);
    if !(is_version(&version) && is_hash && is_published) {
        let message = format!("Build.lock pins a version or a SHA-256 hash that is not {name}'s");
        bail!(
            Problem::new(message).help("restore it from version control, or run `mlkiln update`")
        );
    }
    Ok(Origin { name: name.to_owned(), version, sha256 })
}

fn setting_problem(planner: &Planner, name: &str, error: &anyhow::Error) -> Problem {
    planner.section(SECTION.name).problem(name, format_args!("{error:#}"))
}

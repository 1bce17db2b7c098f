//! The folder of installed toolchains.
//!
//! An install is named after the hash of what it came from, appears whole or not at all, and is
//! compared with its manifest before each build uses it. Any number of builds may share the folder.
//!
//! ```text
//! NAME-VERSION-HASH/        the tool's root, with its manifest
//! NAME-VERSION-HASH-PATCH/  the same, for a package whose files are patched
//! .work/NAME-VERSION.lock   held while installing
//! .work/NAME-VERSION/       scratch space, cleared by whoever takes the lock next
//! ```

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fs_err as fs;
use mlkiln_cache::Digest;
use mlkiln_exec::Meter;

use crate::manifest::{Damage, Manifest, Origin};
use crate::package::Package;
use crate::unpack::Selection;
use crate::wheel::{self, Wheel};
use crate::{permission, pip};

/// Is told of every run of bytes that is installed, and can stop the work with an error.
type Progress<'a> = dyn Fn(u64) -> Result<()> + Sync + 'a;

/// The folder that `MLKILN_TOOLCHAIN_DIR` names.
#[derive(Clone, Debug)]
pub struct Installs {
    dir: PathBuf,
}

/// One install, as `mlkiln toolchain list` shows it.
#[derive(Debug, serde::Serialize)]
pub struct Listed {
    /// What the install was made from.
    #[serde(flatten)]
    pub origin: Origin,
    /// The install's folder.
    pub path: PathBuf,
    /// The size of the install's files, in bytes.
    pub size: u64,
    /// How the folder differs from what was installed, if it does.
    pub damage: Option<String>,
}

pub(crate) enum State {
    Absent,
    Whole,
    Altered(Damage),
}

/// The sole right to install one version of one package, with an empty scratch folder.
pub(crate) struct InstallLock {
    pub scratch: PathBuf,
    _lock: std::fs::File,
}

impl Drop for InstallLock {
    fn drop(&mut self) {
        // What cannot be removed now is removed by the next holder of the lock.
        fs::remove_dir_all(&self.scratch).ok();
    }
}

impl Installs {
    /// `MLKILN_TOOLCHAIN_DIR`, else `mlkiln/toolchains` in the user's cache folder.
    pub fn from_env() -> Result<Installs> {
        Ok(Installs { dir: mlkiln_cache::user_dir("MLKILN_TOOLCHAIN_DIR", "toolchains")? })
    }

    /// The installs in `dir`.
    pub fn at(dir: PathBuf) -> Installs {
        Installs { dir }
    }

    /// The folder that holds the installs.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Every install, checked against its manifest.
    pub fn list(&self) -> Result<Vec<Listed>> {
        let describe = |(path, manifest): (PathBuf, Manifest)| {
            let (origin, size) = (manifest.origin.clone(), manifest.size());
            let damage = manifest.check(&path)?.map(|damage| damage.to_string());
            Ok(Listed { origin, path, size, damage })
        };
        self.manifests("")?.into_iter().map(describe).collect()
    }

    /// Installs the wheel at `path`. A version that mlkiln knows must be the published wheel.
    pub fn install_from(&self, path: &Path) -> Result<Origin> {
        let package = wheel::package_of(path)?;
        let Wheel { origin, .. } = Wheel::open(package, path)?;
        if let Some(release) = package.release(&origin.version) {
            ensure!(
                release.sha256 == origin.sha256,
                "{} is not the published {name} {}: its SHA-256 hash is {}, not {}\n\
                 download it again; or, to build with this very file, give its path as `{name}` in \
                 Build.toml's [toolchain]",
                path.display(),
                origin.version,
                origin.sha256,
                release.sha256,
                name = package.name,
            );
        }
        self.ensure(package, &origin, Some(path))?;
        Ok(origin)
    }

    /// Learns the hash of a version: from the table of packages, from an install, or by installing it.
    pub(crate) fn identify(&self, package: &Package, version: &str) -> Result<Origin> {
        let name = package.name;
        if let Some(release) = package.release(version) {
            let sha256 = release.sha256.to_owned();
            return Ok(Origin { name: name.to_owned(), version: version.to_owned(), sha256 });
        }
        if let Some(origin) = self.only_install_of(name, version)? {
            return Ok(origin);
        }
        let held = self.lock(name, version)?;
        // Another build may have installed it while this one waited for the lock.
        if let Some(origin) = self.only_install_of(name, version)? {
            return Ok(origin);
        }
        let wheel = Wheel::open(package, &pip::download(package, version, &held.scratch)?)?;
        if !matches!(self.state(&wheel.origin)?, State::Whole) {
            self.unpack(package, &wheel, &held)?;
        }
        Ok(wheel.origin)
    }

    /// The origin of the install of this version, unless there are several or none.
    fn only_install_of(&self, name: &str, version: &str) -> Result<Option<Origin>> {
        Ok(match &self.manifests(&format!("{name}-{version}-"))?[..] {
            [(_, only)] => Some(only.origin.clone()),
            _ => None,
        })
    }

    /// The root of a whole install of `origin`, made from `wheel` or through pip if there is none.
    pub(crate) fn ensure(
        &self,
        package: &Package,
        origin: &Origin,
        wheel: Option<&Path>,
    ) -> Result<PathBuf> {
        self.ensure_with(origin, |held| {
            let Origin { name, version, sha256 } = origin;
            let path = match wheel {
                Some(path) => path.to_owned(),
                None => pip::download(package, version, &held.scratch)?,
            };
            let wheel = Wheel::open(package, &path)?;
            ensure!(
                wheel.origin.sha256 == *sha256,
                "the wheel of {name} {version} has the SHA-256 hash {}, not the pinned {sha256}, \
                 and was not installed\n\
                 check where pip gets it from; or get the right file and run \
                 `mlkiln toolchain install --from WHEEL`",
                wheel.origin.sha256
            );
            self.unpack(package, &wheel, held)
        })
    }

    /// Calls `install` under the lock, unless a whole install of `origin` is there.
    pub(crate) fn ensure_with(
        &self,
        origin: &Origin,
        install: impl FnOnce(&InstallLock) -> Result<()>,
    ) -> Result<PathBuf> {
        let root = self.root(origin);
        // Without the lock, an error may only mean that another build is replacing the install.
        if matches!(self.state(origin), Ok(State::Whole)) {
            return Ok(root);
        }
        ensure!(
            cfg!(all(target_os = "linux", target_arch = "x86_64")),
            "{} is published for Linux on x86-64 only",
            origin.name
        );
        let held = self.lock(&origin.name, &origin.version)?;
        match self.state(origin)? {
            State::Whole => return Ok(root),
            State::Absent => {}
            State::Altered(damage) => mlkiln_exec::warn(format_args!(
                "the install in {} was altered ({damage}), and is made again; to build with a \
                 toolchain of your own, name its folder in Build.toml's [toolchain]",
                root.display()
            )),
        }
        install(&held)?;
        Ok(root)
    }

    pub(crate) fn root(&self, origin: &Origin) -> PathBuf {
        let mut name = format!("{}-{}-{:.16}", origin.name, origin.version, origin.sha256);
        if let Some(patch) = Package::named(&origin.name).and_then(|package| package.patch) {
            name += &format!("-{}", Digest::of_value("patch", &patch).short());
        }
        self.dir.join(name)
    }

    pub(crate) fn state(&self, origin: &Origin) -> Result<State> {
        let root = self.root(origin);
        Ok(match Manifest::load(&root).filter(|manifest| manifest.origin == *origin) {
            None => State::Absent,
            Some(manifest) => manifest.check(&root)?.map_or(State::Whole, State::Altered),
        })
    }

    fn unpack(&self, package: &Package, wheel: &Wheel, held: &InstallLock) -> Result<()> {
        let selection = Selection::new(&wheel.path, package.root, package.omit)?;
        if let Some(missing) = package.programs.iter().find(|path| !selection.contains(path)) {
            anyhow::bail!("{} has no {}/{missing}", wheel.path.display(), package.root);
        }
        self.write(&wheel.origin, selection.size(), held, |dir, progress| {
            selection.unpack(dir, package.patch, progress)
        })
    }

    /// Makes the install of `origin` from the `size` bytes that `fill` writes into a new folder.
    /// `fill` reports each run of bytes, and returns the BLAKE3 hash of each file.
    pub(crate) fn write(
        &self,
        origin: &Origin,
        size: u64,
        held: &InstallLock,
        fill: impl FnOnce(&Path, &Progress) -> Result<BTreeMap<PathBuf, [u8; 32]>>,
    ) -> Result<()> {
        let Origin { name, version, .. } = origin;
        let root = self.root(origin);
        mlkiln_exec::status("Installing", format_args!("{name} {version} in {}", root.display()));
        mlkiln_cache::ensure_space(&held.scratch, size)?;
        let meter = Meter::new(&format!("{name} {version}"), Some(size));
        let new = held.scratch.join("new");
        let hashes = fill(&new, &|bytes| {
            meter.advance(bytes);
            Ok(mlkiln_exec::check_interrupt()?)
        })?;
        Manifest::create(&new, origin.clone(), &hashes)?;
        held.discard(&root)?;
        Ok(fs::rename(new, root)?)
    }

    /// Waits for the right to install. Every download and every install starts here.
    fn lock(&self, name: &str, version: &str) -> Result<InstallLock> {
        permission::check(name, version)?;
        let dir = self.dir.join(".work").join(format!("{name}-{version}"));
        let lock = dir.with_added_extension("lock");
        let lock = mlkiln_exec::lock_file(&lock, &format!("another install of {name} {version}"))
            .context(
            "cannot install toolchains here; set MLKILN_TOOLCHAIN_DIR to another folder",
        )?;
        if dir.exists() {
            fs::remove_dir_all(&dir)?;
        }
        fs::create_dir(&dir)?;
        Ok(InstallLock { scratch: dir, _lock: lock })
    }

    /// The installs whose folder's name starts with `prefix`.
    fn manifests(&self, prefix: &str) -> Result<Vec<(PathBuf, Manifest)>> {
        if !self.dir.exists() {
            return Ok(Vec::new());
        }
        let mut found = Vec::new();
        for entry in fs::read_dir(&self.dir)? {
            let entry = entry?;
            if entry.file_name().to_string_lossy().starts_with(prefix)
                && let Some(manifest) = Manifest::load(&entry.path())
                && self.root(&manifest.origin) == entry.path()
            {
                found.push((entry.path(), manifest));
            }
        }
        found.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(found)
    }
}

impl InstallLock {
    /// Moves `path`, if it exists, into the scratch folder, so that it vanishes in one step.
    pub fn discard(&self, path: &Path) -> Result<()> {
        if path.symlink_metadata().is_ok() {
            fs::rename(path, self.scratch.join("old"))?;
        }
        Ok(())
    }
}

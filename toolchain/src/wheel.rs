//! A wheel file, known by its name and its hash.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fs_err as fs;
use sha2::{Digest as _, Sha256};

use crate::manifest::Origin;
use crate::package::{PACKAGES, Package, is_version};

pub(crate) struct Wheel {
    pub path: PathBuf,
    pub origin: Origin,
}

impl Wheel {
    /// Hashes the wheel of `package` at `path`.
    pub fn open(package: &Package, path: &Path) -> Result<Wheel> {
        let (name, version) = name_and_version(path)?;
        ensure!(
            name == package.name,
            "{} is a wheel of {name}, not of {}",
            path.display(),
            package.name
        );
        let mut file = fs::File::open(path)?;
        let mut hasher = Sha256::new();
        let mut buffer = vec![0; 1 << 18];
        while let count @ 1.. = file.read(&mut buffer)? {
            hasher.update(&buffer[..count]);
        }
        let origin = Origin { name, version, sha256: hex::encode(hasher.finalize()) };
        Ok(Wheel { path: path.to_owned(), origin })
    }
}

/// The package that the wheel at `path` holds.
pub(crate) fn package_of(path: &Path) -> Result<&'static Package> {
    let (name, _) = name_and_version(path)?;
    Package::named(&name).with_context(|| {
        let known: Vec<_> = PACKAGES.iter().map(|package| package.name).collect();
        format!("{} is a wheel of {name}; mlkiln installs {}", path.display(), known.join(", "))
    })
}

pub(crate) fn name_and_version(path: &Path) -> Result<(String, String)> {
    let parse = || {
        let mut parts = path.file_name()?.to_str()?.strip_suffix(".whl")?.split('-');
        let (name, version) = (parts.next()?, parts.next()?);
        is_version(version).then(|| (name.to_lowercase(), version.to_owned()))
    };
    parse().with_context(|| {
        format!("{} is not named as a wheel is, NAME-VERSION-TAGS.whl", path.display())
    })
}

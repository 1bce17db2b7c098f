//! Where mlkiln keeps things when nobody says, and how it replaces a file.

use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

/// The folder that `variable` names, else `name` in the user's cache folder. A user without a
/// usable home gets a private folder among the temporary files.
pub fn user_dir(variable: &str, name: &str) -> Result<PathBuf> {
    let from_env = |name| std::env::var_os(name).filter(|v| !v.is_empty()).map(PathBuf::from);
    if let Some(chosen) = from_env(variable) {
        return Ok(std::path::absolute(chosen)?);
    }
    let base = from_env("XDG_CACHE_HOME")
        .filter(|path| path.is_absolute())
        .or_else(|| std::env::home_dir().map(|home| home.join(".cache")))
        .map(|base| base.join("mlkiln"))
        .filter(|base| base.is_absolute() && std::fs::create_dir_all(base).is_ok());
    Ok(base.map_or_else(|| private_temp_dir(&std::env::temp_dir()), Ok)?.join(name))
}

/// A lasting folder in `parent` that only this user can enter.
pub fn private_temp_dir(parent: &Path) -> Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let path = std::path::absolute(parent.join(format!("mlkiln-{user}")))?;
    let made = std::fs::DirBuilder::new().mode(0o700).create(&path);
    let found = fs_err::symlink_metadata(&path).map_err(|error| made.err().unwrap_or(error));
    let found = found.with_context(|| format!("cannot create {}", path.display()))?;
    ensure!(
        found.is_dir() && found.uid() == user && found.mode() & 0o077 == 0,
        "{} is not a private folder of this user; remove it, or set TMPDIR",
        path.display()
    );
    Ok(path)
}

/// Replaces `path`, creating its folder, with the file that `create` makes at the unused path that it
/// is given. A reader sees the old file or the new one, and a failure leaves nothing behind.
pub fn replace_file<T>(path: &Path, create: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    let path = std::path::absolute(path)?;
    let folder = path.parent().context("it names no file")?;
    fs_err::create_dir_all(folder)?;
    let aside =
        tempfile::Builder::new().prefix(".mlkiln-").rand_bytes(12).make_in(folder, |_| Ok(()))?;
    let created = create(aside.path())?;
    fs_err::rename(aside.path(), &path)?;
    Ok(created)
}

/// [Replaces](replace_file) `path` with `bytes`.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> Result<()> {
    replace_file(path, |aside| Ok(std::fs::File::create_new(aside)?.write_all(bytes)?))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Writes a file that the user has named. A link, a pipe or a device is written through; a plain
/// file is [replaced](write_atomically).
pub fn write_for_user(path: &Path, bytes: &[u8]) -> Result<()> {
    if path.symlink_metadata().is_ok_and(|found| !found.is_file()) {
        return Ok(fs_err::write(path, bytes)?);
    }
    write_atomically(path, bytes)
}

//! Which project delivered a folder, where several reach one `out/` through links.
//!
//! A manifest cannot tell, since equal builds have equal manifests. A folder belongs to the project
//! that it really lies in. A project that delivers anywhere else says so in
//! `out/.mlkiln/owners/TARGET`, which holds the project's path.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use anyhow::Result;
use mlkiln_plan::{FILE_NAME, OUT};

use super::out_folder::{BOOKKEEPING, OutFolder};

/// Notes that the project of `out` is the last to deliver `target`.
pub fn claim(out: &OutFolder, target: &str) -> Result<()> {
    if !out.path.is_symlink() && !out.path.join(target).is_symlink() {
        release(out, target);
        return Ok(());
    }
    fs_err::create_dir_all(owners(out))?;
    let project = fs_err::canonicalize(&out.project)?;
    Ok(fs_err::write(owners(out).join(target), project.as_os_str().as_bytes())?)
}

/// Forgets who delivered `target`.
pub fn release(out: &OutFolder, target: &str) {
    if std::fs::remove_file(owners(out).join(target)).is_ok() {
        let _ = std::fs::remove_dir(owners(out));
    }
}

/// Whether the project of `out` delivered the folder of `target`. A folder whose project is unknown,
/// or has moved, belongs to a project in whose Build.toml the target `is_defined`.
pub fn is_ours(out: &OutFolder, target: &str, is_defined: bool) -> bool {
    let Ok(folder) = out.path.join(target).canonicalize() else { return false };
    let reaches_folder = |project: &PathBuf| {
        project.join(FILE_NAME).exists()
            && project.join(OUT).join(target).canonicalize().is_ok_and(|found| found == folder)
    };
    let claimant = std::fs::read(owners(out).join(target)).ok();
    let claimant = claimant.map(|path| PathBuf::from(OsString::from_vec(path)));
    let host = || folder.ancestors().nth(2).map(Path::to_owned);
    match claimant.or_else(host).filter(reaches_folder) {
        Some(owner) => out.project.canonicalize().is_ok_and(|project| project == owner),
        None => is_defined,
    }
}

fn owners(out: &OutFolder) -> PathBuf {
    out.path.join(BOOKKEEPING).join("owners")
}

//! The record of what an install held when it was made.
//!
//! It lets an install be checked before each use for the price of one `stat` a file. A file whose
//! stamp moved, as after a restore from a CI cache, is hashed again. So is every file after the
//! first reboot, since a power cut can keep a file's size and times yet lose its bytes.

use std::collections::BTreeMap;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fs_err as fs;
use serde::{Deserialize, Serialize};

/// The manifest's name in its install, which also gives the version of its format.
const FILE: &str = ".manifest-v1";

/// Where an install came from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    /// The package or environment.
    pub name: String,
    /// The version of the package, or of an environment's main package.
    pub version: String,
    /// The SHA-256 of the wheel or of an environment's requirements; for a copy of the user's
    /// install, the digest of that install.
    pub sha256: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub origin: Origin,
    /// The boot during which the files were written, until a later boot has found them whole.
    written_in: Option<String>,
    files: BTreeMap<PathBuf, InstalledFile>,
}

#[derive(Serialize, Deserialize)]
struct InstalledFile {
    stamp: Stamp,
    content: [u8; 32],
}

/// What `stat` tells of a file. While it stays the same, the content is taken to be unchanged.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct Stamp {
    kind: FileType,
    inode: u64,
    size: u64,
    modified: (i64, i64),
    changed: (i64, i64),
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum FileType {
    File,
    Program,
    Link,
}

/// The first difference found between an install and its manifest.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Damage {
    Added(PathBuf),
    Changed(PathBuf),
    Removed(PathBuf),
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Damage::Added(path) => write!(f, "{} was added", path.display()),
            Damage::Changed(path) => write!(f, "{} was changed", path.display()),
            Damage::Removed(path) => write!(f, "{} was removed", path.display()),
        }
    }
}

impl Manifest {
    /// Records what `dir` holds. Files in `hashed` are not read again.
    pub fn create(dir: &Path, origin: Origin, hashed: &BTreeMap<PathBuf, [u8; 32]>) -> Result<()> {
        let mut files = BTreeMap::new();
        for (name, stamp) in scan(dir)? {
            let content = match hashed.get(&name) {
                Some(content) => *content,
                None => hash(&dir.join(&name), stamp.kind)?,
            };
            files.insert(name, InstalledFile { stamp, content });
        }
        Manifest { origin, written_in: Some(boot_id()), files }.save(dir)
    }

    /// The manifest of `dir`, unless it is absent or damaged.
    pub fn load(dir: &Path) -> Option<Manifest> {
        postcard::from_bytes(&fs::read(dir.join(FILE)).ok()?).ok()
    }

    /// The install's size in bytes.
    pub fn size(&self) -> u64 {
        self.files.values().map(|record| record.stamp.size).sum()
    }

    /// Compares `dir` with this record.
    pub fn check(mut self, dir: &Path) -> Result<Option<Damage>> {
        let found = scan(dir)?;
        if let Some(name) = self.files.keys().find(|name| !found.contains_key(*name)) {
            return Ok(Some(Damage::Removed(name.clone())));
        }
        let rebooted = self.written_in.as_ref().is_some_and(|boot| *boot != boot_id());
        let mut outdated = rebooted;
        for (name, stamp) in found {
            let Some(record) = self.files.get_mut(&name) else {
                return Ok(Some(Damage::Added(name)));
            };
            if record.stamp == stamp && !rebooted {
                continue;
            }
            if (record.stamp.kind, record.stamp.size) != (stamp.kind, stamp.size)
                || record.content != hash(&dir.join(&name), stamp.kind)?
            {
                return Ok(Some(Damage::Changed(name)));
            }
            // A file touched just now could change again without moving its stamp.
            if is_settled(&stamp) {
                record.stamp = stamp;
                outdated = true;
            }
        }
        if outdated {
            self.written_in = (!rebooted).then(boot_id);
            // A read-only install stays usable, and is just hashed again next time.
            self.save(dir).ok();
        }
        Ok(None)
    }

    fn save(&self, dir: &Path) -> Result<()> {
        let new = dir.join(format!("{FILE}.{}", std::process::id()));
        fs::write(&new, postcard::to_stdvec(self)?)?;
        Ok(fs::rename(new, dir.join(FILE))?)
    }
}

/// Every file and link below `dir`, but for the manifest and Python's own caches.
fn scan(dir: &Path) -> Result<BTreeMap<PathBuf, Stamp>> {
    let is_ignored = |entry: &walkdir::DirEntry| {
        let name = entry.file_name().as_bytes();
        name == b"__pycache__" || entry.depth() == 1 && name.starts_with(FILE.as_bytes())
    };
    let mut found = BTreeMap::new();
    for entry in walkdir::WalkDir::new(dir).into_iter().filter_entry(|entry| !is_ignored(entry)) {
        let entry = entry?;
        if entry.file_type().is_dir() || entry.depth() == 0 {
            continue;
        }
        let meta = fs::symlink_metadata(entry.path())?;
        let kind = match (meta.is_symlink(), meta.mode() & 0o100 != 0) {
            (true, _) => FileType::Link,
            (false, true) => FileType::Program,
            (false, false) => FileType::File,
        };
        let stamp = Stamp {
            kind,
            inode: meta.ino(),
            size: meta.len(),
            modified: (meta.mtime(), meta.mtime_nsec()),
            changed: (meta.ctime(), meta.ctime_nsec()),
        };
        found.insert(entry.path().strip_prefix(dir)?.to_owned(), stamp);
    }
    Ok(found)
}

fn hash(path: &Path, kind: FileType) -> Result<[u8; 32]> {
    let mut hasher = blake3::Hasher::new();
    if kind == FileType::Link {
        hasher.update(fs::read_link(path)?.as_os_str().as_bytes());
    } else {
        hasher.update_reader(fs::File::open(path)?).context("cannot check an installed file")?;
    }
    Ok(hasher.finalize().into())
}

/// Whether the file last changed long enough ago that a further write must change its times.
fn is_settled(stamp: &Stamp) -> bool {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    u64::try_from(stamp.changed.0).is_ok_and(|changed| changed + 2 < now)
}

fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    fn damage_after(change: impl FnOnce(&Path)) -> Option<Damage> {
        let dir = tempfile::tempdir().unwrap();
        let dir = dir.path();
        fs::write(dir.join("tool"), "one").unwrap();
        let file = std::fs::File::open(dir.join("tool")).unwrap();
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
        let origin = Origin { name: "a".into(), version: "1".into(), sha256: "0".into() };
        Manifest::create(dir, origin, &BTreeMap::new()).unwrap();
        change(dir);
        Manifest::load(dir).unwrap().check(dir).unwrap()
    }

    #[test]
    fn every_kind_of_change_is_damage() {
        let changed = Some(Damage::Changed("tool".into()));
        assert_eq!(damage_after(|dir| fs::write(dir.join("tool"), "two").unwrap()), changed);
        let program = std::fs::Permissions::from_mode(0o755);
        assert_eq!(
            damage_after(|dir| fs::set_permissions(dir.join("tool"), program).unwrap()),
            changed
        );
        assert_eq!(
            damage_after(|dir| fs::remove_file(dir.join("tool")).unwrap()),
            Some(Damage::Removed("tool".into()))
        );
        assert_eq!(
            damage_after(|dir| fs::write(dir.join("libc.so.6"), "").unwrap()),
            Some(Damage::Added("libc.so.6".into()))
        );
    }

    #[test]
    fn the_same_bytes_written_again_are_not_damage() {
        assert_eq!(damage_after(|dir| fs::write(dir.join("tool"), "one").unwrap()), None);
    }
}

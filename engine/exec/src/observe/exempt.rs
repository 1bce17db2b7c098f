//! The files that stay out of every key. docs/observing.md has the same list.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// Where Python keeps what it compiled from the modules beside this folder.
pub(super) const BYTECODE_FOLDER: &str = "__pycache__";

/// Folders that the kernel fills.
const KERNEL: [&str; 3] = ["/proc", "/sys", "/dev"];

/// The settings of the loader and the C library, and the locales.
const SETTINGS: [&str; 16] = [
    "/etc/gai.conf",
    "/etc/group",
    "/etc/host.conf",
    "/etc/hosts",
    "/etc/ld.so.cache",
    "/etc/ld.so.preload",
    "/etc/locale.alias",
    "/etc/localtime",
    "/etc/nsswitch.conf",
    "/etc/passwd",
    "/etc/resolv.conf",
    "/etc/selinux",
    "/usr/lib/locale",
    "/usr/lib64/locale",
    "/usr/share/locale",
    "/usr/share/locale-langpack",
];

/// How the names of the loader's and the C library's files and folders start.
const LIBRARIES: [&str; 12] = [
    "gconv",
    "glibc-hwcaps",
    "ld-linux",
    "ld-musl",
    "libc.so.",
    "libdl.so.",
    "libm.so.",
    "libnss_",
    "libpthread.so.",
    "libresolv.so.",
    "librt.so.",
    "libutil.so.",
];

/// Whether `path` is `folder` or lies in it. Both must be free of `.` and doubled slashes.
pub(super) fn is_within(path: &Path, folder: impl AsRef<Path>) -> bool {
    let rest = path.as_os_str().as_bytes().strip_prefix(folder.as_ref().as_os_str().as_bytes());
    matches!(rest, Some([] | [b'/', ..]))
}

/// Whether the kernel makes up the content of `path`.
pub(super) fn is_kernels(path: &Path) -> bool {
    KERNEL.iter().any(|folder| is_within(path, folder))
}

/// Whether `path` belongs to the loader, the C library or a locale.
pub(super) fn is_c_librarys(path: &Path) -> bool {
    let bytes = path.as_os_str().as_bytes();
    let names = || bytes.split(|&byte| byte == b'/');
    let is_library = |name: &[u8]| LIBRARIES.iter().any(|start| name.starts_with(start.as_bytes()));
    // They lie in /usr/lib/ARCHITECTURE at the deepest; further down are other packages' files.
    let depth = match bytes {
        _ if bytes.starts_with(b"/usr/lib") => 5,
        _ if bytes.starts_with(b"/lib") => 4,
        _ => 0,
    };
    (SETTINGS.iter().any(|file| is_within(path, file)) || names().take(depth).any(is_library))
        && !names().any(|name| name == b"..")
}

/// Whether `path` is a folder of Python's bytecode, or lies directly in one.
pub(super) fn is_bytecode(path: &Path) -> bool {
    let mut names = path.as_os_str().as_bytes().rsplit(|&byte| byte == b'/').take(2);
    names.any(|name| name == BYTECODE_FOLDER.as_bytes())
}

/// The module that `path` is the bytecode of: `a/m.py` for `a/__pycache__/m.cpython-312.pyc`.
pub(super) fn source_of_bytecode(path: &Path) -> Option<PathBuf> {
    let folder = path.parent().filter(|folder| folder.ends_with(BYTECODE_FOLDER))?;
    let (module, _) = path.file_name()?.to_str()?.strip_suffix(".pyc")?.split_once('.')?;
    Some(folder.with_file_name(format!("{module}.py")))
}

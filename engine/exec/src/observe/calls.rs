//! The system calls that are observed, and where their arguments are.

use libc::c_long;

/// Which arguments of a call name a file.
#[derive(Clone, Copy)]
pub(super) struct Name {
    /// The descriptor of the folder that a relative path starts in, if not the working folder.
    pub(super) folder: Option<usize>,
    pub(super) path: usize,
}

/// What a system call does.
#[derive(Clone, Copy)]
pub(super) enum Call {
    /// Opens a file, with the flags in the next argument.
    Open(Name),
    /// Opens a file, with the flags where the next argument points.
    OpenHow(Name),
    /// Writes to a file without reading it.
    Write(Name),
    /// Asks about a file, behind any link.
    Look(Name),
    /// Asks about a file, or about the link itself if this argument has `AT_SYMLINK_NOFOLLOW`.
    LookWithFlags(Name, usize),
    /// Asks about a file or the link itself.
    LookAtLink(Name),
    ReadLink(Name),
    Execute(Name),
    /// Lists the folder whose descriptor is the first argument.
    List,
    /// Makes a folder, link or pipe, unless the name is taken.
    Make(Name),
    Remove(Name),
    Rename(Name, Name),
    HardLink(Name, Name),
    SetGroup,
    NewSession,
    /// Reaches files in a way that cannot be followed.
    Opaque(&'static str),
}

const fn path(path: usize) -> Name {
    Name { folder: None, path }
}

const fn at(folder: usize) -> Name {
    Name { folder: Some(folder), path: folder + 1 }
}

const CALLS: &[(c_long, Call)] = &[
    (libc::SYS_openat, Call::Open(at(0))),
    (libc::SYS_newfstatat, Call::LookWithFlags(at(0), 3)),
    (libc::SYS_statx, Call::LookWithFlags(at(0), 2)),
    (libc::SYS_getdents64, Call::List),
    (libc::SYS_openat2, Call::OpenHow(at(0))),
    (libc::SYS_faccessat, Call::Look(at(0))),
    (libc::SYS_faccessat2, Call::LookWithFlags(at(0), 3)),
    (libc::SYS_chdir, Call::Look(path(0))),
    (libc::SYS_readlinkat, Call::ReadLink(at(0))),
    (libc::SYS_execve, Call::Execute(path(0))),
    (libc::SYS_execveat, Call::Execute(at(0))),
    (libc::SYS_truncate, Call::Write(path(0))),
    (libc::SYS_mkdirat, Call::Make(at(0))),
    (libc::SYS_mknodat, Call::Make(at(0))),
    (libc::SYS_symlinkat, Call::Make(at(1))),
    (libc::SYS_unlinkat, Call::Remove(at(0))),
    (libc::SYS_renameat, Call::Rename(at(0), at(2))),
    (libc::SYS_renameat2, Call::Rename(at(0), at(2))),
    (libc::SYS_linkat, Call::HardLink(at(0), at(2))),
    (libc::SYS_setpgid, Call::SetGroup),
    (libc::SYS_setsid, Call::NewSession),
    (libc::SYS_chroot, Call::Opaque("chroot")),
    (libc::SYS_pivot_root, Call::Opaque("pivot_root")),
    (libc::SYS_mount, Call::Opaque("mount")),
    (libc::SYS_move_mount, Call::Opaque("move_mount")),
    (libc::SYS_setns, Call::Opaque("setns")),
    (libc::SYS_open_by_handle_at, Call::Opaque("open_by_handle_at")),
];

/// The forms without a folder's descriptor, which younger architectures lack.
#[cfg(target_arch = "x86_64")]
const OLDER_CALLS: &[(c_long, Call)] = &[
    (libc::SYS_open, Call::Open(path(0))),
    (libc::SYS_creat, Call::Write(path(0))),
    (libc::SYS_stat, Call::Look(path(0))),
    (libc::SYS_lstat, Call::LookAtLink(path(0))),
    (libc::SYS_access, Call::Look(path(0))),
    (libc::SYS_readlink, Call::ReadLink(path(0))),
    (libc::SYS_getdents, Call::List),
    (libc::SYS_mkdir, Call::Make(path(0))),
    (libc::SYS_mknod, Call::Make(path(0))),
    (libc::SYS_symlink, Call::Make(path(1))),
    (libc::SYS_unlink, Call::Remove(path(0))),
    (libc::SYS_rmdir, Call::Remove(path(0))),
    (libc::SYS_rename, Call::Rename(path(0), path(1))),
    (libc::SYS_link, Call::HardLink(path(0), path(1))),
];
#[cfg(not(target_arch = "x86_64"))]
const OLDER_CALLS: &[(c_long, Call)] = &[];

/// The kernel's `AUDIT_ARCH_` number of the architecture whose calls these are.
#[cfg(target_arch = "x86_64")]
pub(super) const ARCHITECTURE: u32 = 0xC000_003E;
#[cfg(target_arch = "aarch64")]
pub(super) const ARCHITECTURE: u32 = 0xC000_00B7;

/// Every observed call, with its number.
pub(super) fn all() -> impl Iterator<Item = (c_long, Call)> {
    CALLS.iter().chain(OLDER_CALLS).copied()
}

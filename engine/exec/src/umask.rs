//! Jobs see the umask 022, whatever the caller's is, since modes can reach an output (`tar`,
//! `ls -l`) and the umask is in no key. mlkiln's own umask stays, for the files that it delivers.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use anyhow::Result;
use rustix::fs::Mode;

const UMASK: u32 = 0o022;

/// Whether jobs get the right umask by inheriting it. Setting it takes a `fork`, whose cost grows
/// with mlkiln's memory. The system call cannot read the umask without changing it for all threads.
static IS_INHERITED: LazyLock<bool> = LazyLock::new(|| {
    let status = std::fs::read_to_string("/proc/self/status");
    status.is_ok_and(|status| status.contains(&format!("\nUmask:\t{UMASK:04o}\n")))
});

/// Makes `command` start with the jobs' umask.
pub(crate) fn set_for(command: &mut Command) {
    if !*IS_INHERITED {
        let set = || {
            rustix::process::umask(Mode::from_raw_mode(UMASK));
            Ok(())
        };
        // SAFETY: `set` makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(set) };
    }
}

/// Gives all below `folder` the modes that it would have if it had been created with the jobs'
/// umask. `folder` keeps its own mode, and so stays as private as the caller wants.
pub(crate) fn apply_below(folder: &Path) -> Result<()> {
    if *IS_INHERITED {
        return Ok(());
    }
    for entry in walkdir::WalkDir::new(folder).min_depth(1) {
        let entry = entry?;
        if !entry.path_is_symlink() {
            let is_executable = fs_err::metadata(entry.path())?.permissions().mode() & 0o100 != 0;
            let widest = if is_executable { 0o777 } else { 0o666 };
            fs_err::set_permissions(entry.path(), Permissions::from_mode(widest & !UMASK))?;
        }
    }
    Ok(())
}

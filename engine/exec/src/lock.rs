//! Kernel locks on files outside the cache, waited for in a way that Ctrl-C can end.

use std::fs::{File, TryLockError};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};

/// Locks `path`, creating it and its folder, until the file is dropped or the process dies.
/// `holder` ends the line "Waiting for", which is shown if someone else has the lock.
pub fn lock_file(path: &Path, holder: &str) -> Result<File> {
    fs_err::create_dir_all(path.parent().unwrap_or(path))?;
    let file = fs_err::File::options().append(true).create(true).open(path)?.into_file();
    // Whoever shares the folder through its group can then wait for the lock too. This fails for
    // another user's file, which has the mode already.
    file.set_permissions(PermissionsExt::from_mode(0o664)).ok();
    let mut waiting = false;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) => {}
            Err(error) => {
                return Err(error).with_context(|| format!("cannot lock {}", path.display()));
            }
        }
        if !std::mem::replace(&mut waiting, true) {
            crate::status("Waiting", format_args!("for {holder}"));
        }
        crate::check_interrupt()?;
        std::thread::sleep(Duration::from_millis(50));
    }
}

//! The processes that are still there when a command has ended.
//!
//! One that is at work may yet add to an output, so it is waited for, and fails the job if it goes
//! on for too long. One that only sleeps is a daemon, which ends with the job.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use rustix::process::Pid;

use crate::check_interrupt;

/// How long the processes must all be idle to count as daemons.
const IDLE_TIME: Duration = Duration::from_millis(500);

/// How long a process may go on working after its command has ended.
const PATIENCE: Duration = Duration::from_secs(10);

const POLL: Duration = Duration::from_millis(10);

/// A shell that sleeps is waiting to run its next command.
const SHELLS: [&str; 3] = ["sh", "bash", "dash"];

struct Leftover {
    name: String,
    is_at_work: bool,
}

/// Waits until no process in `groups` is at work on the job's folder `work`.
pub(crate) fn wait(groups: impl Fn() -> Vec<Pid>, work: &Path) -> Result<()> {
    let began = Instant::now();
    let mut last_at_work = began;
    loop {
        check_interrupt()?;
        let left = find(&groups(), work);
        match left.iter().find(|process| process.is_at_work) {
            Some(Leftover { name, .. }) if began.elapsed() > PATIENCE => bail!(
                "`{name}` was still at work {} seconds after the command ended, so the outputs may \
                 be incomplete\nend the command with `wait`, or stop that process in it",
                PATIENCE.as_secs()
            ),
            Some(_) => last_at_work = Instant::now(),
            None if left.is_empty() || last_at_work.elapsed() > IDLE_TIME => return Ok(()),
            None => {}
        }
        std::thread::sleep(POLL);
    }
}

/// The live processes in `groups`, but for the guard, which leads the first.
fn find(groups: &[Pid], work: &Path) -> Vec<Leftover> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let ids = entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
    let is_member = |id: &Pid| {
        // SAFETY: the call takes a number. It gives 0 for the kernel's threads, which rustix rejects.
        let group = unsafe { libc::getpgid(id.as_raw_pid()) };
        groups.iter().any(|ours| ours.as_raw_pid() == group) && groups.first() != Some(id)
    };
    ids.filter(is_member).filter_map(|id| examine(id, work)).collect()
}

fn examine(id: Pid, work: &Path) -> Option<Leftover> {
    let folder = PathBuf::from(format!("/proc/{}", id.as_raw_pid()));
    let status = std::fs::read(folder.join("stat")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let (name, state) = status.split_once('(')?.1.rsplit_once(") ")?;
    if state.starts_with(['Z', 'X']) {
        return None;
    }
    // The mode of a descriptor's link says whether it is open for writing.
    let writes_to_work = |descriptor: std::fs::DirEntry| {
        descriptor.metadata().is_ok_and(|link| link.permissions().mode() & 0o200 != 0)
            && descriptor
                .path()
                .read_link()
                .is_ok_and(|file| work.canonicalize().is_ok_and(|work| file.starts_with(work)))
    };
    let is_at_work = state.starts_with(['R', 'D'])
        || SHELLS.contains(&name)
        || folder.join("fd").read_dir().into_iter().flatten().flatten().any(writes_to_work);
    Some(Leftover { name: name.to_owned(), is_at_work })
}

//! The processes that are still there when a command has ended.
//!
//! Any of them may yet add to an output, so they are waited for. One that works on for too long
//! fails the job. Daemons wait for requests that no longer come, and end with the job.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use rustix::process::Pid;

use crate::{check_interrupt, warn};

/// How long daemons must all be idle to count as having nothing left to do.
const IDLE_TIME: Duration = Duration::from_millis(500);

/// How long a process may go on after its command has ended.
const PATIENCE: Duration = Duration::from_secs(10);

const POLL: Duration = Duration::from_millis(10);

/// A shell that sleeps is waiting to run its next command.
const SHELLS: [&str; 3] = ["sh", "bash", "dash"];

struct Leftover {
    name: String,
    state: State,
}

/// In the order of how likely the process is to add to an output.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum State {
    /// The program `sleep`, which does nothing when it wakes.
    Harmless,
    /// Asleep in a session of its own.
    IdleDaemon,
    /// Waiting for a timer, the network or the like, after which it may write.
    Asleep,
    AtWork,
}

/// Waits until no process in `groups` can be expected to change the folder `work` of `node`.
pub(crate) fn wait(groups: impl Fn() -> Vec<Pid>, work: &Path, node: &str) -> Result<()> {
    let began = Instant::now();
    let mut idle_since = began;
    let seconds = PATIENCE.as_secs();
    loop {
        check_interrupt()?;
        let busiest = find(&groups(), work).into_iter().max_by_key(|process| process.state);
        let Some(Leftover { name, state }) = busiest else { return Ok(()) };
        let is_late = began.elapsed() > PATIENCE;
        match state {
            State::Harmless => return Ok(()),
            State::IdleDaemon if idle_since.elapsed() > IDLE_TIME => {
                warn(format_args!(
                    "{node}: the daemon `{name}` was idle when the command ended, and was killed; \
                     wait for it, or stop it, in the command"
                ));
                return Ok(());
            }
            State::IdleDaemon => {}
            State::Asleep if is_late => {
                warn(format_args!(
                    "{node}: `{name}` was still asleep {seconds} seconds after the command ended, \
                     and was killed; end the command with `wait`, or stop that process in it"
                ));
                return Ok(());
            }
            State::AtWork if is_late => bail!(
                "`{name}` was still at work {seconds} seconds after the command ended, so the \
                 outputs may be incomplete\nend the command with `wait`, or stop that process in it"
            ),
            State::Asleep | State::AtWork => idle_since = Instant::now(),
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
    let state = if state.starts_with(['R', 'D'])
        || SHELLS.contains(&name)
        || folder.join("fd").read_dir().into_iter().flatten().flatten().any(writes_to_work)
    {
        State::AtWork
    } else if name == "sleep" {
        State::Harmless
    } else if has_own_session(id) {
        State::IdleDaemon
    } else {
        State::Asleep
    };
    Some(Leftover { name: name.to_owned(), state })
}

fn has_own_session(id: Pid) -> bool {
    // SAFETY: the calls take a number. They give 0 for a session that began outside our container,
    // which rustix rejects.
    unsafe { libc::getsid(id.as_raw_pid()) != libc::getsid(0) }
}

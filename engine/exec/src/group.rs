//! Children that cannot outlive mlkiln.
//!
//! Each child joins a process group led by a guard: a shell that waits on a pipe from mlkiln and
//! kills its group when the pipe closes, which the kernel does even after `kill -9`. The parent
//! death signal would reach only the child, not the `make` and `cc` below it.

use std::io;
use std::io::ErrorKind;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Mutex, MutexGuard, mpsc};
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use rustix::process::{Pid, Signal, kill_process_group};

use crate::{Ending, check_interrupt};

const GUARD: &str = "trap '' INT TERM HUP; read _; kill -s KILL 0";

/// The live groups. It is also held while spawning: a child in the middle of starting holds copies
/// of our open files, which would make a script that we have just written "busy" for the next one.
static GROUPS: Mutex<Vec<Pid>> = Mutex::new(Vec::new());

/// A child and all that it starts. Dropping it kills them.
#[derive(Debug)]
pub struct Group {
    /// The child, for its pipes. Wait for it with [`Group::wait`].
    pub child: Child,
    guard: Guard,
    reaped: bool,
}

#[derive(Debug)]
struct Guard(Child);

/// Starts `command` in a group of its own that dies with mlkiln and on Ctrl-C.
pub fn spawn(command: &mut Command) -> Result<Group> {
    let mut live = groups();
    check_interrupt()?;
    let mut guard = Command::new("/bin/sh");
    guard.args(["-c", GUARD]).env_clear().current_dir("/").process_group(0);
    guard.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    let guard = Guard(guard.spawn().context("cannot start /bin/sh")?);
    live.push(guard.id());
    let child = command.process_group(guard.id().as_raw_pid()).spawn();
    drop(live);
    let program = command.get_program().display();
    let child = child.map_err(|error| match error.kind() {
        // The kernel gives the same error for a missing program and for a missing interpreter.
        ErrorKind::NotFound if Path::new(command.get_program()).is_file() => anyhow!(
            "cannot start {program}: the interpreter that its `#!` line names does not exist
\
             check that line, and that the file's lines do not end as on Windows"
        ),
        _ => anyhow!(error).context(format!("cannot start {program}")),
    })?;
    Ok(Group { child, guard, reaped: false })
}

impl Group {
    /// Waits for the child, killing the group at `deadline`. Gives how it ended, and the largest
    /// resident size in bytes of it or any descendant that it waited for.
    pub fn wait(mut self, deadline: Option<Instant>) -> Result<(Ending, u64)> {
        drop(self.child.stdin.take());
        let (timed_out, waited) = match deadline {
            None => (false, wait_with_peak(&self.child)),
            Some(deadline) => std::thread::scope(|scope| {
                let (done, ended) = mpsc::channel::<()>();
                let id = self.guard.id();
                let timer = scope.spawn(move || {
                    let left = deadline.saturating_duration_since(Instant::now());
                    let late = ended.recv_timeout(left) == Err(mpsc::RecvTimeoutError::Timeout);
                    late && kill_process_group(id, Signal::KILL).is_ok()
                });
                let waited = wait_with_peak(&self.child);
                drop(done);
                (timer.join().unwrap_or(false), waited)
            }),
        };
        let (status, peak) = waited?;
        self.reaped = true;
        check_interrupt()?;
        Ok((if timed_out { Ending::TimedOut } else { Ending::from(status) }, peak))
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if !self.reaped {
            let _ = self.child.kill();
            let _ = self.child.wait();
        }
    }
}

impl Guard {
    fn id(&self) -> Pid {
        Pid::from_child(&self.0)
    }
}

impl Drop for Guard {
    /// The group's id cannot be reused until the guard is reaped, so that comes last.
    fn drop(&mut self) {
        let _ = kill_process_group(self.id(), Signal::KILL);
        groups().retain(|&id| id != self.id());
        let _ = self.0.wait();
    }
}

pub(crate) fn kill_all() {
    for &id in groups().iter() {
        let _ = kill_process_group(id, Signal::KILL);
    }
}

fn groups() -> MutexGuard<'static, Vec<Pid>> {
    GROUPS.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

fn wait_with_peak(child: &Child) -> io::Result<(ExitStatus, u64)> {
    let mut status = 0;
    // SAFETY: all zeroes is a valid `rusage`.
    let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
    // SAFETY: the child is ours and not yet reaped, and both pointers outlive the call.
    while unsafe { libc::wait4(child.id() as libc::pid_t, &mut status, 0, &mut usage) } < 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    Ok((ExitStatus::from_raw(status), usage.ru_maxrss as u64 * 1024))
}

//! Children that cannot outlive mlkiln.
//!
//! Each child joins a process group led by a guard: a shell that waits on a pipe from mlkiln and
//! kills its group when the pipe closes, which the kernel does even after `kill -9`. The parent
//! death signal would reach only the child, not the `make` and `cc` below it. A process
//! that starts a group of its own, as `timeout` does, has that group named to the guard.

use std::io::{self, ErrorKind, PipeWriter, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use parking_lot::Mutex;
use rustix::process::{
    Pid, Signal, kill_process_group, test_kill_process, test_kill_process_group,
};

use crate::{Ending, check_interrupt};

/// Each line that the guard reads lists the further groups to kill.
const GUARD: &str =
    "trap '' INT TERM HUP; while read line; do groups=$line; done; kill -s KILL -- $groups 0";

pub(crate) const NO_THREAD: &str = "cannot start a thread; raise `ulimit -u`, or lower --jobs";

/// The live groups. It is also held while spawning: a child in the middle of starting holds copies
/// of our open files, which would make a script that we have just written "busy" for the next one.
static GROUPS: Mutex<Vec<Arc<Members>>> = Mutex::new(Vec::new());

/// A child and all that it starts. Dropping it kills them.
#[derive(Debug)]
pub struct Group {
    /// The child, for its pipes. Wait for it with [`Group::wait`].
    pub child: Child,
    guard: Guard,
    reaped: bool,
}

/// The shell that leads a group.
#[derive(Debug)]
pub(crate) struct Guard {
    shell: Child,
    members: Arc<Members>,
}

/// The process groups of one child and its descendants.
#[derive(Debug)]
pub(crate) struct Members {
    /// The guard's group, then those that were started from it. Empty once the guard is gone.
    ids: Mutex<Vec<Pid>>,
    to_guard: PipeWriter,
}

/// Starts `command` in a group of its own that dies with mlkiln and on Ctrl-C.
pub fn spawn(command: &mut Command) -> Result<Group> {
    Guard::start()?.spawn(command, Command::spawn)
}

impl Group {
    /// Waits for the child, killing the group at `deadline`. Gives how it ended, and the largest
    /// resident size in bytes of it or any descendant that it waited for.
    pub fn wait(mut self, deadline: Option<Instant>) -> Result<(Ending, u64)> {
        self.wait_for_child(deadline)
    }

    /// Like [`wait`](Self::wait), but the child's descendants live on until the group is dropped.
    pub(crate) fn wait_for_child(&mut self, deadline: Option<Instant>) -> Result<(Ending, u64)> {
        drop(self.child.stdin.take());
        let (timed_out, waited) = match deadline {
            None => (false, wait_with_peak(&self.child)),
            Some(deadline) => std::thread::scope(|scope| {
                let (done, ended) = mpsc::channel::<()>();
                let members = &self.guard.members;
                let timer = std::thread::Builder::new().spawn_scoped(scope, move || {
                    let left = deadline.saturating_duration_since(Instant::now());
                    let late = ended.recv_timeout(left) == Err(mpsc::RecvTimeoutError::Timeout);
                    if late {
                        members.kill();
                    }
                    late
                });
                let timer = timer.context(NO_THREAD)?;
                let waited = wait_with_peak(&self.child);
                drop(done);
                anyhow::Ok((timer.join().unwrap_or(false), waited))
            })?,
        };
        let (status, peak) = waited?;
        self.reaped = true;
        self.guard.members.forget_ended();
        check_interrupt()?;
        Ok((if timed_out { Ending::TimedOut } else { Ending::from(status) }, peak))
    }

    /// The ids of the guard's group, then of those that were started from it.
    pub(crate) fn ids(&self) -> Vec<Pid> {
        self.guard.members.ids.lock().clone()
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
    pub(crate) fn start() -> Result<Self> {
        let mut live = GROUPS.lock();
        let (from_us, to_guard) = io::pipe()?;
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", GUARD]).env_clear().current_dir("/").process_group(0);
        shell.stdin(from_us).stdout(Stdio::null()).stderr(Stdio::null());
        let shell = shell.spawn().context("cannot start /bin/sh")?;
        let ids = Mutex::new(vec![Pid::from_child(&shell)]);
        let members = Arc::new(Members { ids, to_guard });
        live.push(members.clone());
        Ok(Self { shell, members })
    }

    pub(crate) fn members(&self) -> Arc<Members> {
        self.members.clone()
    }

    /// Has `start` start `command` in this guard's group.
    pub(crate) fn spawn(
        self,
        command: &mut Command,
        start: impl FnOnce(&mut Command) -> io::Result<Child>,
    ) -> Result<Group> {
        let child = {
            let _no_other_spawn = GROUPS.lock();
            check_interrupt()?;
            let child = start(command.process_group(self.shell.id() as i32));
            // The child may start a group under its own id, and nobody may be observing that.
            child.inspect(|child| self.members.add(Pid::from_child(child)))
        };
        let program = command.get_program().display();
        let child = child.map_err(|error| match error.kind() {
            // The kernel gives the same error for a missing program and for a missing interpreter.
            ErrorKind::NotFound if Path::new(command.get_program()).is_file() => anyhow!(
                "cannot start {program}: the interpreter that its `#!` line names does not exist\n\
                 check that line, and that the file's lines do not end as on Windows"
            ),
            _ => anyhow!(error).context(format!("cannot start {program}")),
        })?;
        Ok(Group { child, guard: self, reaped: false })
    }
}

impl Drop for Guard {
    /// The group's id cannot be reused until the guard is reaped, so that comes last.
    fn drop(&mut self) {
        self.members.kill();
        self.members.ids.lock().clear();
        GROUPS.lock().retain(|members| !Arc::ptr_eq(members, &self.members));
        let _ = self.shell.wait();
    }
}

impl Members {
    /// Adds the group that the process `leader` is about to start.
    pub(crate) fn add(&self, leader: Pid) {
        let mut ids = self.ids.lock();
        if !ids.is_empty() && !ids.contains(&leader) {
            ids.push(leader);
            self.tell_guard(&ids);
        }
    }

    /// Forgets the groups that have ended, whose ids a stranger's process could get. Says whether
    /// any is left besides the guard's.
    pub(crate) fn forget_ended(&self) -> bool {
        let mut ids = self.ids.lock();
        let before = ids.len();
        ids.retain(|&id| test_kill_process(id).is_ok() || test_kill_process_group(id).is_ok());
        if ids.len() < before {
            self.tell_guard(&ids);
        }
        ids.len() > 1
    }

    pub(crate) fn kill(&self) {
        for &id in self.ids.lock().iter() {
            let _ = kill_process_group(id, Signal::KILL);
        }
    }

    fn tell_guard(&self, ids: &[Pid]) {
        let further = ids.iter().skip(1).map(|id| format!("-{} ", id.as_raw_pid()));
        let line: String = further.chain(["\n".to_owned()]).collect();
        // A guard that has been killed needs to know nothing.
        let _ = (&self.to_guard).write_all(line.as_bytes());
    }
}

pub(crate) fn kill_all() {
    GROUPS.lock().iter().for_each(|members| members.kill());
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

//! Starts a command under the filter, and finds out whether this machine allows that.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;
use std::process::{Child, Command};
use std::sync::{LazyLock, mpsc};

use anyhow::{Context, Result, anyhow, ensure};

use super::calls;
use super::filter::install_filter;
use super::listener::Listener;

/// Starts `command` so that its calls wait for the listener that `hand_over` gets. Another thread
/// must serve that, since already the start makes such calls.
///
/// Until its `execve` is let go on, a child holds the descriptors of the thread that started it. If
/// mlkiln were killed at that moment, a child that held its own listener would wait for ever, and
/// keep every guard's pipe open. Closing it in the child would take a `fork`, whose cost grows with
/// mlkiln's memory. So the thread that starts the child has copies of all descriptors but that one.
pub(crate) fn spawn_observed(
    command: &mut Command,
    hand_over: impl FnOnce(Listener) + Send,
) -> io::Result<Child> {
    let start = || {
        let listener = Listener::new(install_filter(calls::all().map(|(number, _)| number))?);
        let number = listener.as_fd().as_raw_fd() as u32;
        hand_over(listener);
        close_range(number, number, libc::CLOSE_RANGE_UNSHARE)?;
        let child = command.spawn();
        // The kernel would close them only after the thread has been joined.
        close_range(0, u32::MAX, libc::CLOSE_RANGE_UNSHARE).and(child)
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, start)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn close_range(first: u32, last: u32, flags: u32) -> io::Result<()> {
    // SAFETY: each caller names no open descriptor, or has the thread take a table of its own first.
    match unsafe { libc::syscall(libc::SYS_close_range, first, last, flags) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Fails, saying why, if commands cannot be observed on this machine.
pub fn observing_available() -> Result<()> {
    static ANSWER: LazyLock<Result<(), String>> =
        LazyLock::new(|| try_observing().map_err(|error| format!("{error:#}")));
    ANSWER.clone().map_err(|why| anyhow!(why))
}

/// Observes one call of a thread of our own.
fn try_observing() -> Result<()> {
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    ensure!(
        scope.trim() != "3" && (scope.trim() != "2" || rustix::process::geteuid().is_root()),
        "kernel.yama.ptrace_scope forbids reading a child's memory"
    );
    let id = std::process::id().to_string();
    ensure!(
        std::fs::read_link("/proc/self").is_ok_and(|shown| shown == Path::new(&id)),
        "/proc does not show mlkiln's own processes"
    );
    close_range(u32::MAX, u32::MAX, 0).context("close_range fails")?;
    let (sender, receiver) = mpsc::channel();
    std::thread::Builder::new().spawn(move || {
        let _ = sender.send(install_filter([libc::SYS_getppid]));
        let _ = rustix::process::getppid();
    })?;
    Listener::new(receiver.recv()?.context("seccomp gives no listener")?).try_serving()
}

//! Ctrl-C: every child is killed at once, and work in this process stops at its next check.

use std::time::Duration;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::interrupt::{Interrupted, note_interrupt};

/// How long work that never checks, such as a stalled download, may delay the exit. Leaving at any
/// moment is safe; waiting only lets the report be written.
const GRACE: Duration = Duration::from_secs(3);

/// Starts listening for SIGINT, SIGTERM and SIGHUP. A second signal exits at once.
pub fn handle_interrupts() -> std::io::Result<()> {
    // SAFETY: neither disposition runs any code.
    unsafe {
        // Where this is inherited as ignored, the kernel discards how children ended.
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        // Children inherit this, so one that reads the terminal gets an error and is not stopped.
        libc::signal(libc::SIGTTIN, libc::SIG_IGN);
    }
    // `nohup` asks for a hang-up to be ignored.
    let wanted = [SIGINT, SIGTERM].into_iter().chain((!is_ignored(SIGHUP)).then_some(SIGHUP));
    let mut signals = signal_hook::iterator::Signals::new(wanted)?;
    let exit = || std::process::exit(Interrupted::EXIT_STATUS.into());
    std::thread::Builder::new().name("signals".into()).spawn(move || {
        for _ in signals.forever() {
            if note_interrupt() {
                exit();
            }
            crate::group::kill_all();
            // Without a thread for this, a second signal still ends the wait.
            let _ = std::thread::Builder::new().spawn(move || {
                std::thread::sleep(GRACE);
                exit()
            });
        }
    })?;
    Ok(())
}

fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeroes is a valid `sigaction`, and a null new action only reads the old one.
    unsafe {
        let mut old: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut old) == 0
            && old.sa_sigaction == libc::SIG_IGN
    }
}

//! The seccomp filter that hands the observed calls to a listener.

use std::io;
use std::mem::offset_of;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use libc::{BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W, seccomp_data, sock_filter};

use super::calls;

/// Calls from this number on are those of x32, another set of calls under the same architecture.
const FIRST_X32_CALL: u32 = 0x4000_0000;

/// Puts this thread, and all that it starts, under the filter for good. Each observed call then
/// waits for an answer on the descriptor that is returned.
pub(crate) fn install_filter() -> io::Result<OwnedFd> {
    let mut program = program();
    let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    let install = |flags: libc::c_ulong| {
        // Without SPEC_ALLOW, older kernels slow a filtered process down as if it were hostile.
        let flags =
            flags | libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
        // SAFETY: `program` and its instructions outlive the call.
        match unsafe {
            libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program)
        } {
            ..0 => Err(io::Error::last_os_error()),
            // SAFETY: the call returned a new descriptor, which nothing else owns.
            listener => Ok(unsafe { OwnedFd::from_raw_fd(listener as i32) }),
        }
    };
    rustix::thread::set_no_new_privs(true)?;
    // This flag, of Linux 5.19, keeps signals from interrupting a call that is being noted.
    install(libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV).or_else(|_| install(0))
}

/// Runs `start` on a thread that has copies of all our descriptors but `listener`. Whatever `start`
/// opens is closed when it returns.
///
/// Until its `execve` is let go on, a child holds the descriptors of the thread that started it. If
/// mlkiln were killed at that moment, a child that held its own listener would wait for ever, and
/// keep every guard's pipe open. Closing it in the child would take a `fork`, whose cost grows with
/// mlkiln's memory.
pub(crate) fn without_listener<T: Send>(
    listener: RawFd,
    start: impl FnOnce() -> io::Result<T> + Send,
) -> io::Result<T> {
    let close_copies = |first: u32, last: u32| {
        // SAFETY: the thread gets a table of its own first, so no other thread's descriptor closes.
        match unsafe {
            libc::syscall(libc::SYS_close_range, first, last, libc::CLOSE_RANGE_UNSHARE)
        } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, || {
            close_copies(listener as u32, listener as u32)?;
            let started = start();
            // The kernel would close them only after the thread has been joined.
            close_copies(0, u32::MAX).and(started)
        })?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn program() -> Vec<sock_filter> {
    let step = |code: u32, k, jt, jf| sock_filter { code: code as u16, jt, jf, k };
    let load = |offset: usize| step(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0, 0);
    let answer = |action| step(BPF_RET, action, 0, 0);
    let answer_if = |test, value, action| [step(BPF_JMP | test, value, 0, 1), answer(action)];
    let notify = libc::SECCOMP_RET_USER_NOTIF;

    let mut program = vec![
        load(offset_of!(seccomp_data, arch)),
        step(BPF_JMP | BPF_JEQ, calls::ARCHITECTURE, 1, 0),
        answer(notify),
        load(offset_of!(seccomp_data, nr)),
    ];
    program.extend(answer_if(BPF_JGE, FIRST_X32_CALL, notify));
    program.extend(calls::all().flat_map(|(number, _)| answer_if(BPF_JEQ, number as u32, notify)));
    // io_uring opens files without a call. Programs do without it, as they must in a container.
    let missing = libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32;
    program.extend(answer_if(BPF_JEQ, libc::SYS_io_uring_setup as u32, missing));
    program.push(answer(libc::SECCOMP_RET_ALLOW));
    program
}

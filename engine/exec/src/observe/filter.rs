//! The seccomp filter that hands the observed calls to a listener.

use std::io;
use std::mem::offset_of;
use std::os::fd::{FromRawFd, OwnedFd};

use libc::{
    BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W, c_long, seccomp_data, sock_filter,
};

use super::calls;

/// Calls from this number on are those of x32, another set of calls under the same architecture.
const FIRST_X32_CALL: u32 = 0x4000_0000;

/// So few calls are compared one by one.
const SHORT_LIST: usize = 4;

/// Puts this thread, and all that it starts, under a filter for good. Each call with one of these
/// numbers then waits for an answer on the descriptor that is returned.
pub(super) fn install_filter(observed: impl IntoIterator<Item = c_long>) -> io::Result<OwnedFd> {
    let mut program = program(observed);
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

fn program(observed: impl IntoIterator<Item = c_long>) -> Vec<sock_filter> {
    let load = |offset: usize| step(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0, 0);
    let notify = libc::SECCOMP_RET_USER_NOTIF;
    let mut actions: Vec<_> = observed.into_iter().map(|number| (number as u32, notify)).collect();
    // io_uring opens files without a call. Programs do without it, as they must in a container.
    actions.push((libc::SYS_io_uring_setup as u32, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32));
    actions.sort_unstable();

    let mut program = vec![
        load(offset_of!(seccomp_data, arch)),
        step(BPF_JMP | BPF_JEQ, calls::ARCHITECTURE, 1, 0),
        answer(notify),
        load(offset_of!(seccomp_data, nr)),
    ];
    program.extend(answer_if(BPF_JGE, FIRST_X32_CALL, notify));
    program.extend(search(&actions));
    program
}

/// Answers with the action of the call's number, and allows the calls that have none. It halves
/// the sorted list, because the kernel runs a new filter once for every call that it knows.
fn search(actions: &[(u32, u32)]) -> Vec<sock_filter> {
    if actions.len() <= SHORT_LIST {
        let tests = actions.iter().flat_map(|&(number, action)| answer_if(BPF_JEQ, number, action));
        return tests.chain([answer(libc::SECCOMP_RET_ALLOW)]).collect();
    }
    let (low, high) = actions.split_at(actions.len() / 2);
    let low = search(low);
    let skipped = u8::try_from(low.len()).expect("half of the table of calls fits a jump");
    [vec![step(BPF_JMP | BPF_JGE, high[0].0, skipped, 0)], low, search(high)].concat()
}

fn answer_if(test: u32, value: u32, action: u32) -> [sock_filter; 2] {
    [step(BPF_JMP | test, value, 0, 1), answer(action)]
}

fn answer(action: u32) -> sock_filter {
    step(BPF_RET, action, 0, 0)
}

fn step(code: u32, value: u32, skipped_if_true: u8, skipped_if_false: u8) -> sock_filter {
    sock_filter { code: code as u16, k: value, jt: skipped_if_true, jf: skipped_if_false }
}

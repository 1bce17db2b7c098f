//! Receives the calls that the filter stops, notes them, and lets them go on.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Pid;

use super::calls::{self, Call, Name};
use super::trace::Trace;

/// `SECCOMP_IOCTL_NOTIF_SET_FLAGS`, and its flag that hands the processor straight to the listener.
const SET_FLAGS: libc::Ioctl = libc::_IOW::<u64>(b'!' as u32, 4);
const SYNC_WAKE_UP: libc::c_ulong = 1;

/// The smallest page size. Memory is read in pieces that cross no page's end.
const PAGE: u64 = 4096;

/// The receiving end of a filter. Once it is dropped, the observed calls fail.
pub(crate) struct Listener(OwnedFd);

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Listener {
    pub(super) fn new(descriptor: OwnedFd) -> Self {
        // SAFETY: the argument is a plain number. Kernels before 6.6 refuse it, and are slower.
        unsafe { libc::ioctl(descriptor.as_raw_fd(), SET_FLAGS, SYNC_WAKE_UP) };
        Self(descriptor)
    }

    /// Whether every process that was under the filter has ended.
    pub(crate) fn is_deserted(&self) -> bool {
        let mut source = [PollFd::new(self, PollFlags::empty())];
        poll(&mut source, Some(&Timespec::default())).is_ok()
            && source[0].revents().contains(PollFlags::HUP)
    }

    /// Tries each step of serving on the next call, which must be one of mlkiln's own.
    pub(super) fn try_serving(&self) -> Result<()> {
        let request = self.receive()?;
        request
            .read(c"/".as_ptr() as u64, &mut [0])
            .context("a process's memory cannot be read")?;
        request.folder(libc::AT_FDCWD).context("/proc cannot be read")?;
        self.answer(&request, None).context("seccomp cannot let a call go on")
    }

    /// Notes one waiting call in `trace`. `on_group` hears of a process group before it is entered.
    pub(crate) fn serve(&self, trace: &mut Trace, on_group: impl FnOnce(Pid)) -> io::Result<()> {
        // A call is withdrawn when its process gets a signal.
        let is_withdrawn =
            |error: &io::Error| matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EINTR));
        let request = match self.receive() {
            Err(error) if is_withdrawn(&error) => return Ok(()),
            received => received?,
        };
        let noted = request.note(trace, on_group);
        match self.answer(&request, *noted.as_ref().unwrap_or(&None)) {
            Err(error) if is_withdrawn(&error) => return Ok(()),
            answered => answered?,
        }
        // With a bad address or descriptor the call fails too, and so reads nothing.
        if let Err(error) = noted
            && !matches!(error.raw_os_error(), Some(libc::EFAULT | libc::ENOENT))
        {
            trace.give_up(format!("one of its processes could not be observed: {error}"));
        }
        Ok(())
    }

    fn receive(&self) -> io::Result<Request> {
        // SAFETY: all zeroes is a valid `seccomp_notif`, and the kernel demands it.
        let mut request: libc::seccomp_notif = unsafe { std::mem::zeroed() };
        // SAFETY: the request fills the structure that it is given.
        match unsafe {
            libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut request)
        } {
            0 => Ok(Request(request)),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Lets the call go on, or makes it fail with the error number `refusal`.
    fn answer(&self, request: &Request, refusal: Option<i32>) -> io::Result<()> {
        let mut answer = libc::seccomp_notif_resp {
            id: request.0.id,
            val: 0,
            error: -refusal.unwrap_or(0),
            flags: refusal.map_or(libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32, |_| 0),
        };
        // SAFETY: the request reads the structure that it is given.
        while unsafe {
            libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &mut answer)
        } != 0
        {
            let error = io::Error::last_os_error();
            if error.kind() != io::ErrorKind::Interrupted {
                return Err(error);
            }
        }
        Ok(())
    }
}

/// Notes a question about `path`. If the trace has it as missing, that is the answer too, so that a
/// file which appears at this moment is either seen by both the trace and the job, or by neither.
fn look(trace: &mut Trace, path: &Path, follow: bool) -> Option<i32> {
    trace.look(path, follow);
    if !trace.has_as_missing(path) {
        return None;
    }
    let refusal = path.symlink_metadata().err().and_then(|error| error.raw_os_error());
    if refusal.is_none() {
        trace.look(path, follow);
    }
    refusal.filter(|&number| number == libc::ENOENT)
}

/// A call that is waiting.
struct Request(libc::seccomp_notif);

impl Request {
    /// Enters the call in `trace`. Gives the error number that it must fail with, if any.
    fn note(&self, trace: &mut Trace, on_group: impl FnOnce(Pid)) -> io::Result<Option<i32>> {
        let libc::seccomp_data { nr, arch, args, .. } = self.0.data;
        let known = calls::all().find(|&(number, _)| number == libc::c_long::from(nr));
        let Some((_, call)) = known.filter(|_| arch == calls::ARCHITECTURE) else {
            trace.give_up("it ran a 32-bit program, which cannot be observed".to_owned());
            return Ok(None);
        };
        trace.caller = self.0.pid;
        match call {
            Call::Open(name) => return self.open(trace, name, args[name.path + 1] as i32),
            Call::OpenHow(name) => {
                let mut flags = [0; 8];
                self.read(args[name.path + 1], &mut flags)?;
                return self.open(trace, name, u64::from_ne_bytes(flags) as i32);
            }
            Call::Write(name) => trace.write(&self.path(name)?, false),
            Call::Look(name) => return Ok(look(trace, &self.path(name)?, true)),
            Call::LookAtLink(name) => trace.look(&self.path(name)?, false),
            Call::LookWithFlags(name, flags) => {
                // An empty path asks about a file that is open, and so has been noted.
                let path = self.text(args[name.path])?;
                if !path.as_os_str().is_empty() {
                    let follow = args[flags] as i32 & libc::AT_SYMLINK_NOFOLLOW == 0;
                    return Ok(look(trace, &self.absolute(name, path)?, follow));
                }
            }
            Call::ReadLink(name) => trace.read_link(&self.path(name)?),
            Call::Execute(name) => trace.execute(&self.path(name)?),
            Call::List => trace.list(&self.folder(args[0] as i32)?),
            Call::Make(name) => trace.make(&self.path(name)?),
            Call::Remove(name) => trace.remove(&self.path(name)?),
            Call::Rename(from, to) => trace.rename(&self.path(from)?, &self.path(to)?),
            Call::HardLink(from, to) => {
                trace.read(&self.path(from)?);
                trace.make(&self.path(to)?);
            }
            Call::SetGroup | Call::NewSession => {
                let named =
                    if matches!(call, Call::SetGroup) { [args[1], args[0]] } else { [0; 2] };
                let leader = named.into_iter().map(|id| id as i32).find(|&id| id > 0);
                // Only a new group is the job's, and that is named after the process which enters it.
                let entering = Some(named[1] as i32).filter(|&id| id > 0);
                let entering = entering.unwrap_or(self.0.pid as i32);
                if leader.is_none_or(|leader| leader == entering)
                    && self.shares_our_ids()
                    && let Some(group) = Pid::from_raw(entering)
                {
                    on_group(group);
                }
            }
            Call::Opaque(name) => {
                trace.give_up(format!("it called {name}, behind which nothing can be observed"));
            }
        }
        Ok(None)
    }

    fn open(&self, trace: &mut Trace, name: Name, flags: i32) -> io::Result<Option<i32>> {
        let path = self.path(name)?;
        if path.as_os_str() == "/dev/tty" {
            // As for any process without a terminal.
            return Ok(Some(libc::ENXIO));
        }
        let has = |flag| flags & flag == flag;
        let mode = flags & libc::O_ACCMODE;
        if has(libc::O_PATH) || has(libc::O_DIRECTORY) {
            trace.look(&path, !has(libc::O_NOFOLLOW));
        } else if has(libc::O_CREAT | libc::O_EXCL) {
            trace.make(&path);
        } else {
            if mode != libc::O_WRONLY && !has(libc::O_TRUNC) {
                trace.read(&path);
            }
            if has(libc::O_CREAT) || (mode != libc::O_RDONLY && path.exists()) {
                trace.write(&path, has(libc::O_TRUNC));
            }
        }
        Ok(None)
    }

    /// Whether a process id means the same to the caller as to mlkiln.
    fn shares_our_ids(&self) -> bool {
        let namespace = |process: &str| std::fs::read_link(format!("/proc/{process}/ns/pid")).ok();
        namespace(&self.0.pid.to_string()) == namespace("self")
    }

    fn path(&self, name: Name) -> io::Result<PathBuf> {
        self.absolute(name, self.text(self.0.data.args[name.path])?)
    }

    fn absolute(&self, name: Name, path: PathBuf) -> io::Result<PathBuf> {
        if path.is_absolute() {
            return Ok(path);
        }
        let descriptor = name.folder.map_or(libc::AT_FDCWD, |index| self.0.data.args[index] as i32);
        let folder = self.folder(descriptor)?;
        Ok(if path.as_os_str().is_empty() { folder } else { folder.join(path) })
    }

    /// The path of one of the caller's descriptors.
    fn folder(&self, descriptor: i32) -> io::Result<PathBuf> {
        let link = match descriptor {
            libc::AT_FDCWD => format!("/proc/{}/cwd", self.0.pid),
            _ => format!("/proc/{}/fd/{descriptor}", self.0.pid),
        };
        // The link to a pipe or socket holds no path.
        Ok(Path::new("/proc").join(std::fs::read_link(link)?))
    }

    /// The string at `address` in the caller's memory.
    fn text(&self, mut address: u64) -> io::Result<PathBuf> {
        let mut text = Vec::new();
        let mut piece = [0; 256];
        while text.len() < libc::PATH_MAX as usize {
            let length = piece.len().min((PAGE - address % PAGE) as usize);
            self.read(address, &mut piece[..length])?;
            let end = memchr::memchr(0, &piece[..length]);
            text.extend_from_slice(&piece[..end.unwrap_or(length)]);
            if end.is_some() {
                break;
            }
            address += length as u64;
        }
        Ok(OsString::from_vec(text).into())
    }

    fn read(&self, address: u64, bytes: &mut [u8]) -> io::Result<()> {
        let ours = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        let theirs = libc::iovec { iov_base: address as *mut _, iov_len: bytes.len() };
        // SAFETY: `ours` is `bytes`, and the kernel checks the other process's address.
        match unsafe { libc::process_vm_readv(self.0.pid as i32, &ours, 1, &theirs, 1, 0) } {
            ..0 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    }
}

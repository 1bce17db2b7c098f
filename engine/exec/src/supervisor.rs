//! Sees one command through: starts it, copies what it prints to the log, and notes its calls.
//!
//! Landlock binds a thread and all that it starts. So each command is started and
//! waited for by a thread of its own, while the caller's thread stays free and serves it.

use std::fs::File;
use std::io::{self, PipeReader, Read};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::{Arc, Weak, mpsc};
use std::time::Instant;

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::group::{Guard, Members, NO_THREAD};
use crate::observe::{Listener, Trace, spawn_observed};
use crate::sandbox::Sandbox;
use crate::secrets::Masker;
use crate::{Ending, console, leftovers, log};

/// How often the process groups that have ended are forgotten, before their ids can be used again.
const TICK: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// The circumstances of a job's commands.
pub(crate) struct Supervisor<'a> {
    /// The folder that holds the outputs.
    pub(crate) work: &'a Path,
    /// The id of the node that the commands belong to.
    pub(crate) node: &'a str,
    pub(crate) log: &'a File,
    pub(crate) masker: Masker,
    pub(crate) deadline: Option<Instant>,
    pub(crate) sandbox: Option<Sandbox>,
    /// Takes the files that the commands use, if they are observed.
    pub(crate) trace: Option<Trace>,
}

impl Supervisor<'_> {
    /// Runs `command` and all that it starts to their end. Gives how it ended, and its peak memory.
    pub(crate) fn run(&mut self, mut command: Command) -> Result<(Ending, u64)> {
        let (printed, output) = io::pipe()?;
        rustix::io::ioctl_fionbio(&printed, true)?;
        command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
        let (ended, running) = io::pipe()?;
        let guard = Guard::start()?;
        let members = guard.members();
        let (sender, receiver) = mpsc::channel();
        let sender = self.trace.is_some().then_some(sender);
        let sandbox = self.sandbox.clone();
        let &mut Self { work, node, deadline, .. } = self;
        let see_through = move || {
            let _running = running;
            sandbox.as_ref().map(Sandbox::confine_this_thread).transpose()?;
            // Only the serving thread keeps the listener open, so no call waits once it has failed.
            let mut served = Weak::new();
            let mut group = guard.spawn(&mut command, |command| match sender {
                None => command.spawn(),
                Some(sender) => spawn_observed(command, |listener| {
                    let listener = Arc::new(listener);
                    served = Arc::downgrade(&listener);
                    let _ = sender.send(listener);
                }),
            })?;
            let (ending, peak) = group.wait_for_child(deadline)?;
            let is_none_left = served.upgrade().is_some_and(|listener| listener.is_deserted());
            if ending.is_success() && !is_none_left {
                leftovers::wait(|| group.ids(), work, node)?;
            }
            Ok((ending, peak))
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, see_through);
            let thread = thread.context(NO_THREAD)?;
            let listener = receiver.recv().ok();
            let served = self.serve(&ended, &printed, listener, &members);
            if served.is_err() {
                members.kill();
            }
            let result = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            served.and(result)
        })
    }

    /// Serves the command until the pipe `ended` closes.
    fn serve(
        &mut self,
        ended: &PipeReader,
        printed: &PipeReader,
        listener: Option<Arc<Listener>>,
        members: &Members,
    ) -> Result<()> {
        let mut buffer = vec![0; 1 << 16];
        let sources = [ended.as_fd(), printed.as_fd()].into_iter();
        let sources = sources.chain(listener.as_deref().map(Listener::as_fd));
        let mut sources: Vec<_> =
            sources.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN)).collect();
        let mut has_groups = false;
        loop {
            match poll(&mut sources, has_groups.then_some(&TICK)) {
                Err(rustix::io::Errno::INTR) => continue,
                polled => polled?,
            };
            has_groups = has_groups && members.forget_ended();
            let events = [0, 1, 2].map(|index| sources.get(index).map(PollFd::revents));
            let [of_ending, of_printing, of_calls] =
                events.map(|events| events.unwrap_or(PollFlags::empty()));
            if of_calls.contains(PollFlags::HUP) {
                // No process is left to make a call, and `poll` would say so again at once.
                sources.pop();
            } else if let (Some(listener), Some(trace)) = (&listener, &mut self.trace)
                && of_calls.contains(PollFlags::IN)
            {
                let on_group = |group| {
                    members.add(group);
                    has_groups = true;
                };
                listener.serve(trace, on_group).context("cannot observe the command")?;
            }
            if of_printing.contains(PollFlags::IN) {
                self.copy_to_log(printed, &mut buffer)?;
            }
            if !of_ending.is_empty() {
                break;
            }
        }
        // Only what is in the pipe now: a process that got away could write for ever.
        let mut left = rustix::io::ioctl_fionread(printed)? as usize;
        while left > 0 {
            left = left.saturating_sub(self.copy_to_log(printed, &mut buffer)?.max(1));
        }
        self.record(&[])
    }

    /// Masks the next `bytes` that were printed, for the log and the console. No bytes end them.
    fn record(&mut self, bytes: &[u8]) -> Result<()> {
        let masked = self.masker.mask(bytes);
        console::printed(self.node, &masked);
        log::append(self.log, &masked).context("cannot write the log")
    }

    fn copy_to_log(&mut self, mut printed: &PipeReader, buffer: &mut [u8]) -> Result<usize> {
        let length = match printed.read(buffer) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
            read => read?,
        };
        if length > 0 {
            self.record(&buffer[..length])?;
        }
        Ok(length)
    }
}

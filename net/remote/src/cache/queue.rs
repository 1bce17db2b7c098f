//! Uploads that wait for a thread, and the wait for them at the end of a build.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use mlkiln_exec::Meter;
use parking_lot::{Condvar, Mutex};

use crate::workers::TRANSFERS;

type Upload = Box<dyn FnOnce() -> Result<()> + Send>;

#[derive(Clone, Default)]
pub struct Queue {
    state: Arc<Mutex<State>>,
    thread_ended: Arc<Condvar>,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Upload>,
    threads: usize,
    first_error: Option<anyhow::Error>,
}

impl Queue {
    pub fn push(&self, upload: impl FnOnce() -> Result<()> + Send + 'static) {
        let mut state = self.state.lock();
        state.waiting.push_back(Box::new(upload));
        if state.threads < TRANSFERS {
            let queue = self.clone();
            state.threads +=
                usize::from(std::thread::Builder::new().spawn(move || queue.work()).is_ok());
        }
    }

    /// Waits for every upload, showing how `sent` grows if that takes a while.
    pub fn drain(&self, remote: &str, sent: &AtomicU64) -> Result<()> {
        let mut state = self.state.lock();
        // Under a limit on processes, no thread may have started.
        let is_unattended = state.threads == 0;
        state.threads += usize::from(is_unattended);
        drop(state);
        if is_unattended {
            self.work();
        }
        let mut state = self.state.lock();
        let mut meter = None;
        let mut shown = 0;
        while state.threads > 0 {
            mlkiln_exec::check_interrupt()?;
            if self.thread_ended.wait_for(&mut state, Duration::from_millis(250)).timed_out() {
                let now = sent.load(Relaxed);
                let meter = meter.get_or_insert_with(|| Meter::new(&format!("to {remote}"), None));
                meter.advance(now - std::mem::replace(&mut shown, now));
            }
        }
        state.first_error.take().map_or(Ok(()), Err)
    }

    fn work(&self) {
        let mut state = self.state.lock();
        while let Some(upload) = state.waiting.pop_front() {
            drop(state);
            let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(upload));
            state = self.state.lock();
            if let Err(error) =
                result.unwrap_or_else(|_| Err(anyhow::anyhow!("an upload panicked")))
            {
                state.first_error.get_or_insert(error);
            }
        }
        state.threads -= 1;
        self.thread_ended.notify_all();
    }
}

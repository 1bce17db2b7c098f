//! Threads for transfers, and the buffers that bound their memory.

use std::ops::{Deref, DerefMut};

use anyhow::Result;
use parking_lot::{Condvar, Mutex};

/// Transfers that run at once.
pub const TRANSFERS: usize = 8;

/// Runs `work` on `count` threads, this one among them, and gives the first error.
pub fn on_threads(count: usize, work: impl Fn() -> Result<()> + Sync) -> Result<()> {
    std::thread::scope(|scope| {
        // Fewer threads only make the transfers slower.
        let start = |_| std::thread::Builder::new().spawn_scoped(scope, &work).ok();
        let others: Vec<_> = (1..count).map_while(start).collect();
        let join = |thread: std::thread::ScopedJoinHandle<'_, _>| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        others.into_iter().fold(work(), |first, thread| first.and(join(thread)))
    })
}

/// Calls `work` on each item, [`TRANSFERS`] at a time.
pub fn for_each<T: Sync>(items: &[T], work: impl Fn(&T) -> Result<()> + Sync) -> Result<()> {
    let rest = Mutex::new(items.iter());
    let next = || rest.lock().next();
    on_threads(items.len().min(TRANSFERS), || std::iter::from_fn(next).try_for_each(&work))
}

/// A fixed number of buffers. A transfer holds one, so they limit connections as well as memory.
pub struct Buffers {
    free: Mutex<Vec<Vec<u8>>>,
    returned: Condvar,
}

pub struct Buffer<'a> {
    bytes: Vec<u8>,
    pool: &'a Buffers,
}

impl Buffers {
    pub fn new() -> Self {
        Self { free: Mutex::new(vec![Vec::new(); TRANSFERS]), returned: Condvar::new() }
    }

    /// Waits for an empty buffer.
    pub fn take(&self) -> Buffer<'_> {
        let mut free = self.free.lock();
        self.returned.wait_while(&mut free, |free| free.is_empty());
        let mut bytes = free.pop().unwrap_or_default();
        bytes.clear();
        Buffer { bytes, pool: self }
    }
}

impl Drop for Buffer<'_> {
    fn drop(&mut self) {
        self.pool.free.lock().push(std::mem::take(&mut self.bytes));
        self.pool.returned.notify_one();
    }
}

impl Deref for Buffer<'_> {
    type Target = Vec<u8>;

    fn deref(&self) -> &Vec<u8> {
        &self.bytes
    }
}

impl DerefMut for Buffer<'_> {
    fn deref_mut(&mut self) -> &mut Vec<u8> {
        &mut self.bytes
    }
}

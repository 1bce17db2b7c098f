//! The threads that hash and parse in parallel.

use std::num::NonZeroUsize;
use std::sync::mpsc::channel;

use anyhow::{Context, Result};
use rayon::{ThreadBuilder, ThreadPoolBuilder};

/// Starts rayon's pool, which would panic on its first use if it could not have all its threads.
///
/// Under a limit on processes the pool keeps one thread, and leaves the rest to commands.
pub fn start_pool() -> Result<()> {
    let start_one = || {
        let (hand_over, work) = channel::<ThreadBuilder>();
        let thread = std::thread::Builder::new().spawn(move || work.recv().map(ThreadBuilder::run));
        thread.map(|_| hand_over)
    };
    let first = start_one().context("cannot start a thread; raise the limit on processes")?;
    let wanted = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let mut threads =
        (1..wanted).map(|_| start_one()).collect::<Result<Vec<_>, _>>().unwrap_or_default();
    threads.push(first);
    let pool = ThreadPoolBuilder::new().num_threads(threads.len()).spawn_handler(|work| {
        threads[work.index()].send(work).map_err(|_| std::io::ErrorKind::BrokenPipe.into())
    });
    Ok(pool.build_global()?)
}

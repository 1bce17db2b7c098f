//! Writing a large file on a second thread, while the first makes what comes next.

use std::io::{self, Write};
use std::sync::mpsc::{Receiver, SyncSender, channel, sync_channel};

use anyhow::Result;

/// The most bytes that are handed over at once.
const LARGEST_CHUNK: usize = 256 << 10;

/// Hands each chunk to the writing thread, in a buffer that comes back to be used again.
struct Relay {
    full: SyncSender<Vec<u8>>,
    empty: Receiver<Vec<u8>>,
}

impl Write for Relay {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut chunk = self.empty.try_recv().unwrap_or_default();
        let bytes = &bytes[..bytes.len().min(LARGEST_CHUNK)];
        bytes.clone_into(&mut chunk);
        self.full.send(chunk).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Runs `produce` with a writer whose bytes another thread passes to `sink`, which may fall behind
/// by so many `chunks`. An error of `sink` takes the place of the one that it causes in `produce`.
pub fn write_behind<T>(
    mut sink: impl Write + Send,
    chunks: usize,
    produce: impl FnOnce(&mut dyn Write) -> Result<T>,
) -> Result<T> {
    let (full, to_write) = sync_channel::<Vec<u8>>(chunks);
    let (written, empty) = channel();
    std::thread::scope(|scope| {
        let writer = std::thread::Builder::new().spawn_scoped(scope, move || {
            for chunk in to_write {
                sink.write_all(&chunk)?;
                // The producer may have finished.
                let _ = written.send(chunk);
            }
            sink.flush()
        })?;
        let mut relay = Relay { full, empty };
        let produced = produce(&mut relay);
        drop(relay);
        writer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        produced
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count(sink: &mut dyn Write) -> Result<()> {
        Ok((0..=255).try_for_each(|number| sink.write_all(&[number; 3]))?)
    }

    #[test]
    fn all_bytes_arrive_in_order() {
        let bytes: Vec<u8> = (0..7 * LARGEST_CHUNK / 2).map(|at| (at % 251) as u8).collect();
        let mut copy = Vec::new();
        write_behind(&mut copy, 1, |relay| Ok(relay.write_all(&bytes)?)).unwrap();
        assert_eq!(copy, bytes);
    }

    #[test]
    fn a_sink_that_fails_gives_its_own_error_even_at_the_last_byte() {
        for room in [10, 3 * 256 - 1] {
            let error = write_behind(&mut vec![0; room][..], 8, count).unwrap_err();
            assert_eq!(error.downcast::<io::Error>().unwrap().kind(), io::ErrorKind::WriteZero);
        }
    }
}

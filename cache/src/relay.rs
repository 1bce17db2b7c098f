//! Writing a large file on a second thread, while the first reads and hashes what comes next.

use std::io::{self, Write};
use std::sync::mpsc::{Receiver, SyncSender, channel, sync_channel};

use anyhow::Result;

/// How many chunks may wait to be written. Few enough stay in the processor's cache.
const CHUNKS_IN_FLIGHT: usize = 8;

/// Hands each chunk to the writing thread, in a buffer that comes back to be used again.
struct Relay {
    full: SyncSender<Vec<u8>>,
    empty: Receiver<Vec<u8>>,
}

impl Write for Relay {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut chunk = self.empty.try_recv().unwrap_or_default();
        bytes.clone_into(&mut chunk);
        self.full.send(chunk).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Runs `produce` with a writer whose bytes another thread passes to `sink`. An error of `sink` takes
/// the place of the one that it causes in `produce`.
pub(crate) fn write_behind<T>(
    mut sink: impl Write + Send,
    produce: impl FnOnce(&mut dyn Write) -> Result<T>,
) -> Result<T> {
    let (full, to_write) = sync_channel::<Vec<u8>>(CHUNKS_IN_FLIGHT);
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
        writer.join().expect("writing does not panic")?;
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
        let mut bytes = Vec::new();
        write_behind(&mut bytes, count).unwrap();
        assert_eq!(bytes, (0..=255).flat_map(|number| [number; 3]).collect::<Vec<u8>>());
    }

    #[test]
    fn a_sink_that_fails_gives_its_own_error_even_at_the_last_byte() {
        for room in [10, 3 * 256 - 1] {
            let error = write_behind(&mut vec![0; room][..], count).unwrap_err();
            assert_eq!(error.downcast::<io::Error>().unwrap().kind(), io::ErrorKind::WriteZero);
        }
    }
}

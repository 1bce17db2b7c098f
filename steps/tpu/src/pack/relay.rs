//! Writes on a second thread, so that a section is hashed and stored while its next bytes are made.

use std::io::{self, Write};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread;

use anyhow::Result;

/// The most bytes that are handed over at once.
const LARGEST_CHUNK: usize = 128 << 10;
/// How many chunks may wait. They keep the second thread busy while the first reads a whole matrix.
const WAITING_CHUNKS: usize = 256;

/// Calls `produce` with a writer whose bytes another thread passes on to `sink`.
pub(super) fn relayed(
    sink: &mut (impl Write + Send),
    produce: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    let (sender, chunks) = sync_channel::<Vec<u8>>(WAITING_CHUNKS);
    thread::scope(|scope| {
        let consumer =
            scope.spawn(|| chunks.into_iter().try_for_each(|chunk| sink.write_all(&chunk)));
        let produced = produce(&mut Relay(sender));
        // If the sink has failed, that is why the producer has.
        consumer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        produced
    })
}

struct Relay(SyncSender<Vec<u8>>);

impl Write for Relay {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(LARGEST_CHUNK)];
        self.0.send(chunk.to_vec()).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_bytes_arrive_in_order_and_a_full_sink_gives_its_own_error() {
        let bytes: Vec<u8> = (0..3 * LARGEST_CHUNK).map(|at| (at % 251) as u8).collect();
        let mut copy = Vec::new();
        relayed(&mut copy, |relay| Ok(relay.write_all(&bytes)?)).unwrap();
        assert_eq!(copy, bytes);

        let error = relayed(&mut &mut [0; 8][..], |relay| {
            loop {
                relay.write_all(&bytes)?;
            }
        });
        assert_eq!(
            error.unwrap_err().downcast::<io::Error>().unwrap().kind(),
            io::ErrorKind::WriteZero
        );
    }
}

//! Replaces a string in a tool's files as they are installed.

use std::io::{self, Read};

use memchr::memmem;
use serde::Serialize;

/// How many bytes are read at a time.
const BUFFER_SIZE: usize = 1 << 18;

/// A string that is replaced wherever a tool's files hold it.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Patch {
    old: &'static str,
    new: &'static str,
}

impl Patch {
    /// The two strings must be of one length, so that nothing moves within a program.
    pub(crate) const fn new(old: &'static str, new: &'static str) -> Self {
        assert!(!old.is_empty() && old.len() == new.len());
        Self { old, new }
    }
}

/// Passes all that `reader` holds to `write`, with `patch` applied.
pub(crate) fn copy_patched(
    mut reader: impl Read,
    patch: Option<Patch>,
    mut write: impl FnMut(&[u8]) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let mut buffer = Vec::with_capacity(BUFFER_SIZE);
    loop {
        let is_last = fill(&mut reader, &mut buffer)? == 0;
        let mut finished = buffer.len();
        if let Some(Patch { old, new }) = patch {
            let places: Vec<_> = memmem::find_iter(&buffer, old).collect();
            for place in places {
                buffer[place..][..new.len()].copy_from_slice(new.as_bytes());
            }
            if !is_last {
                // The last bytes may be the start of the string, so they wait for the next read.
                finished = finished.saturating_sub(old.len() - 1);
            }
        }
        write(buffer.drain(..finished).as_slice())?;
        if is_last {
            return Ok(());
        }
    }
}

/// Reads until `buffer` holds [`BUFFER_SIZE`] bytes or `reader` ends, and says how many it added.
fn fill(reader: impl Read, buffer: &mut Vec<u8>) -> io::Result<usize> {
    reader.take((BUFFER_SIZE - buffer.len()) as u64).read_to_end(buffer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_string_is_replaced_wherever_a_read_ends() {
        for before in (0..2).chain(BUFFER_SIZE - 9..BUFFER_SIZE + 2) {
            let text = " ".repeat(before) + "/old/old/ol";
            let mut copy = Vec::new();
            let patch = Some(Patch::new("/old", "-new"));
            copy_patched(text.as_bytes(), patch, |bytes| {
                copy.extend_from_slice(bytes);
                Ok(())
            })
            .unwrap();
            assert!(copy == text.replace("/old", "-new").as_bytes(), "after {before} bytes");
        }
    }
}

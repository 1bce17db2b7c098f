//! The coefficient section of a stored bmodel, read from front to back.

use std::io::{self, Read};

use anyhow::{Context, Result, ensure};
use mlkiln_cache::{Content, Store};

use crate::bmodel;
use crate::pack::layout::Layout;

/// A reader of the weights of one piece.
pub(super) struct Section {
    /// The blobs that the section lies in, from the place that has been reached.
    blobs: Box<dyn Read>,
    /// The offset in the section that has been reached.
    offset: u64,
}

impl Section {
    /// Opens the weights of the piece in `content`, whose tensors must lie where `layout` has them.
    pub fn open(store: &Store, content: &Content, layout: &Layout) -> Result<Self> {
        let bmodel = bmodel::load(store, content)?;
        let stages = bmodel.root().tables("net").iter().flat_map(|net| net.tables("parameter"));
        let weights = stages.flat_map(|stage| stage.tables("coeff_mem")).next();
        let weights = weights.context("it has no weights")?;
        let span = *weights.binary("binary_coeff").context("it has no weights")?;
        let places: Vec<_> =
            weights.tables("location").iter().map(|at| at.number("offset")).collect();
        ensure!(
            span.size == layout.size
                && layout.slots.iter().all(|slot| places.contains(&slot.offset)),
            "the compiler has laid them out otherwise than for other weights of their shape"
        );

        let start = bmodel.offset(span);
        let mut wanted = Vec::new();
        let mut end = 0;
        for &blob in &content.sections {
            ensure!(start <= end || start >= end + blob.size, "its weights start inside a blob");
            if (start..start + span.size).contains(&end) {
                wanted.push(blob);
            }
            end += blob.size;
        }
        store.prefetch(wanted.iter().copied())?;
        let mut blobs: Box<dyn Read> = Box::new(io::empty());
        for blob in wanted.into_iter().rev() {
            blobs = Box::new(store.reader(blob)?.chain(blobs));
        }
        Ok(Self { blobs, offset: 0 })
    }

    /// So many bytes from `offset` on, which must not lie before the end of the last read.
    pub fn read(&mut self, offset: u64, size: usize) -> Result<Vec<u8>> {
        let gap = offset.checked_sub(self.offset).context("its weights overlap")?;
        io::copy(&mut self.blobs.by_ref().take(gap), &mut io::sink())?;
        let mut bytes = vec![0; size];
        self.blobs.read_exact(&mut bytes)?;
        self.offset = offset + size as u64;
        Ok(bytes)
    }

    /// Reads the rest, since a blob is checked against its digest only at its end.
    pub fn finish(mut self) -> Result<()> {
        io::copy(&mut self.blobs, &mut io::sink())?;
        Ok(())
    }
}

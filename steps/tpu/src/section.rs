//! A binary section of a bmodel in the store, and how a section of weights is divided into blobs.
//!
//! The division depends only on the bmodel's list of tensors. So a tensor is the same blob whether it
//! was linked or compiled, and whichever lengths, nets and chips hold it.

use std::io::{self, Write};

use anyhow::Result;
use mlkiln_bmodel::{Table, padding};
use mlkiln_cache::{Blob, BlobWriter, Content, Store};

/// A smaller tensor, such as a norm, shares a blob with the next. A blob of its own would cost more
/// as a file and a request than its bytes do.
const SMALLEST_TENSOR_ALONE: u64 = 32 << 10;

/// The compiler's name for a table that values are looked up in.
const LOOKUP_TABLE: &str = "tpu.Gather.source";

/// A binary section in the store.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Section {
    /// The bytes in order, padded to a page; none if there are no bytes.
    pub blobs: Vec<Blob>,
    /// The length in bytes, without the padding.
    pub size: u64,
}

impl Section {
    /// The section with its padding, as a file that the store can read.
    pub fn content(&self) -> Content {
        Content::new(self.blobs.clone())
    }
}

/// One tensor in a section of weights.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Location {
    pub offset: u64,
    /// The length in bytes, padded to a page.
    pub size: u64,
    /// The operation that takes it and the operand that it is, such as `tpu.RMSNorm.gamma`.
    pub role: String,
}

impl Location {
    /// The tensors that a stage's `coeff_mem` lists, in ascending order.
    pub fn all<B>(weights: &Table<B>) -> Vec<Self> {
        let location = |entry: &Table<B>| Self {
            offset: entry.number("offset"),
            size: entry.number("size"),
            role: entry.text("name"),
        };
        let mut all: Vec<_> = weights.tables("location").iter().map(location).collect();
        all.sort_unstable();
        all.dedup_by_key(|location| (location.offset, location.size));
        all
    }

    /// Whether values are looked up in it, as in an embedding or a rotary table.
    pub fn is_lookup_table(&self) -> bool {
        self.role == LOOKUP_TABLE
    }
}

/// The offsets at which one blob of a section ends and the next starts. A look-up table is always a
/// blob of its own, because the rotary tables differ between lengths and are the same in all layers.
pub(crate) fn blob_boundaries(locations: &[Location]) -> Vec<u64> {
    let is_boundary = |[before, after]: &&[Location; 2]| {
        before.size >= SMALLEST_TENSOR_ALONE || before.is_lookup_table() || after.is_lookup_table()
    };
    locations.array_windows().filter(is_boundary).map(|[_, after]| after.offset).collect()
}

/// Stores a section, or the part of it that starts at one of its boundaries.
pub(crate) struct SectionWriter<'a> {
    store: &'a Store,
    boundaries: &'a [u64],
    /// The offset in the section of the next byte.
    offset: u64,
    open: Option<BlobWriter>,
    finished: Vec<Blob>,
}

impl<'a> SectionWriter<'a> {
    /// A writer of the bytes from `offset` on. `boundaries` are those of the whole section.
    pub fn new(store: &'a Store, boundaries: &'a [u64], offset: u64) -> Self {
        Self { store, boundaries, offset, open: None, finished: Vec::new() }
    }

    /// Pads what was written to a page, and gives its blobs.
    pub fn finish(mut self) -> Result<Vec<Blob>> {
        if let Some(mut last) = self.open.take() {
            last.write_all(padding(self.offset))?;
            self.finished.push(last.finish()?);
        }
        Ok(self.finished)
    }

    fn write_to_boundary(&mut self, bytes: &[u8]) -> Result<usize> {
        let next = self.boundaries.partition_point(|&boundary| boundary <= self.offset);
        let room = self.boundaries.get(next).map_or(u64::MAX, |boundary| boundary - self.offset);
        let count = room.min(bytes.len() as u64);
        let mut blob = self.open.take().map_or_else(|| self.store.writer(), Ok)?;
        blob.write_all(&bytes[..count as usize])?;
        self.offset += count;
        if count == room {
            self.finished.push(blob.finish()?);
        } else {
            self.open = Some(blob);
        }
        Ok(count as usize)
    }
}

impl Write for SectionWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // An error of the disk keeps its kind, by which a full disk is explained.
        self.write_to_boundary(bytes).map_err(|error| {
            let cause = error.chain().find_map(|cause| cause.downcast_ref::<io::Error>());
            io::Error::new(cause.map_or(io::ErrorKind::Other, io::Error::kind), error)
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_tensors_join_the_next_and_tables_stand_alone() {
        let mut end = 0;
        let tensors = [(1, "norm"), (8, "matrix"), (1, "norm"), (2, LOOKUP_TABLE), (1, "bias")];
        let locations = tensors.map(|(pages, role)| {
            end += pages * 4096;
            Location { offset: end - pages * 4096, size: pages * 4096, role: role.into() }
        });
        assert_eq!(blob_boundaries(&locations), [9 * 4096, 10 * 4096, 12 * 4096]);
    }

    #[test]
    fn a_section_gives_the_same_blobs_whole_and_in_parts() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).unwrap();
        let bytes: Vec<u8> = (0..13_000u32).map(|number| (number % 251) as u8).collect();
        let write = |start: usize, end: usize, chunk| {
            let mut writer = SectionWriter::new(&store, &[4096, 8192], start as u64);
            bytes[start..end].chunks(chunk).for_each(|bytes| writer.write_all(bytes).unwrap());
            writer.finish().unwrap()
        };
        let whole = write(0, bytes.len(), bytes.len());
        assert_eq!(whole.iter().map(|blob| blob.size).collect::<Vec<_>>(), [4096, 4096, 8192]);
        assert_eq!([write(0, 8192, 1000), write(8192, bytes.len(), 7)].concat(), whole);
        assert_eq!(store.read_content(&Content::new(whole)).unwrap()[..bytes.len()], bytes);
    }
}

//! The parts of a bundle's layout that writing and reading share.

/// The name of the first entry, which is empty.
pub const MARK: &str = "mlkiln-bundle-1";

/// A tar archive consists of blocks of this size, and ends with two that hold only zeros.
pub const BLOCK: u64 = 512;

/// The size of a bundle with nothing in it: the first entry, and the end mark.
pub const EMPTY_SIZE: u64 = 3 * BLOCK;

/// What was written or read.
#[derive(Debug, Default)]
pub struct Moved {
    /// The number of results in the bundle.
    pub results: usize,
    /// The bundle's size.
    pub bytes: u64,
    /// The bytes of the blobs that did not fit.
    pub left_out: u64,
}

/// The bytes that an entry of `size` bytes takes in the archive.
pub fn footprint(size: u64) -> u64 {
    BLOCK + size.next_multiple_of(BLOCK)
}

//! Weights that `torch.save` wrote. Only PyTorch can list their tensors.

use std::ops::Range;

use anyhow::{Result, ensure};

/// The start of a zip archive, which PyTorch has written since 1.6.
const ZIP: &[u8] = b"PK\x03\x04";
/// The opcode that starts a bare pickle of protocol 2 or later, which is PyTorch's older format.
const PICKLE: &[u8] = b"\x80";

/// Fails unless a file starts as one that `torch.save` wrote.
pub fn check_start(read: impl Fn(Range<u64>) -> Result<Vec<u8>>, file_size: u64) -> Result<()> {
    let start = read(0..file_size.min(8))?;
    ensure!(
        start != b"version ",
        "it is a Git LFS pointer, not the weights; run `git lfs pull` in its folder"
    );
    ensure!(
        start.starts_with(ZIP) || start.starts_with(PICKLE),
        "it is not a file of PyTorch weights; download it again, or move it out of the folder"
    );
    Ok(())
}

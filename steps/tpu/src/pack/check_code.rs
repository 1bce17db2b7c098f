//! The check code of a coefficient section, as the compiler computes it.
//!
//! The compiler uses LLVM's SHA-256, which ends the message with its length in bits modulo 2^32. So
//! the code is the standard hash only below 512 MiB. The runtime never computes it: it loads sections
//! with equal codes and sizes once. A linked and a compiled piece therefore share their weights on the
//! device only if both have the compiler's code.

use serde::{Deserialize, Serialize};
use sha2::block_api::compress256;

/// The number of bytes that SHA-256 takes at a time.
const BLOCK_SIZE: usize = 64;
/// SHA-256's state before the first block, from FIPS 180-4.
const INITIAL_STATE: [u32; 8] = [
    0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19,
];

/// Computes the check code of the bytes that it is given. Its state can be stored, and taken up again.
#[derive(Serialize, Deserialize)]
pub(super) struct CheckCode {
    state: [u32; 8],
    /// The bytes after the last whole block.
    pending: Vec<u8>,
    length: u64,
}

impl CheckCode {
    pub fn new() -> Self {
        Self { state: INITIAL_STATE, pending: Vec::new(), length: 0 }
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.length += bytes.len() as u64;
        let (first, rest) = bytes.split_at(bytes.len().min(BLOCK_SIZE - self.pending.len()));
        self.pending.extend_from_slice(first);
        if let ([block], _) = self.pending.as_chunks() {
            compress256(&mut self.state, &[*block]);
            let (blocks, tail) = rest.as_chunks();
            compress256(&mut self.state, blocks);
            self.pending = tail.to_vec();
        }
    }

    pub fn finish(mut self) -> [u8; 32] {
        let bits = (self.length * 8 % (1 << 32)).to_be_bytes();
        self.update(&[0x80]);
        while self.pending.len() != BLOCK_SIZE - bits.len() {
            self.update(&[0]);
        }
        self.update(&bits);
        std::array::from_fn(|index| self.state[index / 4].to_be_bytes()[index % 4])
    }
}

#[cfg(test)]
mod tests {
    use sha2::{Digest, Sha256};

    use super::*;

    #[test]
    fn a_small_section_has_the_standard_hash_however_it_is_divided() {
        let mut random = fastrand::Rng::with_seed(1);
        for length in 0..300 {
            let bytes: Vec<u8> = (0..length).map(|_| random.u8(..)).collect();
            let mut code = CheckCode::new();
            bytes.chunks(random.usize(1..200)).for_each(|chunk| code.update(chunk));
            assert_eq!(code.finish()[..], Sha256::digest(&bytes)[..], "{length} bytes");
        }
    }

    /// The expected code is what `llvm::SHA256::hash` in tpu_mlir 1.30.2 gives for these zeros.
    #[test]
    fn a_section_beyond_512_mib_has_the_compilers_code() {
        let mut code = CheckCode::new();
        (0..(1 << 17) + 1).for_each(|_| code.update(&[0; 4096]));
        assert_eq!(
            hex::encode(code.finish()),
            "c48eb9f84a822520cc01761c07904b57cebbe6d5cd7ef6564c30e47cd759ea3a"
        );
    }
}

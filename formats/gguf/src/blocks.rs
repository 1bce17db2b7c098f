//! The types of a tensor's elements, and their values.
//!
//! A quantised row is a run of blocks, each holding small integers (codes) and the scales that turn
//! them into values. The arithmetic is llama.cpp's, step for step, so the values are equal bit for bit.

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

/// A type that can be decoded, named as in llama.cpp.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[allow(missing_docs, non_camel_case_types)]
pub enum Kind {
    F32,
    F16,
    BF16,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
}

/// Each type with its name, and the values and bytes of a block.
const KINDS: [(Kind, &str, u64, u64); 13] = [
    (Kind::F32, "F32", 1, 4),
    (Kind::F16, "F16", 1, 2),
    (Kind::BF16, "BF16", 1, 2),
    (Kind::Q4_0, "Q4_0", 32, 18),
    (Kind::Q4_1, "Q4_1", 32, 20),
    (Kind::Q5_0, "Q5_0", 32, 22),
    (Kind::Q5_1, "Q5_1", 32, 24),
    (Kind::Q8_0, "Q8_0", 32, 34),
    (Kind::Q2_K, "Q2_K", 256, 84),
    (Kind::Q3_K, "Q3_K", 256, 110),
    (Kind::Q4_K, "Q4_K", 256, 144),
    (Kind::Q5_K, "Q5_K", 256, 176),
    (Kind::Q6_K, "Q6_K", 256, 210),
];

impl Kind {
    /// The type of this name.
    pub fn named(name: &str) -> Option<Self> {
        KINDS.iter().find(|row| row.1 == name).map(|row| row.0)
    }

    /// How many values a block holds: 1 for floats.
    pub fn values_per_block(self) -> u64 {
        KINDS[self as usize].2
    }

    /// The bytes of so many values.
    pub fn size(self, values: u64) -> u64 {
        (values / self.values_per_block()).saturating_mul(KINDS[self as usize].3)
    }

    /// The bits of a code, if a value is just its signed code times the one scale of its block.
    pub fn signed_bits(self) -> Option<u64> {
        match self {
            Self::Q4_0 => Some(4),
            Self::Q5_0 => Some(5),
            Self::Q8_0 => Some(8),
            _ => None,
        }
    }

    /// For a type with [`signed_bits`](Self::signed_bits): appends each block's float16 scale.
    pub fn scales(self, blocks: &[u8], scales: &mut Vec<u8>) {
        self.each(blocks).for_each(|block| scales.extend_from_slice(&block[..2]));
    }

    /// For a type with at most so many [`signed_bits`](Self::signed_bits): appends the codes as
    /// unsigned numbers of 4 or 8 `bits` with zero in their middle, low nibble first.
    pub fn codes(self, blocks: &[u8], bits: u64, codes: &mut Vec<u8>) {
        for block in self.each(blocks) {
            let raised: [u8; 32] = match self {
                Self::Q4_0 => nibbles(&block[2..], 0).map(|code| code + 120),
                Self::Q5_0 => nibbles(&block[6..], word(block, 2)).map(|code| code + 112),
                _ => std::array::from_fn(|at| block[2 + at] ^ 128),
            };
            if bits == 8 {
                codes.extend_from_slice(&raised);
            } else {
                let pairs = raised.as_chunks::<2>().0.iter();
                codes.extend(pairs.map(|[low, high]| (low - 120) | (high - 120) << 4));
            }
        }
    }

    /// Appends the values of whole blocks.
    pub fn decode(self, blocks: &[u8], values: &mut Vec<f32>) {
        let pairs = blocks.as_chunks().0.iter();
        let decode_block = match self {
            Self::F32 => {
                return values.extend(blocks.as_chunks().0.iter().map(|v| f32::from_le_bytes(*v)));
            }
            Self::F16 => return values.extend(pairs.map(|v| f16::from_le_bytes(*v).to_f32())),
            Self::BF16 => return values.extend(pairs.map(|v| bf16::from_le_bytes(*v).to_f32())),
            Self::Q4_0 => q4_0,
            Self::Q4_1 => q4_1,
            Self::Q5_0 => q5_0,
            Self::Q5_1 => q5_1,
            Self::Q8_0 => q8_0,
            Self::Q2_K => q2_k,
            Self::Q3_K => q3_k,
            Self::Q4_K => q4_k,
            Self::Q5_K => q5_k,
            Self::Q6_K => q6_k,
        };
        self.each(blocks).for_each(|block| decode_block(block, values));
    }

    fn each(self, blocks: &[u8]) -> impl Iterator<Item = &[u8]> {
        blocks.chunks_exact(KINDS[self as usize].3 as usize)
    }
}

fn float16(block: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([block[at], block[at + 1]]).to_f32()
}

fn word(block: &[u8], at: usize) -> u32 {
    u32::from_le_bytes([block[at], block[at + 1], block[at + 2], block[at + 3]])
}

/// The 32 codes of 16 bytes: all low nibbles and then all high ones, each under its `fifth_bits`.
#[inline(always)]
fn nibbles(bytes: &[u8], fifth_bits: u32) -> [u8; 32] {
    let mut codes = [0; 32];
    for (at, byte) in bytes[..16].iter().enumerate() {
        codes[at] = byte & 15 | ((fifth_bits >> at & 1) as u8) << 4;
        codes[at + 16] = byte >> 4 | ((fifth_bits >> (at + 16) & 1) as u8) << 4;
    }
    codes
}

fn q4_0(block: &[u8], values: &mut Vec<f32>) {
    let scale = float16(block, 0);
    values.extend(nibbles(&block[2..], 0).map(|code| (f32::from(code) - 8.0) * scale));
}

fn q4_1(block: &[u8], values: &mut Vec<f32>) {
    let scale = float16(block, 0);
    let least = float16(block, 2);
    values.extend(nibbles(&block[4..], 0).map(|code| f32::from(code) * scale + least));
}

fn q5_0(block: &[u8], values: &mut Vec<f32>) {
    let scale = float16(block, 0);
    values
        .extend(nibbles(&block[6..], word(block, 2)).map(|code| (f32::from(code) - 16.0) * scale));
}

fn q5_1(block: &[u8], values: &mut Vec<f32>) {
    let scale = float16(block, 0);
    let least = float16(block, 2);
    values.extend(nibbles(&block[8..], word(block, 4)).map(|code| f32::from(code) * scale + least));
}

fn q8_0(block: &[u8], values: &mut Vec<f32>) {
    let scale = float16(block, 0);
    values.extend(block[2..].iter().map(|&code| f32::from(code as i8) * scale));
}

/// The two-bit codes of one of a block's 16 groups. Each run of 32 bytes holds 128 codes, in layers.
fn two_bits(bytes: &[u8], group: usize) -> impl Iterator<Item = u8> {
    let run = &bytes[group / 8 * 32 + group % 2 * 16..][..16];
    run.iter().map(move |byte| byte >> (group % 8 / 2 * 2) & 3)
}

/// 16 bytes of scales and minimums, 64 of codes, and the factors of the scales and of the minimums.
fn q2_k(block: &[u8], values: &mut Vec<f32>) {
    let [of_scales, of_minimums] = [80, 82].map(|at| float16(block, at));
    for (group, byte) in block[..16].iter().enumerate() {
        let scale = of_scales * f32::from(byte & 15);
        let minimum = of_minimums * f32::from(byte >> 4);
        values.extend(two_bits(&block[16..], group).map(|code| scale * f32::from(code) - minimum));
    }
}

/// 32 bytes of third bits, 64 of codes, 12 of six-bit scales, and their factor.
fn q3_k(block: &[u8], values: &mut Vec<f32>) {
    let factor = float16(block, 108);
    for group in 0..16 {
        let low = block[96 + group % 8] >> (group / 8 * 4) & 15;
        let high = block[104 + group % 4] >> (group / 4 * 2) & 3;
        let scale = factor * (f32::from(low | high << 4) - 32.0);
        let thirds = block[group % 2 * 16..][..16].iter().map(|byte| byte >> (group / 2) & 1);
        let codes = two_bits(&block[32..], group).zip(thirds).map(|(low, third)| low | third << 2);
        values.extend(codes.map(|code| scale * (f32::from(code) - 4.0)));
    }
}

fn q4_k(block: &[u8], values: &mut Vec<f32>) {
    eight_groups(block, &[0; 32], &block[16..], values);
}

fn q5_k(block: &[u8], values: &mut Vec<f32>) {
    eight_groups(block, &block[16..48], &block[48..], values);
}

/// A block that starts with the factors of its scales and minimums, and 12 bytes of those in six bits.
fn eight_groups(block: &[u8], fifth_bits: &[u8], codes: &[u8], values: &mut Vec<f32>) {
    let [of_scales, of_minimums] = [0, 2].map(|at| float16(block, at));
    let packed = &block[4..16];
    for group in 0..8 {
        let [scale, minimum] = match group {
            0..4 => [packed[group] & 63, packed[group + 4] & 63],
            _ => [
                packed[group + 4] & 15 | packed[group - 4] >> 6 << 4,
                packed[group + 4] >> 4 | packed[group] >> 6 << 4,
            ],
        };
        let scale = of_scales * f32::from(scale);
        let minimum = of_minimums * f32::from(minimum);
        values.extend(codes[group / 2 * 32..][..32].iter().zip(fifth_bits).map(|(low, high)| {
            scale * f32::from(low >> (group % 2 * 4) & 15 | (high >> group & 1) << 4) - minimum
        }));
    }
}

/// 128 bytes of low nibbles, 64 of the two high bits, 16 signed scales, and their factor.
fn q6_k(block: &[u8], values: &mut Vec<f32>) {
    let factor = float16(block, 208);
    for group in 0..16 {
        let scale = factor * f32::from(block[192 + group] as i8);
        let lows = &block[group / 8 * 64 + group % 4 * 16..][..16];
        values.extend(lows.iter().zip(two_bits(&block[128..], group)).map(|(low, high)| {
            scale * (f32::from(low >> (group % 8 / 4 * 4) & 15 | high << 4) - 32.0)
        }));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn random_blocks(kind: Kind) -> Vec<u8> {
        let mut bytes = vec![0; kind.size(1024) as usize];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        bytes
    }

    #[test]
    fn any_bytes_decode_to_as_many_values_as_the_table_says() {
        for (index, (kind, name, ..)) in KINDS.into_iter().enumerate() {
            assert_eq!((kind as usize, format!("{kind:?}")), (index, name.to_owned()));
            let mut values = Vec::new();
            kind.decode(&random_blocks(kind), &mut values);
            assert_eq!(values.len(), 1024);
        }
    }

    #[test]
    fn codes_times_scales_are_the_values() {
        for (kind, bits) in [(Kind::Q4_0, 4), (Kind::Q4_0, 8), (Kind::Q5_0, 8), (Kind::Q8_0, 8)] {
            let blocks = random_blocks(kind);
            let (mut values, mut codes, mut scales) = (Vec::new(), Vec::new(), Vec::new());
            kind.decode(&blocks, &mut values);
            kind.codes(&blocks, bits, &mut codes);
            kind.scales(&blocks, &mut scales);
            for (at, value) in values.into_iter().enumerate().filter(|(_, value)| !value.is_nan()) {
                let code = match bits {
                    4 => f32::from(codes[at / 2] >> (at % 2 * 4) & 15) - 8.0,
                    _ => f32::from(codes[at]) - 128.0,
                };
                assert_eq!(code * float16(&scales, at / 32 * 2), value, "{kind:?} at {at}");
            }
        }
    }
}

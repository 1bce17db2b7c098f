//! Reads the numbers, strings and metadata values of a header, one after another.

use std::ops::Range;

use anyhow::{Result, bail, ensure};

/// Far above the header of a model with the largest vocabulary.
const MAX_HEADER_BYTES: u64 = 256 << 20;
/// The most items of all arrays of strings together. The largest vocabularies and their merges have
/// about a million.
const MAX_STRINGS: u64 = 8_000_000;
/// How far each read of the file goes past what is needed.
const READ_AHEAD: u64 = 1 << 20;

/// The numbers of the two types of value that have no fixed width.
const STRING: u64 = 8;
const ARRAY: u64 = 9;

/// A position in a file, which is read only as far as needed.
pub struct Cursor<'a> {
    read: &'a dyn Fn(Range<u64>) -> Result<Vec<u8>>,
    file_size: u64,
    /// The file's start, as far as it has been read.
    bytes: Vec<u8>,
    position: u64,
    strings: u64,
}

impl<'a> Cursor<'a> {
    pub fn new(read: &'a dyn Fn(Range<u64>) -> Result<Vec<u8>>, file_size: u64) -> Self {
        Self { read, file_size, bytes: Vec::new(), position: 0, strings: 0 }
    }

    /// How many bytes have been taken.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// The next `count` bytes.
    pub fn take(&mut self, count: u64) -> Result<&[u8]> {
        let start = self.position;
        let end = start.saturating_add(count);
        ensure!(end <= self.file_size, "it is cut short; download it again");
        ensure!(end <= MAX_HEADER_BYTES, "its header is larger than {} MB", MAX_HEADER_BYTES >> 20);
        if end > self.bytes.len() as u64 {
            let unread = self.bytes.len() as u64..(end + READ_AHEAD).min(self.file_size);
            self.bytes.extend((self.read)(unread)?);
        }
        self.position = end;
        Ok(&self.bytes[start as usize..end as usize])
    }

    /// An unsigned little-endian number of `width` bytes.
    pub fn number(&mut self, width: u64) -> Result<u64> {
        Ok(self.take(width)?.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte)))
    }

    /// A number of `width` bytes that counts `things`, of which there may be at most `limit`.
    pub fn count(&mut self, width: u64, limit: u64, things: &str) -> Result<u64> {
        let count = self.number(width)?;
        ensure!(count <= limit, "its header is damaged: it claims {count} {things}");
        Ok(count)
    }

    /// A string, after its length.
    pub fn text(&mut self) -> Result<String> {
        let length = self.number(8)?;
        Ok(String::from_utf8_lossy(self.take(length)?).into())
    }

    /// A value of the metadata, as text. An array of more than `most` items is skipped.
    pub fn values(&mut self, most: u64) -> Result<Option<Vec<String>>> {
        let (kind, count) = match self.number(4)? {
            ARRAY => (self.number(4)?, self.number(8)?),
            kind => (kind, 1),
        };
        let (width, show): (u64, fn(u64) -> String) = match kind {
            STRING => return self.texts(count, most),
            0 => (1, |bits| bits.to_string()),
            1 => (1, |bits| (bits as i8).to_string()),
            2 => (2, |bits| bits.to_string()),
            3 => (2, |bits| (bits as i16).to_string()),
            4 => (4, |bits| bits.to_string()),
            5 => (4, |bits| (bits as i32).to_string()),
            6 => (4, |bits| f32::from_bits(bits as u32).to_string()),
            7 => (1, |bits| (bits != 0).to_string()),
            10 => (8, |bits| bits.to_string()),
            11 => (8, |bits| (bits as i64).to_string()),
            12 => (8, |bits| f64::from_bits(bits).to_string()),
            _ => bail!("its metadata has a value of the unknown type {kind}"),
        };
        if count <= most {
            return (0..count).map(|_| Ok(Some(show(self.number(width)?)))).collect();
        }
        self.take(count.saturating_mul(width))?;
        Ok(None)
    }

    fn texts(&mut self, count: u64, most: u64) -> Result<Option<Vec<String>>> {
        self.strings = self.strings.saturating_add(count);
        ensure!(self.strings <= MAX_STRINGS, "its header is damaged: it claims {count} strings");
        if count <= most {
            return (0..count).map(|_| self.text().map(Some)).collect();
        }
        for _ in 0..count {
            let length = self.number(8)?;
            self.take(length)?;
        }
        Ok(None)
    }
}

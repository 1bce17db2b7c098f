//! The wire format of Protocol Buffers: just enough to walk a message.

use anyhow::{Result, bail, ensure};

/// A field's value.
pub(crate) enum Field<'a> {
    Number(u64),
    Bytes(Message<'a>),
    Fixed,
}

/// The unread fields of a message, or the bytes of a string.
#[derive(Clone, Copy)]
pub(crate) struct Message<'a> {
    file: &'a [u8],
    at: usize,
    end: usize,
    depth: usize,
}

/// The limit of protobuf's own parser.
const MAX_DEPTH: usize = 100;

impl<'a> Message<'a> {
    pub fn new(file: &'a [u8]) -> Self {
        Self { file, at: 0, end: file.len(), depth: 0 }
    }

    /// The next field, with its number.
    pub fn next(&mut self) -> Result<Option<(u64, Field<'a>)>> {
        if self.at == self.end {
            return Ok(None);
        }
        ensure!(self.depth < MAX_DEPTH, "its messages nest more than {MAX_DEPTH} deep");
        let start = self.at;
        let tag = self.number()?;
        let field = match tag & 7 {
            _ if tag >> 3 == 0 => bail!("it is damaged: no field can start at byte {start}"),
            0 => Field::Number(self.number()?),
            1 => self.take(8).map(|_| Field::Fixed)?,
            2 => Field::Bytes(self.number().and_then(|length| self.take(length))?),
            5 => self.take(4).map(|_| Field::Fixed)?,
            _ => bail!("it is damaged: no field can start at byte {start}"),
        };
        Ok(Some((tag >> 3, field)))
    }

    pub fn bytes(&self) -> &'a [u8] {
        &self.file[self.at..self.end]
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(self.bytes()).into_owned()
    }

    /// The items of a packed list of integers.
    pub fn numbers(mut self) -> Result<Vec<u64>> {
        std::iter::from_fn(|| (self.at < self.end).then(|| self.number())).collect()
    }

    fn number(&mut self) -> Result<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.take(1)?.bytes()[0];
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        bail!("it is damaged: the number before byte {} has no end", self.at)
    }

    fn take(&mut self, length: u64) -> Result<Self> {
        let at = self.at;
        let end = (self.at as u64).saturating_add(length);
        if end > self.end as u64 {
            let size = self.file.len();
            ensure!(self.depth > 0, "it is cut short: it has {size} bytes of at least {end}");
            bail!("it is damaged: the field at byte {at} is longer than the message that holds it");
        }
        self.at = end as usize;
        Ok(Self { file: self.file, at, end: self.at, depth: self.depth + 1 })
    }
}

//! Reads and writes the flatbuffer encoding of a [`Table`].
//!
//! Reading trusts nothing: every offset is checked, and a field that the schema lacks is an error,
//! because it might point at a binary section that would then be left behind.

use anyhow::{Context, Result, ensure};

use crate::schema::{Kind, Schema};
use crate::table::{Span, Table, Value, little_endian};

/// Tables may share children, so a small buffer can describe a vast tree. Real files expand to
/// about their own size; this allows many times that.
const MAX_EXPANSION: usize = 32;

/// The root table of `buffer`.
pub fn read(buffer: &[u8], schema: &'static Schema) -> Result<Table<Span>> {
    let mut reader = Reader { buffer, budget: buffer.len() * MAX_EXPANSION };
    let root = reader.follow(0)?;
    reader.table(root, schema)
}

struct Reader<'a> {
    buffer: &'a [u8],
    /// How many more bytes may be read. See [`MAX_EXPANSION`].
    budget: usize,
}

impl<'a> Reader<'a> {
    fn slice(&mut self, start: usize, size: usize) -> Result<&'a [u8]> {
        let bytes = self.buffer.get(start..).and_then(|rest| rest.get(..size));
        let bytes = bytes.context("an offset points outside its tables")?;
        self.budget = self.budget.checked_sub(size).context("its tables repeat without end")?;
        Ok(bytes)
    }

    fn number(&mut self, at: usize, size: usize) -> Result<usize> {
        Ok(little_endian(self.slice(at, size)?) as usize)
    }

    fn follow(&mut self, at: usize) -> Result<usize> {
        Ok(at + self.number(at, 4)?)
    }

    /// Where the elements of the vector that `at` points to start, and their bytes.
    fn vector(&mut self, at: usize, element: usize) -> Result<(usize, &'a [u8])> {
        let vector = self.follow(at)?;
        let count = self.number(vector, 4)?;
        Ok((vector + 4, self.slice(vector + 4, count * element)?))
    }

    fn table(&mut self, at: usize, schema: &'static Schema) -> Result<Table<Span>> {
        let back = self.number(at, 4)? as u32 as i32;
        let vtable = at.checked_add_signed(-(back as isize)).context("a table has no layout")?;
        let slots = self.number(vtable, 2)?.saturating_sub(4) / 2;
        let mut values = vec![None; schema.fields.len()];
        for slot in 0..slots {
            let place = self.number(vtable + 4 + 2 * slot, 2)?;
            if place != 0 {
                ensure!(
                    slot < values.len(),
                    "its table {} has a field number {slot}, which this mlkiln does not know",
                    schema.name
                );
                values[slot] = Some(self.value(at + place, schema.fields[slot].1)?);
            }
        }
        Ok(Table { schema, values })
    }

    fn value(&mut self, at: usize, kind: Kind) -> Result<Value<Span>> {
        let spans = |bytes: &[u8]| {
            let span = |b: &[u8]| Span { start: little_endian(b), size: little_endian(&b[8..]) };
            Value::Binaries(bytes.chunks_exact(16).map(span).collect())
        };
        Ok(match kind {
            Kind::Inline(size, _) => Value::Bytes(self.slice(at, size)?.to_vec()),
            Kind::Array(size, _) => Value::Bytes(self.vector(at, size)?.1.to_vec()),
            Kind::Text => Value::Bytes(self.vector(at, 1)?.1.to_vec()),
            Kind::Binary => spans(self.slice(at, 16)?),
            Kind::Binaries => spans(self.vector(at, 16)?.1),
            Kind::Table(schema) => {
                let table = self.follow(at)?;
                Value::Tables(vec![self.table(table, schema)?])
            }
            Kind::Tables(schema) => {
                let (start, offsets) = self.vector(at, 4)?;
                let tables = (start..start + offsets.len()).step_by(4).map(|at| {
                    let table = self.follow(at)?;
                    self.table(table, schema)
                });
                Value::Tables(tables.collect::<Result<_>>()?)
            }
        })
    }
}

/// The encoding of `root`. Parents come before their children, as offsets only point forward.
pub fn write(root: &Table<Span>) -> Vec<u8> {
    let mut writer = Writer(vec![0; 4]);
    writer.table(0, root);
    writer.0
}

struct Writer(Vec<u8>);

impl Writer {
    /// Pads until the position `ahead` bytes from the end is aligned.
    fn align(&mut self, alignment: usize, ahead: usize) {
        self.0.resize((self.0.len() + ahead).next_multiple_of(alignment) - ahead, 0);
    }

    /// Makes the offset at `from` point at the next byte to be written.
    fn point_here(&mut self, from: usize) {
        let distance = (self.0.len() - from) as u32;
        self.0[from..from + 4].copy_from_slice(&distance.to_le_bytes());
    }

    fn vector(&mut self, from: usize, element: usize, alignment: usize, bytes: &[u8]) {
        self.align(alignment.max(4), 4);
        self.point_here(from);
        self.0.extend(((bytes.len() / element) as u32).to_le_bytes());
        self.0.extend(bytes);
    }

    fn table(&mut self, from: usize, table: &Table<Span>) {
        let slots = table.values.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        self.align(2, 0);
        let vtable = self.0.len();
        self.0.resize(vtable + 4 + 2 * slots, 0);
        self.align(4, 0);
        self.point_here(from);
        let start = self.0.len();
        self.0.extend(((start - vtable) as u32).to_le_bytes());

        let mut children = Vec::new();
        for (slot, (value, (_, kind))) in table.values.iter().zip(table.schema.fields).enumerate() {
            let Some(value) = value else { continue };
            let (alignment, inline) = match (kind, value) {
                (Kind::Inline(_, alignment), Value::Bytes(bytes)) => (*alignment, bytes.clone()),
                (Kind::Binary, Value::Binaries(spans)) => (8, span_bytes(spans)),
                _ => (4, vec![0; 4]),
            };
            self.align(alignment, 0);
            self.set_u16(vtable + 4 + 2 * slot, self.0.len() - start);
            children.push((self.0.len(), *kind, value));
            self.0.extend(inline);
        }
        self.set_u16(vtable, 4 + 2 * slots);
        self.set_u16(vtable + 2, self.0.len() - start);
        for (from, kind, value) in children {
            self.child(from, kind, value);
        }
    }

    fn child(&mut self, from: usize, kind: Kind, value: &Value<Span>) {
        match (kind, value) {
            (Kind::Inline(..) | Kind::Binary, _) => {}
            (Kind::Array(size, alignment), Value::Bytes(bytes)) => {
                self.vector(from, size, alignment, bytes)
            }
            (Kind::Text, Value::Bytes(bytes)) => {
                self.vector(from, 1, 1, bytes);
                self.0.push(0);
            }
            (Kind::Binaries, Value::Binaries(spans)) => {
                self.vector(from, 16, 8, &span_bytes(spans))
            }
            (Kind::Table(_), Value::Tables(tables)) => self.table(from, &tables[0]),
            (Kind::Tables(_), Value::Tables(tables)) => {
                self.vector(from, 4, 4, &vec![0; 4 * tables.len()]);
                let first = self.0.len() - 4 * tables.len();
                for (index, table) in tables.iter().enumerate() {
                    self.table(first + 4 * index, table);
                }
            }
            _ => unreachable!("a field holds what its schema says"),
        }
    }

    fn set_u16(&mut self, at: usize, number: usize) {
        self.0[at..at + 2].copy_from_slice(&(number as u16).to_le_bytes());
    }
}

fn span_bytes(spans: &[Span]) -> Vec<u8> {
    spans.iter().flat_map(|span| [span.start, span.size]).flat_map(u64::to_le_bytes).collect()
}

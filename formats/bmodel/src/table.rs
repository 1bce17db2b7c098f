//! A flatbuffer table as a tree that can be edited. `B` is how it refers to a binary section.

use anyhow::Result;

use crate::schema::{Kind, Schema};

/// A binary section of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Span {
    /// The offset of its first byte, counted from the end of the tables.
    pub start: u64,
    /// The length in bytes.
    pub size: u64,
}

/// A field's value. Numbers stay in their little-endian bytes.
#[derive(Clone, Debug)]
pub enum Value<B> {
    /// A number, a struct, a vector of either, or a string.
    Bytes(Vec<u8>),
    /// One binary section or a vector of them, as the schema says.
    Binaries(Vec<B>),
    /// One table or a vector of them, as the schema says.
    Tables(Vec<Table<B>>),
}

/// A table of a bmodel. Fields go by their names in the compiler's `bmodel.fbs`; an absent one
/// reads as zero or as empty. Naming a field that the table does not have is a bug, and panics.
#[derive(Clone, Debug)]
pub struct Table<B> {
    pub(crate) schema: &'static Schema,
    pub(crate) values: Vec<Option<Value<B>>>,
}

impl<B> Table<B> {
    /// A table without any field.
    pub(crate) fn empty(schema: &'static Schema) -> Self {
        Self { schema, values: schema.fields.iter().map(|_| None).collect() }
    }

    fn slot(&self, field: &str) -> usize {
        let slot = self.schema.fields.iter().position(|(name, _)| *name == field);
        slot.unwrap_or_else(|| panic!("{} has no field {field}", self.schema.name))
    }

    /// The bytes of a string, a number or a vector of numbers.
    pub fn bytes(&self, field: &str) -> &[u8] {
        match &self.values[self.slot(field)] {
            Some(Value::Bytes(bytes)) => bytes,
            _ => &[],
        }
    }

    /// The string in a field.
    pub fn text(&self, field: &str) -> String {
        String::from_utf8_lossy(self.bytes(field)).into_owned()
    }

    /// The unsigned number in a field.
    pub fn number(&self, field: &str) -> u64 {
        little_endian(self.bytes(field))
    }

    /// The tables of a vector, or the one table of a field.
    pub fn tables(&self, field: &str) -> &[Table<B>] {
        match &self.values[self.slot(field)] {
            Some(Value::Tables(tables)) => tables,
            _ => &[],
        }
    }

    /// The binary section of a field.
    pub fn binary(&self, field: &str) -> Option<&B> {
        match &self.values[self.slot(field)] {
            Some(Value::Binaries(binaries)) => binaries.first(),
            _ => None,
        }
    }

    pub(crate) fn tables_mut(&mut self, field: &str) -> &mut [Table<B>] {
        let slot = self.slot(field);
        match &mut self.values[slot] {
            Some(Value::Tables(tables)) => tables,
            _ => &mut [],
        }
    }

    pub(crate) fn take_tables(&mut self, field: &str) -> Vec<Table<B>> {
        let slot = self.slot(field);
        match self.values[slot].take() {
            Some(Value::Tables(tables)) => tables,
            _ => Vec::new(),
        }
    }

    pub(crate) fn set(&mut self, field: &str, value: Value<B>) {
        let slot = self.slot(field);
        self.values[slot] = Some(value);
    }

    /// Sets a number whose default is zero; flatbuffers leave defaults out.
    pub(crate) fn set_number(&mut self, field: &str, number: u64) {
        let slot = self.slot(field);
        let Kind::Inline(size, _) = self.schema.fields[slot].1 else {
            panic!("{field} is no number")
        };
        self.values[slot] =
            (number != 0).then(|| Value::Bytes(number.to_le_bytes()[..size].to_vec()));
    }

    /// Calls `edit` on every field of this table and of all below it, children first.
    pub(crate) fn edit_fields(&mut self, edit: &mut impl FnMut(&str, Kind, &mut Option<Value<B>>)) {
        for ((name, kind), value) in self.schema.fields.iter().zip(&mut self.values) {
            if let Some(Value::Tables(tables)) = value {
                tables.iter_mut().for_each(|table| table.edit_fields(edit));
            }
            edit(name, *kind, value);
        }
    }

    /// The same tree with each reference to a binary section converted, in field order.
    pub fn map<C>(&self, convert: &mut impl FnMut(&B) -> Result<C>) -> Result<Table<C>> {
        let mut values = Vec::with_capacity(self.values.len());
        for value in &self.values {
            values.push(match value {
                None => None,
                Some(Value::Bytes(bytes)) => Some(Value::Bytes(bytes.clone())),
                Some(Value::Binaries(all)) => {
                    Some(Value::Binaries(all.iter().map(&mut *convert).collect::<Result<_>>()?))
                }
                Some(Value::Tables(all)) => Some(Value::Tables(
                    all.iter().map(|table| table.map(convert)).collect::<Result<_>>()?,
                )),
            });
        }
        Ok(Table { schema: self.schema, values })
    }
}

/// The number in up to eight little-endian bytes.
pub(crate) fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().take(8).rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

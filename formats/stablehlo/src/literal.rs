//! `dense<...>` literals, and the blobs that `dense_resource<...>` names.

use crate::attribute::Attribute;
use crate::cursor::{Cursor, Parsed, shorten};
use crate::tensor::{Number, Tensor};
use crate::types::{Element, Type};

impl Cursor<'_> {
    /// Reads `<VALUES> : TYPE`. The type says how to read the values, so they are passed twice.
    pub(crate) fn dense(&mut self) -> Parsed<Attribute> {
        let start = self.here();
        self.balanced()?;
        self.expect(":")?;
        let Some(ty) = self.supported_type()? else { return Ok(Attribute::Opaque) };
        let end = std::mem::replace(&mut self.offset, start);
        self.expect("<")?;
        let mut data = Vec::new();
        match self.peek() {
            Some(b'"') => data = unpack_booleans(self.hex()?, &ty),
            Some(b'[') => self.rows(ty.element, &ty.shape, &mut data)?,
            Some(b'>') => {}
            _ => self.element(ty.element, &mut data)?,
        }
        self.expect(">")?;
        self.offset = end;
        let found = data.len();
        let splat = data.len() == ty.element.bytes();
        let held = if splat { Type::new(ty.element, []) } else { ty.clone() };
        let tensor = Tensor::new(held, data).ok_or_else(|| {
            self.fault(start, format_args!("`{ty}` takes {} bytes, but has {found}", ty.bytes()))
        })?;
        Ok(Attribute::Dense(ty, tensor))
    }

    fn rows(&mut self, element: Element, shape: &[usize], data: &mut Vec<u8>) -> Parsed<()> {
        let Some((&extent, inner)) = shape.split_first() else {
            return self.element(element, data);
        };
        let start = self.here();
        self.expect("[")?;
        match self.list("]", |cursor| cursor.rows(element, inner, data))?.len() {
            found if found == extent => Ok(()),
            found => Err(self.fault(start, format_args!("expected {extent} items, found {found}"))),
        }
    }

    fn element(&mut self, element: Element, data: &mut Vec<u8>) -> Parsed<()> {
        let start = self.here();
        let Some(bits) = bits_of(self.number(), element) else {
            self.offset = start;
            return Err(self.expected(format_args!("a value of type `{element}`")));
        };
        data.extend(&bits.to_le_bytes()[..element.bytes()]);
        Ok(())
    }

    /// Reads a string of the form `"0x0A1B"`.
    pub(crate) fn hex(&mut self) -> Parsed<Vec<u8>> {
        const WRONG: u8 = 0xff;
        let start = self.here();
        let text = self.string()?;
        let values: [u8; 256] = std::array::from_fn(|byte| {
            (byte as u8 as char).to_digit(16).map_or(WRONG, |d| d as u8)
        });
        let (pairs, odd) = text.as_bytes().get(2..).unwrap_or_default().as_chunks::<2>();
        let mut seen = 0;
        let decode = |pair: &[u8; 2]| {
            let [high, low] = pair.map(|digit| values[usize::from(digit)]);
            seen |= high | low;
            high << 4 | low
        };
        let bytes = pairs.iter().map(decode).collect();
        match text.starts_with("0x") && odd.is_empty() && seen != WRONG {
            true => Ok(bytes),
            false => Err(self.fault(start, format_args!("`{}` is not hex data", shorten(text)))),
        }
    }
}

/// Older tools write eight booleans to a byte, newer ones one.
fn unpack_booleans(data: Vec<u8>, ty: &Type) -> Vec<u8> {
    if ty.element != Element::Bool || ty.count() < 2 || data.len() != ty.count().div_ceil(8) {
        return data;
    }
    (0..ty.count()).map(|index| data[index / 8] >> (index % 8) & 1).collect()
}

fn bits_of(text: &str, element: Element) -> Option<u64> {
    let width = 8 * element.bytes() as u32;
    if let Some(digits) = text.strip_prefix("0x") {
        let bits = u64::from_str_radix(digits, 16).ok()?;
        return (bits.checked_shr(width).unwrap_or(0) == 0).then_some(bits);
    }
    let number = match text {
        "true" | "false" if element == Element::Bool => Number::Integer((text == "true").into()),
        _ if element.is_float() => Number::Float(text.parse().ok()?),
        // A signless integer may be written as signed or as unsigned.
        _ => Number::Integer(text.parse().ok().filter(|value| {
            let (least, most) = element.range();
            (least..=most - least).contains(value)
        })?),
    };
    Some(number.to_bits(element))
}

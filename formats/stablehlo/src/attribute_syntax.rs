//! Reading attributes.

use crate::attribute::{Attribute, Attributes};
use crate::cursor::{Cursor, Parsed};
use crate::tensor::{Number, Tensor};
use crate::types::{Element, Type};

impl Cursor<'_> {
    /// Reads a value. A number's type is left unread: in the pretty form it is the operation's.
    pub(crate) fn attribute(&mut self) -> Parsed<Attribute> {
        self.enter()?;
        let value = match self.peek() {
            Some(b'"') => Attribute::Word(self.string()?.into()),
            Some(b'@') => Attribute::Word(self.name("@")?.into()),
            Some(b'[') => self.lists()?,
            Some(b'{') => Attribute::Table(self.table()?),
            Some(b'#') => self.dialect_attribute()?,
            Some(b'<') => self.balanced().map(|_| Attribute::Opaque)?,
            Some(b'(') => {
                self.types()?;
                self.expect("->")?;
                self.types().map(|_| Attribute::Opaque)?
            }
            Some(b'-' | b'0'..=b'9') => self.plain_number()?,
            _ => self.named_attribute()?,
        };
        self.leave();
        Ok(value)
    }

    /// Reads `{NAME = VALUE, ...}`.
    pub(crate) fn table(&mut self) -> Parsed<Attributes> {
        self.expect("{")?;
        self.list("}", Self::entry).map(Attributes)
    }

    fn entry(&mut self) -> Parsed<(String, Attribute)> {
        let name = if self.sees("\"") { Some(self.string()?) } else { self.word() };
        let name = name.ok_or_else(|| self.expected("the name of an attribute"))?;
        let value = if self.eat("=") { self.typed_attribute()? } else { Attribute::Opaque };
        Ok((name.into(), value))
    }

    fn typed_attribute(&mut self) -> Parsed<Attribute> {
        let hex = self.sees("0x");
        let value = self.attribute()?;
        if !self.eat(":") {
            return Ok(value);
        }
        let element = Element::named(self.word().ok_or_else(|| self.expected("a type"))?);
        // A float in hex is its bits.
        let float = match (&value, element) {
            (Attribute::Number(Number::Integer(bits)), Some(element))
                if hex && element.is_float() =>
            {
                Tensor::new(Type::new(element, []), bits.to_le_bytes()[..element.bytes()].into())
            }
            _ => None,
        };
        Ok(float.map_or(value, |float| Attribute::Number(float.get(0))))
    }

    /// Reads `[...]`, or `[...] x [...] -> [...]` as a list of lists.
    fn lists(&mut self) -> Parsed<Attribute> {
        let mut lists = Vec::new();
        loop {
            self.expect("[")?;
            lists.push(Attribute::List(self.list("]", Self::typed_attribute)?));
            if !self.eat_word("x") && !self.eat("->") {
                return Ok(if lists.len() == 1 { lists.remove(0) } else { Attribute::List(lists) });
            }
        }
    }

    pub(crate) fn plain_number(&mut self) -> Parsed<Attribute> {
        let start = self.here();
        let text = self.number();
        let integer = match text.strip_prefix("0x") {
            Some(digits) => i128::from_str_radix(digits, 16),
            None => text.parse(),
        };
        let number = integer.map(Number::Integer).or_else(|_| text.parse().map(Number::Float));
        number.map(Attribute::Number).map_err(|_| {
            self.offset = start;
            self.expected("a number")
        })
    }

    fn named_attribute(&mut self) -> Parsed<Attribute> {
        self.eat("!");
        Ok(match self.word().ok_or_else(|| self.expected("an attribute"))? {
            "true" => Attribute::Number(Number::Integer(1)),
            "false" => Attribute::Number(Number::Integer(0)),
            "dense" => self.dense()?,
            "dense_resource" => {
                self.expect("<")?;
                let name = self.name("")?.to_owned();
                self.expect(">")?;
                self.expect(":")?;
                Attribute::Resource(self.tensor_type()?, name)
            }
            "array" => {
                self.expect("<")?;
                self.word();
                self.eat(":");
                Attribute::List(self.list(">", Self::attribute)?)
            }
            _ if self.next_is(b'<') || self.next_is(b'(') => {
                self.balanced().map(|_| Attribute::Opaque)?
            }
            word => Attribute::Word(word.into()),
        })
    }

    fn dialect_attribute(&mut self) -> Parsed<Attribute> {
        let name = self.name("#")?;
        if !self.next_is(b'<') {
            return Ok(Attribute::Opaque);
        }
        match name {
            "stablehlo.gather" | "stablehlo.scatter" | "stablehlo.dot" => {
                self.expect("<")?;
                Ok(Attribute::Table(Attributes(self.list(">", Self::entry)?)))
            }
            "stablehlo.conv" => {
                self.expect("<")?;
                let layouts = self.lists()?;
                self.expect(">").map(|()| layouts)
            }
            "stablehlo" | "chlo" => {
                let inside = self.balanced()?.trim_end_matches('>');
                Ok(Attribute::Word(inside.split_whitespace().last().unwrap_or_default().into()))
            }
            _ => self.balanced().map(|_| Attribute::Opaque),
        }
    }
}

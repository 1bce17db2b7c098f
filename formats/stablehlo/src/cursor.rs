//! Reading text piece by piece. MLIR has no fixed tokens (`2x3xf32`, `]x[`), so there is no lexer.

use std::cell::Cell;
use std::fmt::Display;

use crate::diagnostic::{Diagnostic, Diagnostics, Position};
use crate::limits::MAX_NESTING;

pub(crate) type Parsed<T> = Result<T, Diagnostic>;

/// A place in the text, with the faults that have been found before it.
pub(crate) struct Cursor<'a> {
    text: &'a str,
    pub(crate) offset: usize,
    depth: usize,
    /// An offset with its line and that line's start, from which the next position is counted.
    counted: Cell<(usize, usize, usize)>,
    /// Faults after which reading goes on.
    pub(crate) noted: Diagnostics,
}

impl<'a> Cursor<'a> {
    pub(crate) fn new(text: &'a str) -> Self {
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        Self { text, offset: 0, depth: 0, counted: Cell::new((0, 1, 0)), noted: Default::default() }
    }

    /// A cursor that reads only `range`, and knows its positions in the whole text.
    pub(crate) fn part(&self, range: std::ops::Range<usize>) -> Self {
        self.position(range.start);
        let text = &self.text[..range.end];
        let counted = self.counted.clone();
        Self { text, offset: range.start, depth: self.depth, counted, noted: Default::default() }
    }

    fn rest(&self) -> &'a str {
        &self.text[self.offset..]
    }

    /// Skips spaces and comments, and gives the offset of what follows.
    pub(crate) fn here(&mut self) -> usize {
        loop {
            self.offset = self.text.len() - self.rest().trim_ascii_start().len();
            if !self.rest().starts_with("//") {
                return self.offset;
            }
            self.offset += self.rest().find('\n').unwrap_or(self.rest().len());
        }
    }

    pub(crate) fn peek(&mut self) -> Option<u8> {
        self.here();
        self.rest().bytes().next()
    }

    /// Whether `byte` follows with no space between.
    pub(crate) fn next_is(&self, byte: u8) -> bool {
        self.rest().as_bytes().first() == Some(&byte)
    }

    /// Whether `text` comes next.
    pub(crate) fn sees(&mut self, text: &str) -> bool {
        self.here();
        self.rest().starts_with(text)
    }

    /// Reads `text` if it comes next.
    pub(crate) fn eat(&mut self, text: &str) -> bool {
        let seen = self.sees(text);
        if seen {
            self.offset += text.len();
        }
        seen
    }

    pub(crate) fn expect(&mut self, text: &str) -> Parsed<()> {
        if self.eat(text) { Ok(()) } else { Err(self.expected(format_args!("`{text}`"))) }
    }

    pub(crate) fn take_while(&mut self, accept: impl Fn(u8) -> bool) -> &'a str {
        let rest = self.rest();
        let length = rest.bytes().take_while(|&byte| byte.is_ascii() && accept(byte)).count();
        self.offset += length;
        &rest[..length]
    }

    /// Reads a bare identifier.
    pub(crate) fn word(&mut self) -> Option<&'a str> {
        self.peek().filter(|byte| byte.is_ascii_alphabetic() || *byte == b'_')?;
        Some(self.take_while(|byte| byte.is_ascii_alphanumeric() || b"_.$".contains(&byte)))
    }

    /// Reads `keyword` if it is the next whole word.
    pub(crate) fn eat_word(&mut self, keyword: &str) -> bool {
        let start = self.offset;
        let seen = self.word() == Some(keyword);
        if !seen {
            self.offset = start;
        }
        seen
    }

    /// Reads `sigil` and the name after it.
    pub(crate) fn name(&mut self, sigil: &str) -> Parsed<&'a str> {
        self.expect(sigil)?;
        if self.next_is(b'"') {
            return self.string();
        }
        match self.take_while(|byte| byte.is_ascii_alphanumeric() || b"_.$-".contains(&byte)) {
            "" => Err(self.expected("a name")),
            name => Ok(name),
        }
    }

    /// Reads the characters of a number, or of `true` or `false`.
    pub(crate) fn number(&mut self) -> &'a str {
        self.here();
        self.take_while(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(&byte))
    }

    /// Reads a string, and gives what is between its quotes, with escapes as they are.
    pub(crate) fn string(&mut self) -> Parsed<&'a str> {
        let start = self.here();
        self.expect("\"")?;
        loop {
            let quote = self.rest().find('"');
            self.offset += 1 + quote.ok_or_else(|| self.fault(start, "this string has no end"))?;
            let inside = &self.text[start + 1..self.offset - 1];
            if inside.bytes().rev().take_while(|&byte| byte == b'\\').count() % 2 == 0 {
                return Ok(inside);
            }
        }
    }

    /// Skips a bracket with all that it holds, or else one string or character.
    pub(crate) fn balanced(&mut self) -> Parsed<&'a str> {
        let start = self.here();
        let mut open = 0usize;
        loop {
            match self.peek() {
                None => return Err(self.fault(start, "the file ends before this is closed")),
                Some(b'"') => drop(self.string()?),
                Some(b'-') if self.eat("->") => {}
                Some(byte) => {
                    open += usize::from(b"([{<".contains(&byte));
                    open = open.saturating_sub(usize::from(b")]}>".contains(&byte)));
                    self.offset += self.rest().chars().next().map_or(1, char::len_utf8);
                }
            }
            if open == 0 {
                return Ok(&self.text[start..self.offset]);
            }
        }
    }

    /// Skips to the end of the line, past any brackets that open on it.
    pub(crate) fn skip_line(&mut self) -> Parsed<()> {
        loop {
            let start = self.offset;
            let next = self.peek();
            if matches!(next, None | Some(b'}')) || self.text[start..self.offset].contains('\n') {
                return Ok(());
            }
            self.balanced()?;
        }
    }

    /// Skips a `loc(...)`.
    pub(crate) fn skip_location(&mut self) -> Parsed<()> {
        if self.sees("loc(") {
            self.word();
            self.balanced()?;
        }
        Ok(())
    }

    /// Skips the attributes and the location of an argument or a result.
    pub(crate) fn skip_annotations(&mut self) -> Parsed<()> {
        if self.sees("{") {
            self.balanced()?;
        }
        self.skip_location()
    }

    /// Reads items with commas between them, and then `close`.
    pub(crate) fn list<T>(
        &mut self,
        close: &str,
        mut item: impl FnMut(&mut Self) -> Parsed<T>,
    ) -> Parsed<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(close) {
            items.push(item(self)?);
            if !self.eat(",") && !self.sees(close) {
                return Err(self.expected(format_args!("`,` or `{close}`")));
            }
        }
        Ok(items)
    }

    /// Goes one level deeper. [`leave`](Self::leave) comes back.
    pub(crate) fn enter(&mut self) -> Parsed<()> {
        self.depth += 1;
        match self.depth > MAX_NESTING {
            true => {
                Err(self.fault(self.offset, format_args!("nested more than {MAX_NESTING} deep")))
            }
            false => Ok(()),
        }
    }

    pub(crate) fn leave(&mut self) {
        self.depth -= 1;
    }

    pub(crate) fn position(&self, offset: usize) -> Position {
        let (from, mut line, mut start) = self.counted.get();
        let lines = |range: std::ops::Range<usize>| self.text[range].matches('\n').count();
        if offset < start {
            line -= lines(offset..start);
            start = self.text[..offset].rfind('\n').map_or(0, |end| end + 1);
        } else if offset > from {
            line += lines(from..offset);
            start = self.text[from..offset].rfind('\n').map_or(start, |end| from + end + 1);
        }
        self.counted.set((offset, line, start));
        Position { line, column: offset - start + 1 }
    }

    pub(crate) fn fault(&self, offset: usize, message: impl Display) -> Diagnostic {
        Diagnostic::new(self.position(offset), message)
    }

    /// Records a fault after which reading goes on.
    pub(crate) fn note(&mut self, offset: usize, message: impl Display) {
        let fault = self.fault(offset, message);
        self.noted.push(fault);
    }

    pub(crate) fn expected(&mut self, what: impl Display) -> Diagnostic {
        let offset = self.here();
        let found = match self.rest().split_ascii_whitespace().next() {
            Some(word) => format!("`{}`", shorten(word)),
            None => "the end of the file".into(),
        };
        self.fault(offset, format_args!("expected {what}, found {found}"))
    }

    /// The text from `start` to here, for a message.
    pub(crate) fn excerpt(&self, start: usize) -> String {
        shorten(&self.text[start..self.offset])
    }
}

/// The start of `text`, safe to print.
pub(crate) fn shorten(text: &str) -> String {
    let printable = |c: char| if c.is_control() { ' ' } else { c };
    let start: String = text.chars().take(60).map(printable).collect();
    if text.chars().nth(60).is_some() { start + "..." } else { start }
}

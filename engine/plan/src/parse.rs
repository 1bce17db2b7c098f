//! From a document's text to its values.
//!
//! The TOML parser takes about 50 times a text's size in memory, on one thread. So a long text is
//! cut before table headers, and its parts are parsed side by side. A cut inside a string or a list
//! leaves a part that is no TOML, and a table that two parts both fill cannot be joined; the text is
//! then parsed whole.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;
use toml::Spanned;
use toml::de::{DeTable, DeValue};
use toml_parser::lexer::TokenKind;

use crate::problem::Problem;
use crate::span::{Document, Span};
use crate::value::{Data, Entry, Value};

/// The least length of a part in bytes. What the parser makes of it fits a processor's cache.
const PART_SIZE: usize = 16 << 10;

/// The most keys, list items, lists and tables in one part; a task has about eight. The TOML parser
/// takes up to 600 bytes for each, so this and [`MAX_TOKENS`] keep it within 4 GB.
const MAX_ITEMS: usize = 4_000_000;

/// The most words, signs, gaps and line ends in one part. The TOML parser takes 48 bytes for each.
const MAX_TOKENS: usize = 16_000_000;

impl Document {
    /// The document's top-level table.
    pub(crate) fn parse(self: &Arc<Self>) -> Result<Vec<Entry>, Problem> {
        let parts = Part::all_of(self);
        // Long parts are parsed one at a time, to bound the memory.
        let all_short = parts.iter().all(|part| part.text.len() < 16 * PART_SIZE);
        let joined = (parts.len() > 1).then(|| {
            let parts = parts.par_iter().with_min_len(if all_short { 1 } else { parts.len() });
            join(parts.map(|part| part.parse().ok()).collect::<Option<_>>()?)
        });
        joined.flatten().map_or_else(|| Part::new(self, 0..self.text.len()).parse(), Ok)
    }

    /// The text from `start` on as a value, if it is one.
    pub(crate) fn parse_value(self: &Arc<Self>, start: usize) -> Option<Value> {
        let folder = self.folder.clone();
        let inner = Arc::new(Self { folder, ..Self::new(&self.name, &self.text[start..]) });
        Part::new(&inner, 0..inner.text.len()).value(DeValue::parse(&inner.text).ok()?).ok()
    }
}

/// The top-level tables of all parts as one, unless a key below the top is in two parts.
fn join(parts: Vec<Vec<Entry>>) -> Option<Vec<Entry>> {
    // More than any grammar has. It keeps the search below short.
    const MAX_TOP_LEVEL_KEYS: usize = 100;
    let mut joined: Vec<Entry> = Vec::new();
    for entry in parts.into_iter().flatten() {
        let Some(known) = joined.iter_mut().find(|known| known.name == entry.name) else {
            joined.push(entry);
            (joined.len() <= MAX_TOP_LEVEL_KEYS).then_some(())?;
            continue;
        };
        match (&mut known.value.data, entry.value.data) {
            (Data::Table(known), Data::Table(more)) => known.extend(more),
            _ => return None,
        }
    }
    let has_distinct_keys = |entry: &Entry| match &entry.value.data {
        Data::Table(inner) => {
            inner.iter().map(|key| &key.name).collect::<HashSet<_>>().len() == inner.len()
        }
        _ => true,
    };
    joined.iter().all(has_distinct_keys).then_some(joined)
}

/// A stretch of a document that is parsed by itself.
struct Part<'a> {
    document: &'a Arc<Document>,
    start: usize,
    text: &'a str,
}

impl<'a> Part<'a> {
    fn new(document: &'a Arc<Document>, range: Range<usize>) -> Self {
        Self { document, start: range.start, text: &document.text[range] }
    }

    /// Cuts `document` before lines such as `[task.name]`, so that sub-tables stay with their target.
    fn all_of(document: &'a Arc<Document>) -> Vec<Self> {
        let text = &document.text;
        let is_target_header = |at: &usize| {
            text[*at..].lines().next().is_some_and(|line| line.matches('.').count() == 1)
        };
        let mut parts = Vec::new();
        let mut start = 0;
        while start < text.len() {
            let least = text.floor_char_boundary(start + PART_SIZE);
            let mut headers = text[least..].match_indices("\n[").map(|(at, _)| least + at + 1);
            let end = headers.find(is_target_header).unwrap_or(text.len());
            parts.push(Self::new(document, start..end));
            start = end;
        }
        parts
    }

    fn parse(&self) -> Result<Vec<Entry>, Problem> {
        self.check_limits()?;
        let table = DeTable::parse(self.text).map_err(|error| {
            let span = self.span(error.span().unwrap_or_default());
            let line = self.document.text.lines().nth(span.line() - 1).unwrap_or_default();
            let problem = Problem::at(&span, error.message());
            match () {
                () if line.contains(['“', '”', '‘', '’']) => {
                    problem.help("use straight quotes")
                }
                () if line.contains('\u{a0}') => {
                    problem.help("the line has a non-breaking space; use a plain one")
                }
                () if line.contains('\\') => {
                    problem.help("write paths with `/`, or a `\\` within 'single quotes'")
                }
                () => problem,
            }
        })?;
        self.entries(table.into_inner())
    }

    /// Refuses a text that would take too much memory to parse.
    fn check_limits(&self) -> Result<(), Problem> {
        if self.text.len() <= MAX_ITEMS {
            return Ok(());
        }
        let mut items = 0;
        for (tokens, token) in toml_parser::Source::new(self.text).lex().enumerate() {
            use TokenKind::{Comma, Dot, Equals, LeftCurlyBracket, LeftSquareBracket};
            if matches!(token.kind(), Comma | Dot | Equals | LeftCurlyBracket | LeftSquareBracket) {
                items += 1;
            }
            let (limit, what) = match () {
                () if items > MAX_ITEMS => (MAX_ITEMS, "keys, list items and tables"),
                () if tokens > MAX_TOKENS => (MAX_TOKENS, "words, signs and line ends"),
                () => continue,
            };
            let message =
                format!("{} has more than the limit of {limit} {what}", self.document.name);
            return Err(Problem::new(message).help("split it with `include`, or use a matrix"));
        }
        Ok(())
    }

    fn span(&self, range: Range<usize>) -> Span {
        Span::new(self.document, self.start + range.start..self.start + range.end)
    }

    fn entries(&self, table: DeTable<'_>) -> Result<Vec<Entry>, Problem> {
        let mut entries = Vec::with_capacity(table.len());
        for (name, value) in table {
            let name_span = self.span(name.span());
            entries.push(Entry {
                name: name.into_inner().into_owned(),
                name_span,
                value: self.value(value)?,
            });
        }
        Ok(entries)
    }

    fn value(&self, value: Spanned<DeValue<'_>>) -> Result<Value, Problem> {
        let span = self.span(value.span());
        let out_of_range = || Problem::at(&span, "this number is out of range");
        let data = match value.into_inner() {
            DeValue::Boolean(flag) => Data::Flag(flag),
            DeValue::Integer(number) => Data::Integer(
                i64::from_str_radix(number.as_str(), number.radix()).map_err(|_| out_of_range())?,
            ),
            DeValue::Float(number) => {
                Data::Float(number.as_str().parse().map_err(|_| out_of_range())?)
            }
            DeValue::String(text) => Data::Text(text.into_owned()),
            DeValue::Datetime(time) => Data::Text(time.to_string()),
            DeValue::Array(items) => Data::List(
                items.into_iter().map(|item| self.value(item)).collect::<Result<_, _>>()?,
            ),
            DeValue::Table(table) => Data::Table(self.entries(table)?),
        };
        Ok(Value { data, span })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn document(middle: &str) -> Arc<Document> {
        let tasks = |name: &str| -> String {
            (0..2000).map(|n| format!("[task.{name}{n}]\nrun = 'é{n}'\n")).collect()
        };
        let text = format!("include = ['x']\n{}{middle}\n{}", tasks("a"), tasks("b"));
        Arc::new(Document::new("Build.toml", text))
    }

    #[test]
    fn parts_give_what_the_whole_gives() {
        let in_a_string = format!("text = '''\n{}'''", "[task.no]\n".repeat(PART_SIZE));
        for middle in ["", "[c.x]\nmodel = 1", "[task.a0.env]\nA = 1", &in_a_string] {
            let document = document(middle);
            assert!(Part::all_of(&document).len() > 4);
            let whole = Part::new(&document, 0..document.text.len()).parse().unwrap();
            let joined = document.parse().unwrap();
            assert!(joined == whole);
            let Data::Table(tasks) = &joined[1].value.data else { panic!("it is a table") };
            assert_eq!(&document.text[tasks.last().unwrap().name_span.range()], "b1999");
        }
    }

    #[test]
    fn a_mistake_is_found_across_parts() {
        for middle in ["[task.a0]\nrun = 'again'", "[include.x]", "broken"] {
            assert!(document(middle).parse().is_err(), "{middle}");
        }
    }
}

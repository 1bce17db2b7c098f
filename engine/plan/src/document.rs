//! Reads one TOML file, as editors save it.

use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use encoding_rs::{Encoding, UTF_8};
use toml::Spanned;
use toml::de::{DeTable, DeValue};
use toml_parser::lexer::TokenKind;

use crate::problem::Problem;
use crate::span::{Document, Span};
use crate::value::{Data, Entry, Value};

/// The name of a project's file.
pub const FILE_NAME: &str = "Build.toml";

/// Room for several hundred thousand targets. The TOML parser limits nesting itself.
const MAX_SIZE: u64 = 64 << 20;

/// The most keys, list items, lists and tables in a file; a task has about eight. The TOML parser
/// takes up to 600 bytes for each, so this and [`MAX_TOKENS`] keep it within 4 GB.
const MAX_ITEMS: usize = 4_000_000;

/// The most words, signs, gaps and line ends in a file. The TOML parser takes 48 bytes for each.
const MAX_TOKENS: usize = 16_000_000;

impl Document {
    /// Reads `path`, which messages call `name`.
    pub(crate) fn read(path: &Path, name: String) -> Result<Arc<Self>, Problem> {
        let unreadable = |error: std::io::Error| {
            Problem::new(format_args!("cannot read {}: {error}", path.display()))
        };
        let found = path.metadata().map_err(unreadable)?;
        if !found.is_file() {
            return Err(Problem::new(format_args!("{name} is not a file")));
        }
        if found.len() > MAX_SIZE {
            return Err(Problem::new(format_args!(
                "{name} is larger than the limit of {} MiB",
                MAX_SIZE >> 20
            )));
        }
        let mut bytes = Vec::with_capacity(found.len() as usize);
        std::fs::File::open(path)
            .and_then(|file| file.take(MAX_SIZE).read_to_end(&mut bytes))
            .map_err(unreadable)?;
        match decode(&bytes) {
            Ok(text) => Ok(Arc::new(Self { name, text })),
            Err(line) => Err(Problem::new(format_args!("{name}:{line}: this is not UTF-8 text"))
                .help("save the file as UTF-8")),
        }
    }

    /// The document's top-level table.
    pub(crate) fn parse(self: &Arc<Self>) -> Result<Vec<Entry>, Problem> {
        self.check_limits()?;
        let table = DeTable::parse(&self.text).map_err(|error| {
            let span = Span::new(self, error.span().unwrap_or_default());
            let line = self.text.lines().nth(span.line() - 1).unwrap_or_default();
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
        for (tokens, token) in toml_parser::Source::new(&self.text).lex().enumerate() {
            use TokenKind::{Comma, Dot, Equals, LeftCurlyBracket, LeftSquareBracket};
            if matches!(token.kind(), Comma | Dot | Equals | LeftCurlyBracket | LeftSquareBracket) {
                items += 1;
            }
            let (limit, what) = match () {
                () if items > MAX_ITEMS => (MAX_ITEMS, "keys, list items and tables"),
                () if tokens > MAX_TOKENS => (MAX_TOKENS, "words, signs and line ends"),
                () => continue,
            };
            let message = format!("{} has more than the limit of {limit} {what}", self.name);
            return Err(Problem::new(message).help("split it with `include`, or use a matrix"));
        }
        Ok(())
    }

    /// The text from `start` on as a value, if it is one.
    pub(crate) fn parse_value(self: &Arc<Self>, start: usize) -> Option<Value> {
        let inner = Arc::new(Self { name: self.name.clone(), text: self.text[start..].to_owned() });
        inner.value(DeValue::parse(&inner.text).ok()?).ok()
    }

    fn entries(self: &Arc<Self>, table: DeTable<'_>) -> Result<Vec<Entry>, Problem> {
        let mut entries = Vec::with_capacity(table.len());
        for (name, value) in table {
            let name_span = Span::new(self, name.span());
            entries.push(Entry {
                name: name.into_inner().into_owned(),
                name_span,
                value: self.value(value)?,
            });
        }
        Ok(entries)
    }

    fn value(self: &Arc<Self>, value: Spanned<DeValue<'_>>) -> Result<Value, Problem> {
        let span = Span::new(self, value.span());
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

/// UTF-8 or marked UTF-16, with any line ends, as plain text. Fails with the number of a bad line.
fn decode(bytes: &[u8]) -> Result<String, usize> {
    let (encoding, mark_length) = Encoding::for_bom(bytes).unwrap_or((UTF_8, 0));
    let (text, malformed) = encoding.decode_without_bom_handling(&bytes[mark_length..]);
    if malformed {
        let valid = text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default();
        return Err(valid.matches('\n').count() + 1);
    }
    // Also inside multi-line strings, where a `\r` would change a command and its key.
    Ok(if text.contains('\r') {
        text.replace("\r\n", "\n").replace('\r', "\n")
    } else {
        text.into()
    })
}

//! Places in the text of a file, for messages that point at a line.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

/// Text that problems can point into.
pub(crate) struct Document {
    pub(crate) name: String,
    pub(crate) text: String,
    /// The folder that its relative paths start from, as seen from the project's root. It is empty
    /// for the root itself.
    pub(crate) folder: String,
}

impl Document {
    /// A text whose paths start from the project's root.
    pub(crate) fn new(name: impl Into<String>, text: impl Into<String>) -> Self {
        Self { name: name.into(), text: text.into(), folder: String::new() }
    }
}

/// A stretch of a document.
#[derive(Clone)]
pub(crate) struct Span {
    pub(crate) document: Arc<Document>,
    start: u32,
    end: u32,
}

impl Span {
    /// `range` is trimmed to the text, so that a parser's guess can always be shown.
    pub(crate) fn new(document: &Arc<Document>, range: Range<usize>) -> Self {
        let [start, end] =
            [range.start, range.end].map(|at| document.text.floor_char_boundary(at) as u32);
        Self { document: document.clone(), start, end: end.max(start) }
    }

    pub(crate) fn range(&self) -> Range<usize> {
        self.start as usize..self.end as usize
    }

    pub(crate) fn line(&self) -> usize {
        self.document.text[..self.start as usize].matches('\n').count() + 1
    }
}

impl fmt::Debug for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.document.name, self.line())
    }
}

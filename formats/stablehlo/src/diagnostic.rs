//! What is wrong with a module, and where.

use std::fmt;

/// A place in the text. Both numbers start at 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    /// The line.
    pub line: usize,
    /// The byte in the line.
    pub column: usize,
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.line, self.column)
    }
}

/// One fault.
#[derive(Clone, Debug)]
pub struct Diagnostic {
    /// Where it first occurs.
    pub position: Position,
    /// What it is.
    pub message: String,
    /// How often it occurs.
    pub count: usize,
}

impl Diagnostic {
    /// A fault that occurs once.
    pub fn new(position: Position, message: impl fmt::Display) -> Self {
        Self { position, message: message.to_string(), count: 1 }
    }
}

/// All faults of a module, one a line.
#[derive(Clone, Debug, Default)]
pub struct Diagnostics {
    /// The name to show before each position.
    pub file: Option<String>,
    /// The faults.
    pub list: Vec<Diagnostic>,
}

impl Diagnostics {
    /// More distinct faults than this say nothing new.
    const MOST: usize = 200;

    /// Adds a fault, or counts it if it is known.
    pub fn push(&mut self, diagnostic: Diagnostic) {
        let room = self.list.len() < Self::MOST;
        match self.list.iter_mut().find(|known| known.message == diagnostic.message) {
            Some(known) => known.count += 1,
            None if room => self.list.push(diagnostic),
            None => {}
        }
    }
}

impl From<Diagnostic> for Diagnostics {
    fn from(diagnostic: Diagnostic) -> Self {
        Self { file: None, list: vec![diagnostic] }
    }
}

impl fmt::Display for Diagnostics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.list.len() > 1 {
            writeln!(f, "the module has {} problems", self.list.len())?;
        }
        for (number, Diagnostic { position, message, count }) in self.list.iter().enumerate() {
            if number > 0 {
                writeln!(f)?;
            }
            self.file.iter().try_for_each(|file| write!(f, "{file}:"))?;
            write!(f, "{position}: {message}")?;
            if *count > 1 {
                write!(f, " ({count} times)")?;
            }
        }
        Ok(())
    }
}

impl std::error::Error for Diagnostics {}

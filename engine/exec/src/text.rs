//! Arguments and variables that mention folders whose place is not known yet.

use std::ffi::OsString;
use std::ops::Add;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Result;
use serde::Serialize;

/// One segment of a [`Text`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub enum Segment {
    /// Text that stands for itself. No character in it has a special meaning.
    Literal(String),
    /// The absolute path of the job's folder.
    Work,
    /// The absolute path of the job's tool with this name.
    Tool(String),
}

/// An argument or a variable's value. Build one with `+`: `tool.path("lib") + ":" + Text::work()`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Text(pub Vec<Segment>);

impl Text {
    /// The absolute path of the job's folder.
    pub fn work() -> Self {
        Self(vec![Segment::Work])
    }

    /// `texts` joined by colons, as in `PATH`.
    pub fn search_path(texts: impl IntoIterator<Item = Text>) -> Self {
        texts.into_iter().reduce(|all, next| all + ":" + next).unwrap_or_default()
    }

    /// The text with `place` giving the path of each segment that is not a literal.
    pub fn expand(&self, place: impl Fn(&Segment) -> Result<OsString>) -> Result<OsString> {
        let expand = |segment: &Segment| match segment {
            Segment::Literal(text) => Ok(text.into()),
            other => place(other),
        };
        self.0.iter().map(expand).collect()
    }
}

impl From<String> for Text {
    fn from(text: String) -> Self {
        Self(vec![Segment::Literal(text)])
    }
}

impl From<&str> for Text {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl From<&String> for Text {
    fn from(text: &String) -> Self {
        text.clone().into()
    }
}

impl<T: Into<Text>> Add<T> for Text {
    type Output = Self;

    fn add(mut self, other: T) -> Self {
        self.0.extend(other.into().0);
        self
    }
}

/// Whether `path` means itself when a tool pastes it, unquoted, into a shell command or a list.
pub fn is_shell_safe(path: &Path) -> bool {
    let plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"/._-".contains(byte);
    path.is_absolute() && path.as_os_str().as_bytes().iter().all(plain)
}

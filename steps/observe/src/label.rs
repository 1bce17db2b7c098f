//! Names for what a task used outside its folder. They enter its key, and `explain` shows them.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fmt::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

const PORTABLE_CONTENT: &str = "the text of ";
const ENTRY: &str = "the entry ";
const LISTING: &str = "the listing of ";
const WITHOUT: &str = "\twithout ";
const TOOL_PLACE: &str = "the place of tool ";
const FARM: &str = "the farm's platform";
const CONFINEMENT: &str = "the lack of observing";

/// One thing that a task's result depends on. A path is absolute, or starts with `.`, the project.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Label {
    /// A file's bytes, and whether it can be run.
    Content(PathBuf),
    /// The same, with the project's own path taken out of the bytes.
    PortableContent(PathBuf),
    /// Whether there is such a path, its type and size, and where it leads if it is a link.
    Entry(PathBuf),
    /// The names in a folder, without some.
    Listing(PathBuf, BTreeSet<OsString>),
    /// Where the tool with this name lies.
    ToolPlace(String),
    /// `[remote] platform`, which stands for the files of a farm's workers.
    Farm,
    /// That this machine cannot observe. No machine that can uses a result with this label.
    Confinement,
}

impl Label {
    /// Reads what [`Display`](fmt::Display) wrote.
    pub(crate) fn parse(text: &str) -> Self {
        if let Some(path) = text.strip_prefix(PORTABLE_CONTENT) {
            Self::PortableContent(unescape(path).into())
        } else if let Some(path) = text.strip_prefix(ENTRY) {
            Self::Entry(unescape(path).into())
        } else if let Some(rest) = text.strip_prefix(LISTING) {
            let mut parts = rest.split(WITHOUT).map(unescape);
            Self::Listing(parts.next().unwrap_or_default().into(), parts.collect())
        } else if let Some(name) = text.strip_prefix(TOOL_PLACE) {
            Self::ToolPlace(name.to_owned())
        } else {
            match text {
                FARM => Self::Farm,
                CONFINEMENT => Self::Confinement,
                path => Self::Content(unescape(path).into()),
            }
        }
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Content(path) => write_escaped(f, "", path.as_ref()),
            Self::PortableContent(path) => write_escaped(f, PORTABLE_CONTENT, path.as_ref()),
            Self::Entry(path) => write_escaped(f, ENTRY, path.as_ref()),
            Self::Listing(path, without) => {
                write_escaped(f, LISTING, path.as_ref())?;
                without.iter().try_for_each(|name| write_escaped(f, WITHOUT, name))
            }
            Self::ToolPlace(name) => write!(f, "{TOOL_PLACE}{name}"),
            Self::Farm => f.write_str(FARM),
            Self::Confinement => f.write_str(CONFINEMENT),
        }
    }
}

/// Writes `prefix` and `name`, with `%XX` for `%`, control characters and bytes that are not UTF-8.
fn write_escaped(f: &mut fmt::Formatter<'_>, prefix: &str, name: &OsStr) -> fmt::Result {
    f.write_str(prefix)?;
    for chunk in name.as_bytes().utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '%' | '\0'..' ' => write!(f, "%{:02X}", character as u8)?,
                _ => f.write_char(character)?,
            }
        }
        chunk.invalid().iter().try_for_each(|byte| write!(f, "%{byte:02X}"))?;
    }
    Ok(())
}

fn unescape(text: &str) -> OsString {
    OsString::from_vec(percent_encoding::percent_decode_str(text).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_name_comes_back_from_its_label() {
        let odd = OsStr::from_bytes(b"/%41 \xff\n\twithout \xc3\xa8");
        for label in [
            Label::Content(odd.into()),
            Label::PortableContent(odd.into()),
            Label::Entry(odd.into()),
            Label::Listing(odd.into(), [odd.into(), "b".into()].into()),
            Label::ToolPlace("a b".into()),
            Label::Farm,
            Label::Confinement,
        ] {
            assert_eq!(Label::parse(&label.to_string()), label);
        }
    }
}

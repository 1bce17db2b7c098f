//! Reads one TOML file, as editors save it.

use std::io::Read;
use std::path::Path;

use encoding_rs::{Encoding, UTF_8};

use crate::problem::Problem;
use crate::span::Document;

/// The name of a project's file.
pub const FILE_NAME: &str = "Build.toml";

/// Room for several hundred thousand targets. The TOML parser limits nesting itself.
const MAX_SIZE: u64 = 64 << 20;

impl Document {
    /// Reads `path`, which messages call `name`.
    pub(crate) fn read(path: &Path, name: String) -> Result<Self, Problem> {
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
            Ok(text) => Ok(Self::new(name, text)),
            Err(line) => Err(Problem::new(format_args!("{name}:{line}: this is not UTF-8 text"))
                .help("save the file as UTF-8")),
        }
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

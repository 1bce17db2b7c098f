//! The compiler's request for a kernel, and the answers to one.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail};

/// The statuses with which the kernel compiler says that a tile size does not fit local or L2
/// memory. They are answers, not failures: the compiler goes on to a smaller size.
pub(super) const DOES_NOT_FIT: [i32; 2] = [17, 26];

/// What came of building a kernel.
#[derive(Clone)]
pub(crate) enum Answer {
    /// The name of the kernel, and the bytes of its shared library.
    Built { function: String, library: Arc<[u8]> },
    /// One of [`DOES_NOT_FIT`].
    DoesNotFit(i32),
}

/// What the compiler asked its build script for.
pub(crate) struct Request {
    /// The name of the entry in the compiler's cache.
    pub entry: u64,
    pub source: String,
    pub function: String,
    /// The chip, the constant arguments and the kind of build.
    pub options: Vec<String>,
}

impl Request {
    /// Reads the script's arguments, each ended by a zero byte.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let words: Vec<_> =
            str::from_utf8(bytes)?.split_terminator('\0').map(String::from).collect();
        let [source, function, _headers, folder, options @ ..] = &words[..] else {
            bail!("this compiler asks for its kernels in a way that mlkiln does not know");
        };
        let entry = Path::new(folder).file_name().and_then(|name| name.to_str()?.parse().ok());
        let plain = function.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let entry = entry
            .filter(|_| plain)
            .with_context(|| format!("cannot place the kernel {function}"))?;
        Ok(Self {
            entry,
            source: source.clone(),
            function: function.clone(),
            options: options.to_vec(),
        })
    }
}

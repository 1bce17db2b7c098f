//! Keeps the values of a job's secret and passed variables out of all that is stored or shown.

use std::io::{self, Read, Write};
use std::path::Path;

use anyhow::{Result, ensure};
use memchr::memmem;

use crate::{Job, Segment, Workspace};

/// A shorter value, such as `1` or `release`, would be found in texts that do not come from it.
const SHORTEST_MASKED_VALUE: usize = 8;

/// What the user has declared a secret is protected from this length on.
const SHORTEST_DECLARED_SECRET: usize = 4;

/// Stands for a value in a log.
const MASK: &[u8] = b"***";

/// Replaces values in a stream of bytes, also where a value is cut between two writes.
pub(crate) struct Masker {
    values: Vec<Vec<u8>>,
    /// The end of the stream, which may be the start of a value.
    held: Vec<u8>,
    has_masked: bool,
}

impl Masker {
    /// Masks the job's secrets and passed values.
    pub(crate) fn of(job: &Job<'_>) -> Self {
        let passed =
            job.passed.iter().filter_map(|name| job.env.get(name)).flat_map(|text| &text.0);
        let passed = passed.filter_map(|segment| match segment {
            Segment::Literal(value) => Some(value),
            _ => None,
        });
        // A shell's trace shows a value with quotes or line ends in pieces.
        let values = job.secrets.values().chain(passed);
        let pieces =
            values.flat_map(|value| value.split(['\n', '\r', '\'']).chain([value.as_str()]));
        let long = pieces.filter(|value| value.len() >= SHORTEST_MASKED_VALUE);
        Self::new(long.chain(protected_secrets(job).map(|(_, value)| value)))
    }

    fn new<'a>(values: impl IntoIterator<Item = &'a str>) -> Self {
        let mut values: Vec<Vec<u8>> = values.into_iter().map(Vec::from).collect();
        values.sort_by_key(|value| std::cmp::Reverse(value.len()));
        values.dedup();
        Self { values, held: Vec::new(), has_masked: false }
    }

    /// Takes the next bytes of the stream, and gives those that are ready. No bytes end the stream.
    pub(crate) fn mask(&mut self, bytes: &[u8]) -> Vec<u8> {
        self.held.extend_from_slice(bytes);
        let longest = self.values.first().filter(|_| !bytes.is_empty()).map_or(0, Vec::len);
        let undecided = self.held.len().saturating_sub(longest);
        let mut found: Vec<_> = (self.values.iter())
            .flat_map(|value| memmem::find_iter(&self.held, value).map(|at| (at, at + value.len())))
            .filter(|&(start, _)| start < undecided)
            .collect();
        found.sort_unstable();
        let mut ready = Vec::new();
        let mut done = 0;
        for (start, end) in found {
            if start >= done {
                ready.extend_from_slice(&self.held[done..start]);
                ready.extend_from_slice(MASK);
            }
            done = done.max(end);
            self.has_masked = true;
        }
        let end = done.max(undecided);
        ready.extend_from_slice(&self.held[done..end]);
        self.held.drain(..end);
        ready
    }

    /// Copies all of `from` to `to`, masked.
    pub(crate) fn copy(&mut self, mut from: impl Read, mut to: impl Write) -> io::Result<()> {
        let mut buffer = vec![0; 1 << 16];
        loop {
            let length = from.read(&mut buffer)?;
            to.write_all(&self.mask(&buffer[..length]))?;
            if length == 0 {
                return Ok(());
            }
        }
    }
}

/// The name and the trimmed value of each secret of `job` that is long enough to be looked for.
fn protected_secrets<'a>(job: &'a Job<'_>) -> impl Iterator<Item = (&'a str, &'a str)> {
    let secrets = job.secrets.iter().map(|(name, value)| (name.as_str(), value.trim()));
    secrets.filter(|(_, value)| value.len() >= SHORTEST_DECLARED_SECRET)
}

/// The name of a secret of `job` whose value is in `path`.
pub fn secret_in<'a>(job: &'a Job<'_>, path: &Path) -> Option<&'a str> {
    let path = path.as_os_str().as_encoded_bytes();
    let is_in_path = |value: &str| memmem::find(path, value.as_bytes()).is_some();
    protected_secrets(job).find(|(_, value)| is_in_path(value)).map(|(name, _)| name)
}

/// Fails if the name or content of an output holds the value of a secret.
pub fn check_outputs(job: &Job<'_>, workspace: &Workspace) -> Result<()> {
    for (name, value) in protected_secrets(job) {
        for output in job.outputs.iter().chain(&job.optional_outputs) {
            let mut masker = Masker::new([value]);
            if !workspace.path(output).exists() {
                continue;
            }
            for entry in workspace.walk(output) {
                let entry = entry?;
                let file_name = entry.path().strip_prefix(workspace.folder())?.as_os_str();
                masker.copy(file_name.as_encoded_bytes(), io::sink())?;
                if entry.file_type().is_file() {
                    masker.copy(fs_err::File::open(entry.path())?, io::sink())?;
                }
                ensure!(
                    !masker.has_masked,
                    "the output `{output}` holds the value of the secret {name}, so nothing was \
                     stored\nkeep it out of the output; if it is no secret, move {name} to `env`"
                );
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::Masker;

    #[test]
    fn a_value_is_masked_wherever_the_stream_is_cut() {
        let text = b"a secret-value, secret-value-2 and no.secret-value";
        for size in 1..text.len() {
            let mut masker = Masker::new(["secret-value", "secret-value-2"]);
            let pieces = text.chunks(size).chain([&[][..]]);
            let masked: Vec<u8> = pieces.flat_map(|piece| masker.mask(piece)).collect();
            assert_eq!(masked, b"a ***, *** and no.***", "{size}");
        }
    }
}

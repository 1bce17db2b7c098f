//! Sizes as people write them, and room on a disk.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};

/// A number of bytes. It reads `500M`, `1.5 GB` and `2GiB`, and is shown in decimal units.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

const PREFIXES: [&str; 5] = ["", "k", "M", "G", "T"];

impl FromStr for Size {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let lower = text.trim().to_ascii_lowercase();
            let (number, unit) =
                lower.split_at(lower.find(char::is_alphabetic).unwrap_or(lower.len()));
            let unit = unit.strip_suffix('b').unwrap_or(unit);
            let (prefix, base) =
                unit.strip_suffix('i').map_or((unit, 1000_f64), |rest| (rest, 1024.0));
            let power = PREFIXES.iter().position(|known| known.eq_ignore_ascii_case(prefix))?;
            let bytes = number.trim().parse::<f64>().ok()? * base.powi(power as i32);
            (0.0..u64::MAX as f64).contains(&bytes).then_some(Self(bytes as u64))
        };
        parse().with_context(|| format!("`{text}` is not a size such as 500MB or 20GiB"))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.0.max(1).ilog10() as usize / 3).min(PREFIXES.len() - 1) {
            0 => write!(f, "{} B", self.0),
            power => {
                write!(f, "{:.1} {}B", self.0 as f64 / 1000_f64.powi(power as i32), PREFIXES[power])
            }
        }
    }
}

/// The bytes that can still be written at `path`, which need not exist yet.
pub fn free_space(path: &Path) -> Option<u64> {
    let found = path.ancestors().find_map(|folder| rustix::fs::statvfs(folder).ok())?;
    // Some network and FUSE file systems report no size at all.
    (found.f_blocks > 0).then(|| found.f_bavail.saturating_mul(found.f_frsize))
}

/// Fails, with advice, unless `needed` bytes are free at `path`.
pub fn ensure_space(path: &Path, needed: u64) -> Result<()> {
    let free = if needed == 0 { None } else { free_space(path) }.unwrap_or(u64::MAX);
    ensure!(
        free >= needed,
        "not enough disk space at {}: about {} is needed and {} is free; \
         make room, for instance with `mlkiln cache gc --max-size SIZE`",
        path.display(),
        Size(needed),
        Size(free)
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        for (text, bytes) in [
            ("0", 0),
            ("12b", 12),
            ("500M", 500_000_000),
            (" 1.5 GB", 1_500_000_000),
            ("2KiB", 2048),
        ] {
            assert_eq!(text.parse::<Size>().unwrap(), Size(bytes));
        }
        for text in ["", "GB", "-1", "1 parsec", "nan", "99999999T"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
        assert_eq!(Size(124_300_000).to_string(), "124.3 MB");
    }
}

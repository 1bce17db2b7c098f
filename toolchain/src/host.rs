//! Programs that the machine itself must provide.

use std::path::PathBuf;

use anyhow::{Result, ensure};

/// Finds each of `names`, or names all that are missing. `purpose` ends the sentence "... needed to".
pub fn require(names: &[&str], purpose: &str) -> Result<Vec<PathBuf>> {
    let found: Vec<_> = names.iter().map(|name| mlkiln_exec::find_program(name)).collect();
    let missing = names.iter().zip(&found).filter(|(_, path)| path.is_none());
    let missing: Vec<_> = missing.map(|(name, _)| *name).collect();
    ensure!(
        missing.is_empty(),
        "not on PATH, but needed to {purpose}: `{}`\n\
         on Debian and Ubuntu, run `apt install {}`",
        missing.join("`, `"),
        missing.iter().map(|name| debian_package(name)).collect::<Vec<_>>().join(" ")
    );
    Ok(found.into_iter().flatten().collect())
}

fn debian_package(program: &str) -> &str {
    match program {
        "cc" => "gcc",
        "c++" => "g++",
        "pip" => "python3-pip",
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_missing_programs_are_named_at_once() {
        let error = require(&["no-such-a", "sh", "no-such-b"], "test").unwrap_err().to_string();
        assert!(error.contains("to test: `no-such-a`, `no-such-b`"), "{error}");
    }
}

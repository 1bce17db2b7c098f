//! What `eval` and `estimate` share: which targets they take, and how they end.

use anyhow::{Result, bail};
use mlkiln_plan::commands::{MeasureCommand, Selected};
use mlkiln_plan::{BuildFile, Problem};

use crate::comparison::Comparison;
use crate::console::{self, count};
use crate::exit::{self, Shown};
use crate::parts::{Slot, TargetFlags};

/// The targets that `words` name and that have the `command`; with no words, all that have it.
/// Each word must name at least one.
pub fn select<S: Slot<Part = MeasureCommand>>(
    file: &BuildFile,
    words: &[String],
    command: &str,
) -> Result<Vec<Selected>> {
    let served = |words: &[String]| -> Result<Vec<usize>> {
        let mut targets = file.select(words)?;
        targets.retain(|&target| TargetFlags::<S>::serves(file.targets()[target].kind));
        Ok(targets)
    };
    let kinds = TargetFlags::<S>::kinds("");
    let help = format!("`mlkiln {command}` takes those alone; `mlkiln list` shows the targets");
    for word in words {
        if served(std::slice::from_ref(word))?.is_empty() {
            bail!(Problem::new(format_args!("`{word}` is no {kinds} target")).help(help));
        }
    }
    let targets = served(words)?;
    if targets.is_empty() {
        bail!(Problem::new(format_args!("the project has no {kinds} target")).help(help));
    }
    Ok(targets.into_iter().map(|target| Selected { target, pieces: None }).collect())
}

/// Fails if a selected target has no row. Its kind has said why.
pub fn ensure_all_measured(comparison: &Comparison, selected: &[Selected]) -> Result<()> {
    let missing = selected.len() - comparison.rows.len();
    if missing > 0 {
        console::error(format_args!(
            "no figures for {missing} of {}",
            count(selected.len(), "target")
        ));
        bail!(Shown(exit::FAILED));
    }
    Ok(())
}

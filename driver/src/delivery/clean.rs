//! Removing from `out/` what a project delivered, and nothing else.

use anyhow::Result;
use mlkiln_plan::BuildFile;

use super::change::withdraw;
use super::out_folder::OutFolder;
use super::{owner, pieces};

/// Removes the outputs of the named `targets`; with `None`, of all that the project has ever had.
/// Gives the number of outputs removed.
///
/// A copy of a delivered folder stays: its manifest names another target than the folder does.
pub fn clean(file: &BuildFile, targets: Option<Vec<String>>) -> Result<usize> {
    let out = OutFolder::of(file.root());
    let targets = targets.unwrap_or_else(|| {
        let entries = out.path.read_dir().into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
    });
    let clean_target =
        |target: &String| clean_target(&out, target, file.index_of(target).is_some());
    let removed = targets.iter().map(clean_target).sum();
    out.sweep();
    removed
}

fn clean_target(out: &OutFolder, target: &str, is_defined: bool) -> Result<usize> {
    let is_ours = || owner::is_ours(out, target, is_defined);
    if !is_ours() {
        return Ok(0);
    }
    let mut removed = 0;
    for folder in pieces::folders_in(out, target).iter().map(String::as_str).chain([target]) {
        removed += withdraw(out, folder, |manifest| {
            let could_be_a_copy = manifest.target.is_empty() && !is_defined;
            manifest.is_of(target) && !could_be_a_copy && is_ours()
        })?;
    }
    owner::release(out, target);
    Ok(removed)
}

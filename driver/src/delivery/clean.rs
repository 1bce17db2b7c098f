//! Removing from `out/` what a project delivered, and nothing else.

use anyhow::Result;
use mlkiln_plan::BuildFile;
use mlkiln_plan::manifest::Manifest;

use super::change::withdraw;
use super::out_folder::OutFolder;
use super::{owner, pieces};

/// Removes the outputs of the named `targets`; with `None`, of all that the project has ever had.
/// Gives the number of outputs removed.
///
/// A copy of a delivered folder stays: its manifest names another target than the folder does.
pub fn clean(file: &BuildFile, targets: Option<Vec<String>>) -> Result<usize> {
    let out = OutFolder::of(file.root());
    let is_all = targets.is_none();
    let targets = targets.unwrap_or_else(|| {
        let entries = out.path.read_dir().into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
    });
    let clean_target =
        |target: &String| clean_target(&out, target, file.index_of(target).is_some());
    let removed = targets.iter().map(clean_target).sum();
    out.sweep();
    out.tidy(is_all);
    removed
}

/// The sorted names of the targets that this project has delivered and does not have any more.
pub fn leftovers(file: &BuildFile) -> Vec<String> {
    leftovers_where(file, |_| true)
}

/// The [leftovers] of the Build.toml that the command was started at, and of those below it.
pub fn leftovers_in_scope(file: &BuildFile) -> Vec<String> {
    leftovers_where(file, |manifest| file.has_in_scope(&manifest.defined_in))
}

fn leftovers_where(file: &BuildFile, is_wanted: impl Fn(&Manifest) -> bool) -> Vec<String> {
    let out = OutFolder::of(file.root());
    let entries = out.path.read_dir().into_iter().flatten().flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    let was_delivered = |name: &String| {
        let folders = [name.clone()].into_iter().chain(pieces::folders_in(&out, name));
        let mut manifests = folders.filter_map(|it| Manifest::in_folder(&out.path.join(it)));
        manifests.any(|manifest| manifest.target == *name && is_wanted(&manifest))
            && owner::is_ours(&out, name, false)
    };
    let mut gone: Vec<_> =
        names.filter(|name| file.index_of(name).is_none()).filter(was_delivered).collect();
    gone.sort_unstable();
    gone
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

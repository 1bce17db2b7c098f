//! A task's inputs on the Hugging Face hub. They are keyed by their pinned hashes, and downloaded
//! only if the task runs.

use std::sync::Arc;

use anyhow::{Result, bail};
use mlkiln_cache::TreePath;
use mlkiln_hub::{HubFile, Spec};
use mlkiln_plan::{Planner, Settings, WILDCARDS};

use crate::pattern::Pattern;

/// One file that an input `hf:ORG/NAME/PATH` takes.
pub(crate) struct HubInput {
    pub(crate) file: Arc<HubFile>,
    /// Where it lies in the command's folder, unless that is [`full_name`](Self::full_name).
    pub(crate) path: TreePath,
    /// `hf:ORG/NAME/FILE`, with the revision if one was written.
    pub(crate) full_name: TreePath,
}

/// The files of `written`, which is `spec`: one file, or those of a folder or a glob.
pub(crate) fn find(
    planner: &Planner,
    settings: &Settings,
    written: &str,
    spec: Result<Spec>,
) -> Result<Vec<HubInput>> {
    let problem = |message: String| settings.item_problem("inputs", written, message);
    let spec = spec.map_err(|error| problem(format!("{error:#}")))?;
    let Some(path) = spec.path() else {
        bail!(
            problem(format!("`{written}` names no file"))
                .help("write hf:ORG/NAME/FILE, or hf:ORG/NAME/** for all its files")
        );
    };
    let pattern = Pattern::new(path).map_err(|error| problem(error.to_string()))?;
    let snapshot = mlkiln_hub::snapshot(planner, &spec)?;
    let revision = written.find('@').map_or("", |at| &written[at..]);
    // A command that names the repository expects the spelling of Build.toml.
    let repository = format!("{}{}/", spec.prefix(), spec.repo());
    let is_spelt_out = settings.texts("run").iter().any(|word| word.contains(&repository));
    let mut inputs = Vec::new();
    for file in snapshot.files.iter().filter(|file| pattern.matches(&file.name)) {
        let full_name = TreePath::new(format!("{repository}{}{revision}", file.name))?;
        let path = if is_spelt_out { full_name.clone() } else { TreePath::new(&*file.name)? };
        inputs.push(HubInput { file: file.clone(), path, full_name });
    }
    if inputs.is_empty() {
        let verb = if path.contains(WILDCARDS) { "that matches " } else { "" };
        let problem = problem(format!("{} has no file {verb}`{path}`", spec.without_path()));
        bail!(problem.suggest(path, snapshot.files.iter().map(|file| file.name.as_str())));
    }
    Ok(inputs)
}

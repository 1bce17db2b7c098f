//! `mlkiln cache export` and `mlkiln cache import`.

use std::path::Path;

use anyhow::Result;
use mlkiln_cache::{Blob, Size};
use mlkiln_exec::{Runner, check_interrupt};
use mlkiln_graph::{Options, Visit};
use mlkiln_remote::bundle;

use crate::cli::Global;
use crate::console::{answer, count};
use crate::project::{Project, open_store};
use crate::request::Request;

/// Exports what the cache holds for `words`. It runs after failed builds too, so a target that
/// cannot be planned costs only a warning.
pub fn export(
    global: &Global,
    file: &Path,
    words: &[String],
    max_size: Option<Size>,
    no_link: bool,
) -> Result<()> {
    let mut project = Project::open_with(global, no_link)?;
    project.remotes.stop_uploads();
    let targets = Request::targets(&project, words)?;
    for (target, error) in project.planner.plan(&targets)? {
        mlkiln_exec::warn(format_args!("leaving out `{}`: {error:#}", project.name_of(target)));
    }
    let roots: Vec<_> = Request::all(&project, words)?.iter().map(|request| request.root).collect();
    let (store, runner) = (project.store(), Runner::new(project.store().clone()));
    let options = Options {
        dry_run: true,
        keep_going: true,
        visit_needs: true,
        ..Options::new(&runner, &project.history)
    };
    let outcome = mlkiln_graph::build(project.planner.graph(), &roots, &options);
    check_interrupt()?;

    let keys: Vec<_> =
        outcome.visits.iter().filter_map(Visit::key).chain(store.memo_keys()).collect();
    let reached = roots.iter().filter_map(|root| outcome.reached.get(root));
    let outputs: Vec<Vec<Blob>> = reached.map(|record| record.sections().collect()).collect();
    store.prefetch(outputs.iter().flatten().copied())?;
    let moved =
        bundle::export(store, &keys, &outputs, max_size.map_or(u64::MAX, |size| size.0), file)?;
    answer(format_args!(
        "exported {} to {} ({})",
        count(moved.results, "result"),
        file.display(),
        Size(moved.bytes)
    ));
    if moved.left_out > 0 {
        answer(format_args!(
            "left out {} that did not fit; a build makes what it needs of that",
            Size(moved.left_out)
        ));
    }
    Ok(())
}

pub fn import(file: &Path) -> Result<()> {
    let moved = bundle::import(&open_store()?, file)?;
    answer(format_args!(
        "imported {} from {} ({})",
        count(moved.results, "result"),
        file.display(),
        Size(moved.bytes)
    ));
    Ok(())
}

//! `mlkiln cache export` and `mlkiln cache import`.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, ensure};
use mlkiln_cache::{Blob, Size};
use mlkiln_driver::project::Narrowing;
use mlkiln_driver::request::Request;
use mlkiln_driver::survey::add_cached_pieces;
use mlkiln_exec::{Runner, check_interrupt};
use mlkiln_graph::{Options, Visit};
use mlkiln_remote::bundle;

use crate::cli::Global;
use crate::console::{answer, count};
use crate::project::{Project, open_store};

/// Exports what the cache holds for `words`. It runs after failed builds too, so it writes what
/// it can. But a bundle that exists is not replaced by one that is empty or lacks a whole target.
pub fn export(
    global: &Global,
    file: &Path,
    words: &[String],
    max_size: Option<Size>,
    no_link: bool,
) -> Result<()> {
    let project = Project::open_with(global, &Narrowing { no_link, ..Narrowing::default() })?;
    project.remotes.stop_uploads();
    let targets = Request::targets(&project, words)?;
    let unplanned = project.planner.plan(&targets)?;
    for (target, error) in &unplanned {
        mlkiln_exec::warn(format_args!("cannot export `{}`: {error:#}", project.name_of(*target)));
    }
    add_cached_pieces(&project, &targets)?;
    let roots: Vec<_> = Request::all(&project, words)?.iter().map(|request| request.root).collect();
    let store = project.store();
    let runner = Runner::new(project.store().clone());
    let options = Options {
        dry_run: true,
        keep_going: true,
        visit_needs: true,
        ..Options::new(&runner, &project.history)
    };
    let outcome = mlkiln_graph::build(project.planner.graph(), &roots, &options);
    check_interrupt()?;

    let failures: Vec<_> = outcome
        .visits
        .iter()
        .filter_map(|visit| Some((&visit.id, visit.failure.as_ref()?)))
        .collect();
    for (node, failure) in &failures {
        mlkiln_exec::warn(format_args!("cannot export `{node}`: {:#}", failure.error));
    }
    let is_complete = unplanned.is_empty() && failures.is_empty();
    let has_results = outcome.visits.iter().any(|visit| visit.record.is_some());
    let standard_output = is_standard_output(file);
    if file.metadata().is_ok_and(|old| old.is_file() && old.len() > 0) {
        let kept = format!("{} is left as it was", file.display());
        ensure!(
            is_complete,
            "{kept}, as not all targets can be planned; mend or leave out those above"
        );
        ensure!(
            has_results,
            "{kept}, as the cache has no result for these targets; build them first"
        );
    }
    ensure!(is_complete || has_results, "there is nothing to export; mend the targets above");

    // Asking for them makes the outputs' digests travel, so that `--base` can show them.
    for content in outcome.reached.values().flat_map(|record| record.outputs.values()) {
        store.known_digest_of_bytes(content)?;
    }
    let keys: Vec<_> =
        outcome.visits.iter().filter_map(Visit::key).chain(store.memo_keys()).collect();
    let reached = roots.iter().filter_map(|root| outcome.reached.get(root));
    let outputs: Vec<Vec<Blob>> = reached.map(|record| record.sections().collect()).collect();
    store.prefetch(outputs.iter().flatten().copied())?;
    let moved =
        bundle::export(store, &keys, &outputs, max_size.map_or(u64::MAX, |size| size.0), file)?;
    // A line on standard output would end up inside a bundle that goes there.
    let say = |line: String| {
        if standard_output { mlkiln_exec::status("Bundle", line) } else { answer(line) }
    };
    say(format!(
        "exported {} to {} ({})",
        count(moved.results, "result"),
        file.display(),
        Size(moved.bytes)
    ));
    if moved.left_out > 0 {
        say(format!(
            "left out {} that did not fit; a build makes what it needs of that",
            Size(moved.left_out)
        ));
    }
    Ok(())
}

fn is_standard_output(file: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
    identity(file).is_some_and(|id| Some(id) == identity(Path::new("/dev/stdout")))
}

/// Adds the bundle `file` to the cache.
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

//! What a project needs of a cache to be built as it is today, with nothing to run.

use std::collections::HashSet;

use anyhow::Result;
use mlkiln_cache::CacheKey;
use mlkiln_graph::Visit;
use mlkiln_plan::manifest::Output;

use crate::makers;
use crate::project::Project;
use crate::survey::{Look, dry_run};

/// The keys of all results and entries that the targets of `project` use, whether or not they are
/// built by default. Fails if one cannot be planned, since its keys would be missing.
pub fn needed_keys(project: &mut Project) -> Result<HashSet<CacheKey>> {
    project.remotes.stop_uploads();
    let targets: Vec<_> = (0..project.planner.file().targets().len()).collect();
    project.plan_all(&targets)?;
    let plans = targets.iter().filter_map(|&target| project.planner.plan_of(target));
    let roots: Vec<_> = plans.map(|plan| plan.root).collect();
    let outcome = dry_run(&project.planner, &project.history, &roots, Look::WithNeeds)?;

    let store = project.store();
    let mut keys: HashSet<_> = outcome.visits.iter().filter_map(Visit::key).collect();
    for content in outcome.reached.values().flat_map(|result| result.outputs.values()) {
        let digest = store.known_digest_of_bytes(content)?;
        keys.extend(digest.map(|blake3| makers::key_of(Output { size: content.size(), blake3 })));
    }
    keys.extend(store.memo_keys());
    Ok(keys)
}

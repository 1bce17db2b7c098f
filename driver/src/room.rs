//! The check for disk space before a build starts.

use anyhow::Result;
use mlkiln_cache::{ensure_space, free_space};
use mlkiln_plan::OUT;

use crate::project::Project;
use crate::request::Request;

/// Refuses a build that cannot fit, going by the least size of its targets. Whether one that might
/// fit does so is checked again before each node and each delivery.
pub fn ensure_room(project: &Project, requests: &[Request]) -> Result<()> {
    let out = project.planner.root().join(OUT);
    // A folder that exists may hold most of its outputs already.
    let sized = requests.iter().filter_map(|request| {
        let plan =
            project.planner.plan_of(request.target).filter(|plan| plan.root == request.root)?;
        (plan.least_size > 0 && !out.join(&request.folder).exists()).then_some(plan.least_size)
    });
    let sizes: Vec<_> = sized.collect();
    ensure_space(&out, sizes.iter().sum())?;
    // Variants share their weights in the cache, and it may hold them already.
    let store = project.store();
    let largest = sizes.into_iter().max().unwrap_or_default();
    if free_space(store.folder()).is_some_and(|free| free < largest) {
        ensure_space(store.folder(), largest.saturating_sub(store.usage().bytes))?;
    }
    Ok(())
}

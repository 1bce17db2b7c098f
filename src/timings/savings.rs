//! How much work the cache and linking spared a build.

use std::collections::HashMap;

use mlkiln_graph::{Status, Visit};

use super::picture::Shade;

/// Seconds of work that the cache saved: what its results took when they were made.
pub fn saved_by_cache(visits: &[Visit]) -> f32 {
    let reused =
        visits.iter().filter(|visit| matches!(visit.status, Status::Cached | Status::Downloaded));
    let costs = reused.filter_map(|visit| Some(visit.record.as_ref()?.cost));
    costs.fold(0.0, |sum, cost| sum + cost.seconds + cost.helper_seconds)
}

/// Seconds that linking saved: each linked piece would have taken as long as its template did.
pub fn saved_by_linking(visits: &[Visit]) -> f32 {
    let templates = visits.iter().filter(|visit| visit.id.step() == Some("template"));
    let costs: HashMap<_, _> = templates.clone().map(|visit| (&visit.id, cost(visit))).collect();
    let linked = visits.iter().filter(|visit| Shade::of(visit) == Shade::Linked);
    let spared: f32 =
        linked.flat_map(|visit| &visit.after).filter_map(|(_, id)| costs.get(id)).sum();
    // A cached template has been counted as the cache's saving.
    (spared - templates.map(cost).sum::<f32>()).max(0.0)
}

/// The seconds that a node's result took when it was made.
fn cost(visit: &Visit) -> f32 {
    visit.record.as_ref().map_or(0.0, |record| record.cost.seconds)
}

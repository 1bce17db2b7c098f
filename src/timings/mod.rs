//! `--timings`: a picture of one build, as a page and as a Chrome trace.

mod page;
mod trace;

use std::collections::HashMap;
use std::path::Path;

use anyhow::Result;
use mlkiln_cache::write_atomically;
use mlkiln_graph::{Status, Visit};

/// The files' names in `out/`.
pub const PAGE: &str = "mlkiln-timings.html";
pub const TRACE: &str = "mlkiln-trace.json";

/// What a colour stands for, from least to most worth noticing.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Shade {
    Cached,
    Downloaded,
    Linked,
    Ran,
    Skipped,
    Failed,
}

impl Shade {
    const ALL: [Self; 6] =
        [Self::Ran, Self::Linked, Self::Cached, Self::Downloaded, Self::Failed, Self::Skipped];

    fn of(visit: &Visit) -> Self {
        match visit.status {
            Status::Ran if visit.method == Some("linked") => Self::Linked,
            Status::Ran => Self::Ran,
            Status::Cached => Self::Cached,
            Status::Downloaded => Self::Downloaded,
            Status::Failed => Self::Failed,
            Status::Skipped | Status::WouldRun | Status::MayRun => Self::Skipped,
        }
    }

    fn name(self) -> &'static str {
        ["cached", "downloaded", "linked", "ran", "skipped", "failed"][self as usize]
    }
}

/// Writes the page to `page`, and the trace beside it.
pub fn write(page: &Path, visits: &[Visit], seconds: f32) -> Result<()> {
    let trace = if page.ends_with(PAGE) {
        page.with_file_name(TRACE)
    } else {
        page.with_extension("trace.json")
    };
    write_atomically(page, page::render(visits, seconds)?.as_bytes())?;
    write_atomically(&trace, &serde_json::to_vec(&trace::events(visits))?)?;
    mlkiln_exec::status("Timings", format_args!("{} and {}", page.display(), trace.display()));
    Ok(())
}

/// Seconds of work that the cache saved: what its results took when they were made.
fn saved_by_cache(visits: &[Visit]) -> f32 {
    let reused =
        visits.iter().filter(|visit| matches!(visit.status, Status::Cached | Status::Downloaded));
    let costs = reused.filter_map(|visit| Some(visit.record.as_ref()?.cost));
    costs.fold(0.0, |sum, cost| sum + cost.seconds + cost.helper_seconds)
}

/// Seconds that linking saved: each linked piece would have taken as long as its template did.
fn saved_by_linking(visits: &[Visit]) -> f32 {
    let templates = visits.iter().filter(|visit| visit.id.step() == Some("template"));
    let costs: HashMap<_, _> = templates.clone().map(|visit| (&visit.id, cost(visit))).collect();
    let linked = visits.iter().filter(|visit| Shade::of(visit) == Shade::Linked);
    let spared: f32 =
        linked.flat_map(|visit| &visit.after).filter_map(|(_, id)| costs.get(id)).sum();
    // A cached template has been counted as the cache's saving.
    (spared - templates.map(cost).sum::<f32>()).max(0.0)
}

fn cost(visit: &Visit) -> f32 {
    visit.record.as_ref().map_or(0.0, |record| record.cost.seconds)
}

/// The nodes whose work ran, each with its row. Rows stand for job slots rather than threads, of
/// which there may be many more.
fn rows(visits: &[Visit]) -> Vec<(usize, &Visit)> {
    let mut worked: Vec<_> =
        visits.iter().filter(|v| matches!(v.status, Status::Ran | Status::Failed)).collect();
    worked.sort_by(|a, b| a.start.total_cmp(&b.start));
    let mut ends = Vec::<f32>::new();
    let mut place = |visit: &Visit| {
        let row = ends.iter().position(|&end| end <= visit.start).unwrap_or(ends.len());
        ends.resize(ends.len().max(row + 1), 0.0);
        ends[row] = visit.start + visit.seconds;
        row
    };
    worked.into_iter().map(|visit| (place(visit), visit)).collect()
}

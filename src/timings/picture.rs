//! The colour and the row of each node, which the page and the trace have in common.

use mlkiln_graph::{Status, Visit};

/// What a colour stands for, from least to most worth noticing.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Shade {
    Cached,
    Downloaded,
    Linked,
    Ran,
    Skipped,
    Failed,
}

impl Shade {
    /// In the order of the legend.
    pub const ALL: [Self; 6] =
        [Self::Ran, Self::Linked, Self::Cached, Self::Downloaded, Self::Failed, Self::Skipped];

    pub fn of(visit: &Visit) -> Self {
        match visit.status {
            Status::Ran if visit.method == Some("linked") => Self::Linked,
            Status::Ran => Self::Ran,
            Status::Cached => Self::Cached,
            Status::Downloaded => Self::Downloaded,
            Status::Failed => Self::Failed,
            Status::Skipped | Status::WouldRun | Status::MayRun => Self::Skipped,
        }
    }

    pub fn name(self) -> &'static str {
        ["cached", "downloaded", "linked", "ran", "skipped", "failed"][self as usize]
    }
}

/// The nodes whose work ran, each with its row. Rows stand for job slots rather than threads, of
/// which there may be many more.
pub fn rows(visits: &[Visit]) -> Vec<(usize, &Visit)> {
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

//! The Trace Event Format, which Perfetto and chrome://tracing open.

use mlkiln_graph::Visit;
use serde_json::{Value, json};

use super::picture::{Shade, rows};

/// The trace of a build: a named row for each job slot, and a span for each node that ran.
pub fn events(visits: &[Visit]) -> Value {
    let rows = rows(visits);
    let workers = rows.iter().map(|(row, _)| row + 1).max().unwrap_or_default();
    let row_name = |row| json!({"ph": "M", "name": "thread_name", "pid": 1, "tid": row, "args": {"name": format!("worker {row}")}});
    let microseconds = |seconds: f32| (f64::from(seconds) * 1e6) as u64;
    let event = |&(row, visit): &(usize, &Visit)| {
        let reasons: Vec<_> = visit.reasons.iter().map(ToString::to_string).collect();
        json!({
            "ph": "X",
            "name": visit.id,
            "cat": Shade::of(visit).name(),
            "pid": 1,
            "tid": row + 1,
            "ts": microseconds(visit.start),
            "dur": microseconds(visit.seconds),
            "args": {"reasons": reasons},
        })
    };
    json!({"displayTimeUnit": "ms", "traceEvents": (1..=workers).map(row_name).chain(rows.iter().map(event)).collect::<Vec<_>>()})
}

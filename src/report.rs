//! `--report`: what a build did, as JSON. Its fields are a promise to programs.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use mlkiln_cache::CacheKey;
use mlkiln_driver::build::{Built, TargetReport};
use mlkiln_exec::CommandFailed;
use mlkiln_graph::{NodeId, Status, Visit};
use mlkiln_plan::manifest::Output;
use serde::Serialize;

use crate::console::answer_json;
use crate::exit::describe;

/// The whole report of a build.
#[derive(Serialize)]
pub struct Report<'a> {
    pub ok: bool,
    pub seconds: f64,
    /// Why the build did not start, or did not end well.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    pub targets: BTreeMap<&'a str, TargetEntry<'a>>,
    pub nodes: Vec<NodeReport<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remote: Option<&'a mlkiln_remote::Traffic>,
}

/// One target's entry in a report.
#[derive(Serialize)]
pub struct TargetEntry<'a> {
    #[serde(flatten)]
    report: &'a TargetReport,
    /// The size and digest of each output, by its path.
    pub files: BTreeMap<&'a str, Output>,
}

impl<'a> TargetEntry<'a> {
    pub fn of(built: &Built, report: &'a TargetReport) -> Self {
        let identify = |(index, path): (usize, &'a String)| {
            let known = report.identities.get(index).copied();
            Some((path.as_str(), known.or_else(|| Output::read(&built.root.join(path)).ok())?))
        };
        Self { report, files: report.outputs.iter().enumerate().filter_map(identify).collect() }
    }
}

/// One node's entry in a report.
#[derive(Serialize)]
pub struct NodeReport<'a> {
    id: &'a NodeId,
    status: Status,
    seconds: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    kind: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<CacheKey>,
    #[serde(skip_serializing_if = "Option::is_none")]
    method: Option<&'a str>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    remote: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    peak_memory: Option<u64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    reasons: Vec<String>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    notes: &'a [String],
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    signal: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    log: Option<String>,
}

impl<'a> NodeReport<'a> {
    pub fn of(visit: &'a Visit) -> Self {
        let failure = visit.failure.as_ref();
        let command = failure.and_then(|failure| failure.error.downcast_ref::<CommandFailed>());
        let peak = visit.record.as_ref().map(|record| record.cost.peak_memory);
        Self {
            id: &visit.id,
            status: visit.status,
            seconds: rounded(visit.seconds),
            kind: visit.keyed.as_ref().map(|(_, description)| &*description.kind),
            key: visit.key(),
            method: visit.method,
            remote: visit.remote,
            peak_memory: peak.filter(|&peak| peak > 0 && visit.status == Status::Ran),
            reasons: visit.reasons.iter().map(ToString::to_string).collect(),
            notes: &visit.notes,
            error: failure.map(|failure| describe(&failure.error)),
            signal: command.and_then(|command| command.ending.signal()),
            log: failure.and_then(|failure| Some(failure.log.as_ref()?.display().to_string())),
        }
    }
}

/// Seconds to a tenth of a millisecond.
pub fn rounded(seconds: f32) -> f64 {
    (f64::from(seconds) * 1e4).round() / 1e4
}

/// Whether a flag's `path` stands for standard output.
pub fn is_dash(path: &Path) -> bool {
    path.as_os_str() == "-"
}

/// Writes JSON for other programs, to standard output if `path` is `-`. A device or pipe, such as /dev/stdout, is written to, not replaced.
pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    if is_dash(path) {
        return answer_json(value);
    }
    let mut text = serde_json::to_vec_pretty(value)?;
    text.push(b'\n');
    mlkiln_cache::write_for_user(path, &text)
}

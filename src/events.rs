//! `--message-format json`: a line of JSON on standard output for each event of a build, as it
//! happens. The events and their fields are a promise to programs.

use std::sync::atomic::{AtomicBool, Ordering};

use mlkiln_graph::NodeId;
use serde::Serialize;

use crate::console::answer;
use crate::report::{NodeReport, TargetEntry};

static IS_ON: AtomicBool = AtomicBool::new(false);

/// Something that has happened. Like Cargo's messages, each says what it is under `reason`.
#[derive(Serialize)]
#[serde(tag = "reason", rename_all = "kebab-case")]
pub enum Event<'a> {
    NodeStarted {
        id: &'a NodeId,
    },
    NodeOutput {
        id: &'a str,
        line: &'a str,
    },
    NodeFinished(NodeReport<'a>),
    TargetFinished {
        target: &'a str,
        #[serde(flatten)]
        entry: TargetEntry<'a>,
    },
    BuildFinished {
        success: bool,
        seconds: f64,
        #[serde(skip_serializing_if = "Option::is_none")]
        error: Option<String>,
    },
}

/// Has events printed from here on.
pub fn turn_on() {
    IS_ON.store(true, Ordering::Relaxed);
}

/// Whether events are printed.
pub fn are_on() -> bool {
    IS_ON.load(Ordering::Relaxed)
}

/// Prints the event that `make` gives, if events are on.
pub fn emit<'a>(make: impl FnOnce() -> Event<'a>) {
    if are_on() {
        answer(serde_json::to_string(&make()).expect("an event has only string keys"));
    }
}

//! What a person sees while nodes run, and when one fails.

use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use indicatif::ProgressBar;
use mlkiln_cache::Store;
use mlkiln_exec::{detail, status};
use mlkiln_graph::{Failure, NodeId, Observer, Status, Visit};

use crate::console::{self, Verbosity, seconds};
use crate::exit;

/// How much of the end of a failed node's log is shown.
const LOG_LINES: usize = 20;
const LINE_LENGTH: usize = 300;

/// Prints a line for each node that ran, below them a bar, and each failure as it happens.
pub struct Progress {
    store: Store,
    /// Made when the first node starts, so that a no-op build draws nothing.
    bar: OnceLock<Option<ProgressBar>>,
    running: Mutex<Vec<NodeId>>,
}

impl Progress {
    pub fn new(store: &Store) -> Self {
        Self { store: store.clone(), bar: OnceLock::new(), running: Mutex::default() }
    }

    fn show_running(&self, change: impl FnOnce(&mut Vec<NodeId>)) {
        let bar = self.bar.get_or_init(|| {
            let bar = console::bar("[{bar:25}] {pos}/{len}, {elapsed}: {wide_msg}", 1)?
                .with_prefix("Building");
            bar.enable_steady_tick(Duration::from_millis(250));
            Some(bar)
        });
        if let (Some(bar), Ok(mut running)) = (bar, self.running.lock()) {
            change(&mut running);
            bar.set_message(running.iter().map(NodeId::as_str).collect::<Vec<_>>().join(", "));
        }
    }

    fn show_run(&self, visit: &Visit) {
        let verb = visit.method.map_or("Built".to_owned(), |method| {
            method
                .chars()
                .take(1)
                .flat_map(char::to_uppercase)
                .chain(method.chars().skip(1))
                .collect()
        });
        let place = if visit.remote { ", remotely" } else { "" };
        status(&verb, format_args!("{} ({}{place})", visit.id, seconds(visit.seconds)));
        visit.notes.iter().for_each(|note| status("Note", format_args!("{}: {note}", visit.id)));
        if console::verbosity() == Verbosity::Verbose {
            visit.reasons.iter().take(5).for_each(|reason| detail("because", reason));
            let log = visit.record.as_ref().and_then(|record| self.store.read(record.log?).ok());
            log.iter().for_each(|log| console::raw(tail(log)));
        }
    }
}

impl Observer for Progress {
    fn started(&self, id: &NodeId) {
        detail("Running", id);
        self.show_running(|running| running.push(id.clone()));
    }

    fn stopped(&self, id: &NodeId) {
        self.show_running(|running| running.retain(|other| other != id));
    }

    fn settled(&self, visit: &Visit, done: usize, total: usize) {
        match (visit.status, &visit.failure) {
            (_, Some(failure)) => show_failure(&visit.id, failure),
            (Status::Ran, _) => self.show_run(visit),
            (Status::Cached, _) if console::verbosity() == Verbosity::Verbose => {
                detail("Cached", &visit.id)
            }
            (Status::Downloaded, _) => detail("Downloaded", &visit.id),
            _ => {}
        }
        if let Some(Some(bar)) = self.bar.get() {
            bar.set_length(total as u64);
            bar.set_position(done as u64);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.get().into_iter().flatten().for_each(ProgressBar::finish_and_clear);
    }
}

fn show_failure(id: &NodeId, failure: &Failure) {
    let mut lines = vec![format!("{id} failed: {}", exit::describe(&failure.error))];
    if let Some(path) = &failure.log {
        lines.extend(std::fs::read(path).map(|log| tail(&log)));
        lines.push(format!("  log: {}", path.display()));
    }
    if let Some(folder) = &failure.kept {
        lines.push(format!(
            "  kept, with a script that repeats it: {}",
            folder.join("repeat.sh").display()
        ));
    }
    console::error(lines.join("\n"));
}

/// The last lines of a log, indented, without what could drive a terminal.
fn tail(log: &[u8]) -> String {
    let text = anstream::adapter::strip_str(&String::from_utf8_lossy(log)).to_string();
    let lines =
        text.lines().filter_map(|line| line.rsplit('\r').find(|part| !part.trim().is_empty()));
    let shown = |line: &str| {
        let more = if line.chars().nth(LINE_LENGTH).is_some() { " ..." } else { "" };
        let visible = line.chars().take(LINE_LENGTH).filter(|&c| c == '\t' || !c.is_control());
        format!("  | {}{more}", visible.collect::<String>())
    };
    let mut last: Vec<_> = lines.rev().take(LOG_LINES).map(shown).collect();
    last.reverse();
    last.join("\n")
}

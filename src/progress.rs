//! What a person sees while nodes run, and when one fails.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use mlkiln_cache::Store;
use mlkiln_exec::{detail, log_excerpt, status};
use mlkiln_graph::{Failure, NodeId, Observer, Status, Visit};

use crate::console::{self, Verbosity, plain_text, seconds};
use crate::exit;
use crate::fold::{fold, has_layer, without_layer};

/// How much of a node's log is shown.
const LOG_LINES: usize = 20;
const LINE_LENGTH: usize = 300;
/// How many of the reasons why a node ran are shown with `-v`.
const SHOWN_REASONS: usize = 5;

/// How long a layer's line may wait for like layers where no bar shows that the build is alive.
const LONGEST_SILENCE: Duration = Duration::from_secs(60);

/// Prints a line for each node that ran, below them a bar, and each failure as it happens. Like
/// layers share one line, unless the command is verbose.
pub struct Progress {
    store: Store,
    /// Made when the first node starts, so that a no-op build draws nothing.
    bar: OnceLock<Option<ProgressBar>>,
    running: Mutex<Vec<NodeId>>,
    waiting: Mutex<Waiting>,
}

/// A node, as its line tells of it.
struct Line {
    id: NodeId,
    /// How the result was made, such as "Linked". Of a result from a cache, only notes are shown.
    verb: Option<String>,
    seconds: f32,
    remote: bool,
    notes: Vec<String>,
}

/// The lines of layers that have not been printed yet, because like layers may follow.
#[derive(Default)]
struct Waiting {
    /// Each with the moment when its node finished.
    lines: HashMap<NodeId, (Instant, Line)>,
    since: Option<Instant>,
}

impl Progress {
    pub fn new(store: &Store) -> Self {
        Self {
            store: store.clone(),
            bar: OnceLock::new(),
            running: Mutex::default(),
            waiting: Mutex::default(),
        }
    }

    fn show_running(&self, change: impl FnOnce(&mut Vec<NodeId>)) {
        let bar = self.bar.get_or_init(|| {
            let bar = console::bar("[{bar:25}] {pos}/{len}, {elapsed}: {wide_msg}", 1)?
                .with_prefix("Building");
            keep_ticking(&bar);
            Some(bar)
        });
        if let (Some(bar), Ok(mut running)) = (bar, self.running.lock()) {
            change(&mut running);
            bar.set_message(running.iter().map(NodeId::as_str).collect::<Vec<_>>().join(", "));
        }
    }

    fn show_run(&self, visit: &Visit) {
        let line = Line::of(visit);
        if console::verbosity() == Verbosity::Verbose {
            print_lines(visit.id.as_str(), &[&line]);
            visit.reasons.iter().take(SHOWN_REASONS).for_each(|reason| detail("because", reason));
            let log = visit.record.as_ref().and_then(|record| self.store.read(record.log?).ok());
            log.iter().for_each(|log| console::raw(quoted(&tail(&plain_text(log)))));
            return;
        }
        self.show_folded(visit, line);
    }

    fn show_hit(&self, visit: &Visit) {
        if console::verbosity() == Verbosity::Verbose {
            let verb = if visit.status == Status::Cached { "Cached" } else { "Downloaded" };
            detail(verb, &visit.id);
            print_lines(visit.id.as_str(), &[&Line::of(visit)]);
        } else if !visit.notes.is_empty() {
            self.show_folded(visit, Line::of(visit));
        }
    }

    fn show_folded(&self, visit: &Visit, line: Line) {
        let mut waiting = self.waiting();
        if has_layer(&visit.id) {
            waiting.lines.insert(visit.id.clone(), (Instant::now(), line));
            let since = *waiting.since.get_or_insert_with(Instant::now);
            if !matches!(self.bar.get(), Some(Some(_))) && since.elapsed() >= LONGEST_SILENCE {
                waiting.print();
            }
            return;
        }
        // A node is not told of before those that it was made from.
        if visit.after.iter().any(|(_, id)| waiting.lines.contains_key(id)) {
            waiting.print_if(|id| id.target() == visit.id.target());
        }
        print_lines(visit.id.as_str(), &[&line]);
    }

    fn waiting(&self) -> MutexGuard<'_, Waiting> {
        self.waiting.lock().expect("no panic holds the lock")
    }
}

impl Line {
    fn of(visit: &Visit) -> Self {
        let mut verb = visit.method.unwrap_or("built").to_owned();
        if let Some(first) = verb.get_mut(..1) {
            first.make_ascii_uppercase();
        }
        let verb = (visit.status == Status::Ran).then_some(verb);
        let Visit { id, seconds, remote, notes, .. } = visit;
        Self { id: id.clone(), verb, seconds: *seconds, remote: *remote, notes: notes.clone() }
    }
}

impl Waiting {
    fn print(&mut self) {
        self.print_if(|_| true);
        self.since = None;
    }

    /// Prints and forgets the lines of the `chosen` nodes.
    fn print_if(&mut self, chosen: impl Fn(&NodeId) -> bool) {
        let mut lines: Vec<_> =
            self.lines.extract_if(|id, _| chosen(id)).map(|(_, it)| it).collect();
        lines.sort_by_key(|(finished, _)| *finished);
        let likeness = |line: &&Line| {
            (line.verb.clone(), line.remote, without_layer(&line.id, &line.notes.join("\n")))
        };
        for group in fold(lines.iter().map(|(_, line)| (&line.id, line)), likeness) {
            print_lines(&group.label, &group.items);
        }
    }
}

/// Redraws `bar` for as long as it exists. indicatif's own ticker panics if it gets no thread.
fn keep_ticking(bar: &ProgressBar) {
    let bar = bar.downgrade();
    let _ = std::thread::Builder::new().spawn(move || {
        while bar.upgrade().map(|bar| bar.tick()).is_some() {
            std::thread::sleep(Duration::from_millis(250));
        }
    });
}

/// Prints one line for one or more like nodes, with the time that they took together.
fn print_lines(label: &str, lines: &[&Line]) {
    let first = lines[0];
    let time = seconds(lines.iter().map(|line| line.seconds).sum());
    let together = if lines.len() > 1 { " in all" } else { "" };
    let place = if first.remote { ", remotely" } else { "" };
    if let Some(verb) = &first.verb {
        status(verb, format_args!("{label} ({time}{together}{place})"));
    }
    for note in &first.notes {
        let note = if lines.len() > 1 { &without_layer(&first.id, note) } else { note };
        status("Note", format_args!("{label}: {note}"));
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
            (_, Some(failure)) => {
                self.waiting().print();
                show_failure(&visit.id, failure);
            }
            (Status::Ran, _) => self.show_run(visit),
            (Status::Cached | Status::Downloaded, _) => self.show_hit(visit),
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
        self.waiting().print();
        self.bar.get().into_iter().flatten().for_each(ProgressBar::finish_and_clear);
    }
}

fn show_failure(id: &NodeId, failure: &Failure) {
    let mut lines = vec![format!("{id} failed: {}", exit::describe(&failure.error))];
    if let Some(path) = &failure.log {
        lines.extend(
            std::fs::read(path).map(|log| quoted(&log_excerpt(&plain_text(&log), LOG_LINES))),
        );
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

/// The last lines of a log that hold text, each as a terminal would have left it.
fn tail(log: &str) -> String {
    let lines =
        log.lines().filter_map(|line| line.rsplit('\r').find(|part| !part.trim().is_empty()));
    let mut last: Vec<_> = lines.rev().take(LOG_LINES).collect();
    last.reverse();
    last.join("\n")
}

/// Lines of a log, indented and shortened, without what could drive a terminal.
fn quoted(lines: &str) -> String {
    let quote = |line: &str| {
        let more = if line.chars().nth(LINE_LENGTH).is_some() { " ..." } else { "" };
        let visible = line.chars().take(LINE_LENGTH).filter(|&c| c == '\t' || !c.is_control());
        format!("  | {}{more}", visible.collect::<String>())
    };
    lines.lines().map(quote).collect::<Vec<_>>().join("\n")
}

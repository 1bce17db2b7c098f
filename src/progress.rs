//! What a person sees while nodes run, and when one fails.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use mlkiln_cache::Store;
use mlkiln_exec::{detail, log_excerpt, status};
use mlkiln_graph::{Failure, NodeId, Observer, Status, Visit};
use parking_lot::Mutex;

use crate::console::{self, Verbosity, plain_text, seconds};
use crate::events::{self, Event};
use crate::fold::{fold, has_layer, without_layer};
use crate::report::NodeReport;
use crate::{exit, live};

/// How much of a node's log is shown.
const LOG_LINES: usize = 20;
const LINE_LENGTH: usize = 300;
/// How many of the reasons why a node ran are shown with `-v`.
const SHOWN_REASONS: usize = 5;

/// How long a layer's line may wait for like layers where no bar shows that the build is alive.
const LONGEST_SILENCE: Duration = Duration::from_secs(60);

/// How long a node runs before the bar shows what it printed last.
const LONG_RUN: Duration = Duration::from_secs(1);

/// Prints a line for each node that ran, below them a bar, and each failure as it happens. Like
/// layers share one line, unless the command is verbose.
pub struct Progress {
    store: Store,
    /// Made when the first node starts, so that a no-op build draws nothing.
    bar: OnceLock<Option<ProgressBar>>,
    running: Arc<Running>,
    waiting: Mutex<Waiting>,
}

/// The nodes that are running, each with the moment when it started.
type Running = Mutex<Vec<(NodeId, Instant)>>;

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
            running: Arc::default(),
            waiting: Mutex::default(),
        }
    }

    fn show_running(&self, change: impl FnOnce(&mut Vec<(NodeId, Instant)>)) {
        let bar = self.bar.get_or_init(|| {
            let bar = console::bar("[{bar:25}] {pos}/{len}, {elapsed}: {wide_msg}", 1);
            let bar = bar.map(|bar| bar.with_prefix("Building"));
            keep_ticking(bar.as_ref(), Arc::downgrade(&self.running));
            bar
        });
        let mut running = self.running.lock();
        change(&mut running);
        bar.iter().for_each(|bar| bar.set_message(describe_running(&running)));
    }

    fn show_run(&self, visit: &Visit) {
        let line = Line::of(visit);
        if console::verbosity() == Verbosity::Verbose {
            print_lines(visit.id.as_str(), &[&line]);
            visit.reasons.iter().take(SHOWN_REASONS).for_each(|reason| detail("because", reason));
            // What ran here has been shown as it was printed.
            let record = visit.record.as_ref().filter(|_| visit.remote);
            let log = record.and_then(|record| self.store.read(record.log?).ok());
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
        let mut waiting = self.waiting.lock();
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

/// The running nodes on one line. Those that have run for long come with what they printed last.
fn describe_running(running: &[(NodeId, Instant)]) -> String {
    let describe = |(id, since): &(NodeId, Instant)| match live::last_line(id.as_str())
        .filter(|_| since.elapsed() >= LONG_RUN)
    {
        Some(line) => format!("{id}: {}", line.trim().replace('\t', " ")),
        None => id.to_string(),
    };
    running.iter().map(describe).collect::<Vec<_>>().join(", ")
}

/// Redraws `bar` for as long as `running` exists; without a bar, prints the news of long nodes now
/// and then. indicatif's own ticker panics if it gets no thread.
fn keep_ticking(bar: Option<&ProgressBar>, running: Weak<Running>) {
    if bar.is_none() && console::verbosity() != Verbosity::Normal {
        return;
    }
    let bar = bar.map(ProgressBar::downgrade);
    let tick = move || {
        let running = running.upgrade()?;
        match &bar {
            Some(bar) => bar.upgrade()?.set_message(describe_running(&running.lock())),
            // A task has no step in its id. Compilers print errors that they then recover from.
            None => {
                live::news().iter().filter(|(id, _)| !id.contains(':')).for_each(|(id, line)| {
                    status("Running", format_args!("{id}: {:.LINE_LENGTH$}", line.trim()));
                })
            }
        }
        Some(())
    };
    let _ = std::thread::Builder::new().spawn(move || {
        while tick().is_some() {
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
        events::emit(|| Event::NodeStarted { id });
        self.show_running(|running| running.push((id.clone(), Instant::now())));
    }

    fn stopped(&self, id: &NodeId) {
        live::stopped(id.as_str());
        self.show_running(|running| running.retain(|(other, _)| other != id));
    }

    fn settled(&self, visit: &Visit, done: usize, total: usize) {
        events::emit(|| Event::NodeFinished(NodeReport::of(visit)));
        match (visit.status, &visit.failure) {
            (_, Some(failure)) => {
                self.waiting.lock().print();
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
        self.waiting.lock().print();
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
